"""Finds the messages that a chat template leaves out, and other ways to put them so that it will not."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from forerun.text.special_tokens import MARK

Message = dict[str, Any]
Numbered = tuple[int, Message]  # with its place in the conversation as it was given, from 1

_INSTRUCTING = ("system", "developer")
_TAG = re.compile(rf"{MARK}_(\d+)_(\d+)_")


class Dropped(NamedTuple):
    number: int
    role: str
    part: str  # "content", "tool_calls", or "remark" for content beside calls


def arrangements(messages: list[Message], template: str) -> Iterator[tuple[list[Numbered], list[str]]]:
    """The conversation, and then ever plainer forms of it, each with words on what was done."""
    for repairs in ((), (_without_cut_calls,), (_in_turns,), (_without_cut_calls, _in_turns)):
        for numbered, change in _with_system_messages(messages, template):
            changes = [f"system messages as they were given, so they are {change}"] * bool(change)
            for repair in repairs:
                numbered, before = repair(numbered), numbered
                if numbered == before:
                    break
                changes.append(_REPAIRS[repair])
            else:
                yield numbered, changes


def _without_cut_calls(numbered: list[Numbered]) -> list[Numbered]:
    def whole(call: Any) -> Any:
        with suppress(KeyError, TypeError):
            if isinstance(call["function"]["arguments"], str):
                return {**call, "function": {**call["function"], "arguments": {}}}
        return call

    return [
        (n, one | {"tool_calls": [*map(whole, one["tool_calls"])]} if "tool_calls" in one else one)
        for n, one in numbered
    ]


def _in_turns(numbered: list[Numbered]) -> list[Numbered]:
    """Agents send several messages in a row as the user, and add their own words after a tool's result."""
    joined: list[Numbered] = []
    for number, message in numbered:
        if joined and message["role"] == "user" and (last := joined[-1][1])["role"] in ("user", "tool"):
            joined[-1] = joined[-1][0], last | {"content": f"{last['content']}\n\n{message['content']}"}
        else:
            joined.append((number, message))
    return joined


_REPAIRS = {
    _without_cut_calls: "the arguments of a call that was cut off, so they are left out",
    _in_turns: "a user's message after another or after a tool's result, so the two are joined",
}


def _with_system_messages(messages: list[Message], template: str) -> Iterator[tuple[list[Numbered], str]]:
    numbered = list(enumerate(messages, 1))
    if "developer" in template and any(message["role"] == "developer" for message in messages):
        yield numbered, ""
    yield [(n, one | {"role": "system"} if one["role"] == "developer" else one) for n, one in numbered], ""
    instructions = [(n, one) for n, one in numbered if one["role"] in _INSTRUCTING]
    others = [(n, one) for n, one in numbered if one["role"] not in _INSTRUCTING]
    if not instructions:
        return
    number, text = instructions[0][0], "\n\n".join(one["content"] for _, one in instructions if one["content"])
    if len(instructions) > 1 or number > 1:
        yield [(number, {"role": "system", "content": text}), *others], "joined into one at the start"
    if (at := next((at for at, (_, one) in enumerate(others) if one["role"] == "user"), None)) is not None:
        others[at] = number, others[at][1] | {"content": f"{text}\n\n{others[at][1]['content']}"}
        yield others, "put at the start of the user's first message"


def dropped_by(render: Callable[[list[Message]], str], numbered: list[Numbered]) -> list[Dropped]:
    """Renders a copy in which each content and each call has a tag, and looks for the tags."""
    tagged, wanted = [], {}
    for number, message in numbered:
        copy, calls = dict(message), message.get("tool_calls", ())
        if message["content"].strip():
            # At both ends, since a template may cut off the reasoning that a reply starts with.
            copy["content"] = f"{MARK}_{number}_0_{message['content']}{MARK}_{number}_0_"
            wanted[number, 0] = Dropped(number, message["role"], "remark" if calls else "content")
        with suppress(KeyError, TypeError):  # calls in a form of the template's own
            if calls:
                copy["tool_calls"] = [_named(call, f"{MARK}_{number}_{at}_") for at, call in enumerate(calls, 1)]
                wanted |= {(number, at + 1): Dropped(number, message["role"], "tool_calls") for at in range(len(calls))}
        tagged.append(copy)
    try:
        found = {(int(number), int(part)) for number, part in _TAG.findall(render(tagged))}
    except Exception:  # it objects to the tags, so it reads what they are on
        return []
    return [one for tag, one in wanted.items() if tag not in found]


def _named(call: Any, tag: str) -> Any:
    return {**call, "function": {**call["function"], "name": call["function"]["name"] + tag}}
