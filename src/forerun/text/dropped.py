"""Finds the messages that a chat template leaves out."""

import itertools
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from forerun.text.probes import Message, TemplateOverrunError
from forerun.text.repairs import Numbered
from forerun.text.special_tokens import MARK

_TAG = re.compile(rf"{MARK}_(\d+)_(\d+)_")
_MOST_MESSAGES, _MOST_ROUNDS = 200, 16


class Dropped(NamedTuple):
    number: int
    role: str
    part: str  # "content", "tool_calls", or "remark" for content beside calls


def dropped_by(render: Callable[[list[Message]], str], numbered: list[Numbered]) -> list[Dropped]:
    """Renders a copy in which each content and each call has a tag, and looks for the tags."""
    tagged, wanted = [], {}
    for at, (number, message) in enumerate(_without_repeats(numbered)):
        copy, calls = dict(message), message.get("tool_calls", ())
        if message["content"].strip():
            # At both ends, since a template may cut off the reasoning that a reply starts with.
            copy["content"] = f"{MARK}_{at}_0_{message['content']}{MARK}_{at}_0_"
            wanted[at, 0] = Dropped(number, message["role"], "remark" if calls else "content")
        with suppress(KeyError, TypeError):  # calls in a form of the template's own
            if calls:
                copy["tool_calls"] = [_named(call, f"{MARK}_{at}_{part}_") for part, call in enumerate(calls, 1)]
                wanted |= {(at, part + 1): Dropped(number, message["role"], "tool_calls") for part in range(len(calls))}
        tagged.append(copy)
    try:
        found = {(int(at), int(part)) for at, part in _TAG.findall(render(tagged))}
    except TemplateOverrunError:
        raise
    except Exception:  # it objects to the tags, so it reads what they are on
        return []
    return [one for tag, one in wanted.items() if tag not in found]


def _without_repeats(numbered: list[Numbered]) -> list[Numbered]:
    """In a long conversation, a round from one reply to the next is kept if its shape is new, or it is the last."""
    if len(numbered) <= _MOST_MESSAGES:
        return numbered
    starts = [at for at in range(1, len(numbered)) if numbered[at][1]["role"] == "assistant"]
    first, *others = (numbered[start:end][:_MOST_MESSAGES] for start, end in itertools.pairwise([0, *starts, None]))
    rounds: dict[Any, list[Numbered]] = {}
    for one in others[:-1]:
        kinds = ((message["role"], bool(message["content"]), "tool_calls" in message) for _, message in one)
        rounds.setdefault(tuple(kind for kind, _ in itertools.groupby(kinds)), one)
    return [*first, *itertools.chain(*[*rounds.values()][:_MOST_ROUNDS], *others[-1:])]


def _named(call: Any, tag: str) -> Any:
    function = call["function"]
    shortened: dict[str, Any] = {"arguments": {}} if isinstance(function["arguments"], dict) else {}
    return {**call, "function": {**function, **shortened, "name": function["name"] + tag}}
