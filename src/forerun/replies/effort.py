"""`reasoning_effort`: the template's own setting where it has one, and otherwise a budget of tokens."""

import re
from collections.abc import Mapping
from typing import Any

from forerun.errors import check_choice
from forerun.loader import Checkpoint
from forerun.replies.dialect import reasoning_form_of
from forerun.replies.forms import ReasoningForm
from forerun.text.probes import QUESTION, ChatTemplate
from forerun.text.templates import template_source
from forerun.utils.log import notice_once

BUDGETS = {"none": 0, "minimal": 128, "low": 512, "medium": 2048, "high": -1, "xhigh": -1, "max": -1}
BUDGETS["default"] = -1  # reasoning is on, at the template's own effort
_LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")
_USUAL = ("low", "medium", "high")
_OFF = ("none", "no_think")
_DEEPSEEKS_SWITCH = re.compile(r"\bif (not )?thinking\b")


def apply_effort(
    model: Checkpoint, effort: str | None, template_kwargs: Mapping[str, Any]
) -> tuple[Mapping[str, Any], int | None]:
    """The template's variables, and the budget. A switch that the request sets itself stands."""
    if effort is None or effort == "":
        return template_kwargs, None
    source, reasons = template_source(model), reasoning_form_of(model) is not None
    switches = ["enable_thinking", *(["thinking"] if _DEEPSEEKS_SWITCH.search(source) else [])]
    kwargs = dict.fromkeys(switches, effort != "none") | dict(template_kwargs)
    if "reasoning_effort" in source and isinstance(effort, str):
        own = {} if (level := _nearest(model, effort, template_kwargs)) is None else {"reasoning_effort": level}
        return own | kwargs, (0 if effort == "none" else -1) if reasons else None
    budget = BUDGETS[check_choice("reasoning_effort", effort, tuple(BUDGETS))]
    if budget and not reasons:
        notice_once(f"reasoning_effort is ignored, since the chat template of {model.name} has no reasoning")
    return kwargs, budget if reasons else None


def _nearest(model: Checkpoint, effort: str, template_kwargs: Mapping[str, Any]) -> str | None:
    """Of the efforts that the template takes. None leaves it at its default, and a word of its own stays."""
    if effort not in BUDGETS:
        return effort
    template = ChatTemplate(model, template_kwargs.get("chat_template"))
    taken, thinks_by_default = template.remembered("efforts", lambda: _efforts(template, reasoning_form_of(model)))
    if effort == "default" and thinks_by_default:
        return None
    if effort == "none" and (off := [level for level in taken if level in _OFF]):
        return str(off[0])
    wanted = -1 if effort == "none" else _LEVELS.index("medium" if effort == "default" else effort)
    levels = [level for level in reversed(_LEVELS) if level in taken]
    return min(levels, key=lambda level: abs(_LEVELS.index(level) - wanted), default=None)


def _efforts(template: ChatTemplate, form: ReasoningForm | None) -> tuple[list[str], bool]:
    """Those that it takes, and whether its default is none of those that switch reasoning off."""

    def text(**effort: str) -> str | None:
        return template.attempt([QUESTION], enable_thinking=True, thinking=True, **effort)

    texts, unknown = (
        {level: text(reasoning_effort=level) for level in (*_OFF, *_LEVELS)},
        text(reasoning_effort="PROBE"),
    )
    taken = [level for level, found in texts.items() if found is not None]
    if unknown is not None and "probe" in unknown.lower():  # it copies any word into the prompt, as gpt-oss's does
        named = [level for level in taken if re.search(f"""["']{level}["']""", template.source)]
        is_harmony = form is not None and bool(form.answer_starts)  # whose "none" and "max" are other things
        taken = [level for level in taken if level in _USUAL or (level in named and not is_harmony)]
    elif unknown is not None:  # it ignores a word that it does not know
        named = [
            level for level in taken if texts[level] != unknown or re.search(f"""["']{level}["']""", template.source)
        ]
        taken = [level for level in taken if level in named or level in _USUAL]
    return taken, text() not in [texts[level] for level in taken if level in _OFF]
