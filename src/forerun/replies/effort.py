"""`reasoning_effort`: the template's own setting where it has one, and otherwise a budget of tokens."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from forerun.errors import check_choice
from forerun.loader import Checkpoint
from forerun.replies.dialect import reasoning_form_of
from forerun.sampling import SamplingParams
from forerun.text.templates import template_source
from forerun.utils.log import notice_once

BUDGETS = {"none": 0, "minimal": 128, "low": 512, "medium": 2048, "high": -1, "xhigh": -1, "max": -1}
_DEEPSEEKS_SWITCH = re.compile(r"\bif (not )?thinking\b")


def apply_effort(
    model: Checkpoint, effort: str | None, template_kwargs: Mapping[str, Any]
) -> tuple[Mapping[str, Any], int | None]:
    """The template's variables, and the budget. A switch that the request sets itself stands."""
    if effort is None or effort == "":
        return template_kwargs, None
    source, reasons = template_source(model), reasoning_form_of(model) is not None
    switches = ["enable_thinking", *["thinking"] * bool(_DEEPSEEKS_SWITCH.search(source))]
    kwargs = dict.fromkeys(switches, effort != "none") | dict(template_kwargs)
    if "reasoning_effort" in source and isinstance(effort, str):
        return kwargs | {"reasoning_effort": effort}, (0 if effort == "none" else -1) if reasons else None
    budget = BUDGETS[check_choice("reasoning_effort", effort, tuple(BUDGETS))]
    if budget and not reasons:
        notice_once(f"reasoning_effort is passed over, since the chat template of {model.name} has no reasoning")
    return kwargs, budget if reasons else None


def with_budget(params: Any, budget: int | None) -> Any:
    """Unless they have one. What is no `SamplingParams` is left for its check."""
    is_open = budget is not None and isinstance(params, SamplingParams) and params.thinking_token_budget is None
    return replace(params, thinking_token_budget=budget) if is_open else params
