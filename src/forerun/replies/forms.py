"""How each family marks reasoning and function calls. The grammar and the reader both follow from this data."""

import json
from typing import Any, NamedTuple

from forerun.replies.notation import GEMMA, JSON, LOOSE_JSON, PYTHON, Notation, tagged

NAME = "\ue000"  # stands for a function's name
ID = "\ue001" * 9  # and this for nine letters or digits


class ReasoningForm(NamedTuple):
    start: str
    end: str
    padding: str = ""  # that the model usually writes before `end`
    answer_starts: tuple[str, ...] = ()  # if the answer has a header too
    is_inline: bool = False  # the template reads earlier reasoning from the content, and not from a field


class CallForm(NamedTuple):
    """A block is an opener, a lead, calls and `closer`. A call is a head, the arguments and a tail.

    A tuple lists spellings, with the usual one first. An empty opener means that a call may start the answer.
    """

    openers: tuple[str, ...]
    heads: tuple[str, ...]
    arguments: Notation = JSON
    tails: tuple[str, ...] = ("",)
    closer: str = ""
    leads: tuple[str, ...] = ("",)
    separator: str | None = None  # between the calls of a block. None if each call has a block of its own
    gap: str = ""  # between two blocks
    end_token: str = ""  # that ends a reply with calls, if it is not the usual one
    result: str = "{}"  # how a tool's result is marked, where the template leaves that out along with the calls
    sign: str = ""  # a pattern that shows this form in a prompt, for a template that writes no calls itself
    may_lack_opener: bool = False  # a head that names a function starts a call by itself, and the closer is optional
    is_quotable: bool = True  # its markers may stand in code or in a sentence, and are then text

    def write(self, calls: list[tuple[str, Any]], call_id: str = "") -> str:
        """Each is a name and its arguments. The JSON text of a call that was cut off stays as it is."""
        texts = [
            self.heads[0].replace(NAME, name).replace(ID, call_id)
            + (arguments if isinstance(arguments, str) else self.arguments.write(arguments))
            + self.tails[0].replace(ID, call_id)
            for name, arguments in calls
        ]
        blocks = texts if self.separator is None else [self.separator.join(texts)]
        return self.gap.join(self.openers[0] + self.leads[0] + block + self.closer for block in blocks)


def _json_head(key: str, spaced: bool = True, **first: str) -> str:
    fields = first | {"name": NAME, key: None}
    return json.dumps(fields, ensure_ascii=False, separators=None if spaced else (",", ":")).removesuffix("null}")


_NEXT_MESSAGE = "<|end|><|start|>assistant"
REASONING_FORMS = {
    "harmony": ReasoningForm(
        "<|channel|>analysis<|message|>",
        _NEXT_MESSAGE,
        answer_starts=tuple(
            f"<|channel|>{channel}<|message|>" for channel in ("final", "final <|constrain|>json", "commentary")
        ),
    ),
    "gemma4": ReasoningForm("<|channel>thought\n", "<channel|>", "\n"),
    "mistral": ReasoningForm("[THINK]", "[/THINK]", is_inline=True),
    "think": ReasoningForm("<think>", "</think>", "\n"),
}

_NAMED = _json_head("arguments")
_CALLS, _CALL, _SEP, _END_CALL, _END_CALLS = (
    f"<\uff5ctool\u2581{name}\uff5c>".replace(" ", "\u2581")
    for name in ("calls begin", "call begin", "sep", "call end", "calls end")
)
CALL_FORMS = {
    "hermes": CallForm(
        ("<tool_call>",),
        (f"\n{_NAMED}",),
        tails=("}\n",),
        closer="</tool_call>",
        gap="\n",
        result="<tool_response>\n{}\n</tool_response>",
        sign=r"""<tool_call>\s*\{\s*["'](name|arguments)""",
    ),
    "qwen3_xml": CallForm(
        ("<tool_call>",),
        (f"\n<function={NAME}>\n",),
        tagged("<parameter=", ">\n", "\n</parameter>\n", "</parameter>\n"),
        ("</function>\n",),
        "</tool_call>",
        gap="\n",
        may_lack_opener=True,
    ),
    "glm47": CallForm(
        ("<tool_call>",), (NAME,), tagged("<arg_key>", "</arg_key><arg_value>", "</arg_value>"), closer="</tool_call>"
    ),
    "glm45": CallForm(
        ("<tool_call>",),
        (f"{NAME}\n",),
        tagged("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"),
        closer="</tool_call>",
        gap="\n",
    ),
    "gemma4": CallForm(
        ("<|tool_call>",), (f"call:{NAME}",), GEMMA, closer="<tool_call|>", end_token="<|tool_response>"
    ),
    "harmony": CallForm(
        ("", _NEXT_MESSAGE),
        tuple(
            f"{recipient}{kind}<|message|>"
            for recipient in (
                f" to=functions.{NAME}<|channel|>commentary",
                f"<|channel|>commentary to=functions.{NAME}",
                f"<|channel|>analysis to=functions.{NAME}",
            )
            for kind in (" json", " <|constrain|>json", "<|constrain|>json", "")
        ),
        LOOSE_JSON,
        separator=_NEXT_MESSAGE,
        end_token="<|call|>",
        is_quotable=False,
    ),
    "mistral": CallForm(("[TOOL_CALLS]",), (f"{NAME}[ARGS]",)),
    "mistral_v11": CallForm(("[TOOL_CALLS]",), (f"{NAME}[CALL_ID]{ID}[ARGS]", f"{NAME}[ARGS]")),
    "mistral_v3": CallForm(
        ("[TOOL_CALLS]",),
        (_NAMED,),
        tails=(f', "id": "{ID}"}}', "}"),
        closer="]",
        leads=("[", " ["),
        separator=", ",
        sign=r'\[TOOL_CALLS\] ?\[\{"name"',
    ),
    "deepseek_v31": CallForm((_CALLS,), (f"{_CALL}{NAME}{_SEP}",), LOOSE_JSON, (_END_CALL,), _END_CALLS, separator=""),
    "deepseek_v3": CallForm(
        (_CALLS,),
        (f"{_CALL}function{_SEP}{NAME}\n```json\n",),
        LOOSE_JSON,
        (f"\n```{_END_CALL}",),
        _END_CALLS,
        separator="\n",
    ),
    "lfm2": CallForm(
        ("<|tool_call_start|>",),
        (NAME,),
        PYTHON,
        closer="]<|tool_call_end|>",
        leads=("[",),
        separator=", ",
        sign=r"List of tools: (<\|tool_list_start\|>)?\[",
    ),
    "granite": CallForm(
        ("<|tool_call|>", "<tool_call>"),
        (_NAMED,),
        tails=("}",),
        closer="]",
        leads=("[", " ["),
        separator=", ",
        sign=r"<\|start_of_role\|>(available_)?tools<",
    ),
    "llama3": CallForm(
        ("", "<|python_tag|>"),
        tuple(
            _json_head(key, spaced, **first)
            for key in ("parameters", "arguments")
            for spaced in (True, False)
            for first in ({}, {"type": "function"})
        ),
        LOOSE_JSON,
        ("}",),
        separator="; ",
        sign=r'\{"name": (?!"f")[^{}]*"parameters": ',
    ),
}
