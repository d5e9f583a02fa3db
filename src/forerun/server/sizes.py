"""Refuses what has too many pieces, before any work is done for each."""

from collections.abc import Sequence
from typing import Any

from forerun.server import limits
from forerun.server.errors import ApiError


def check_body(body: bytes) -> None:
    """Before it is parsed, since no other thread runs during that."""
    if len(body) > limits.MAX_CONTAINERS:
        unescaped = _without_escapes(body)
        _check("the body", unescaped.count(b'"') // 2, limits.MAX_STRINGS, "strings")
        structure = _without_strings(unescaped)
        _check("the body", structure.count(b"{") + structure.count(b"["), limits.MAX_CONTAINERS, "objects and arrays")
        _check("the body", structure.count(b",") + 1, limits.MAX_VALUES, "values")


def check_conversation(messages: Sequence[dict[str, Any]], tools: Sequence[Any], variables: Any) -> None:
    """Arguments that are JSON text count as the values that they spell."""
    calls = [call for message in messages for call in message.get("tool_calls") or ()]
    _check("the conversation", len(calls), limits.MAX_CALLS, "calls")
    _check_values("the tools", tools, limits.MAX_TOOL_VALUES)
    spelt, most = 0, limits.MAX_TEMPLATE_VALUES
    for call in calls:
        if isinstance(text := call["function"].get("arguments"), str):
            spelt += _values_in(text.encode(errors="replace"), most - spelt)
    _check_values("the messages, calls, tools and variables", [*messages, *tools, variables], most, spelt)


def _check_values(what: str, values: Sequence[Any], most: int, more: int = 0) -> None:
    queue = list(values)
    for value in queue:  # it grows as it is walked
        if isinstance(value, dict | list | tuple):
            queue += value.values() if isinstance(value, dict) else value
        if len(queue) + more > most:
            raise ApiError(f"{what} have more than {most} JSON values together", code="request_too_large")


def _values_in(text: bytes, most: int) -> int:
    """Any count over `most` will do."""
    unescaped = _without_escapes(text)
    if (strings := unescaped.count(b'"') // 2) > 2 * most:  # a key and its value
        return strings
    return sum(map(_without_strings(unescaped).count, (b",", b"{", b"[")))


def _without_strings(unescaped: bytes) -> bytes:
    return b"".join(unescaped.split(b'"')[::2])


def _without_escapes(text: bytes) -> bytes:
    return text.replace(b"\\\\", b"").replace(b'\\"', b"") if b"\\" in text else text


def _check(what: str, count: int, most: int, pieces: str) -> None:
    if count > most:
        raise ApiError(f"{what} has {count} {pieces}, and the limit is {most}", code="request_too_large")
