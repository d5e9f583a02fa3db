"""Drops the oldest turns of a conversation that has outgrown the context.

The places where it may be cut depend only on what precedes them, and lie far apart. So the next requests of
the same chat are cut at the same place and reuse the cached prefix, although nothing is remembered between them.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from forerun.errors import PromptLengthError
from forerun.loader import Tokenizer
from forerun.sequence import Prompt
from forerun.structured.allowance import check_cancelled
from forerun.text.image_parts import without_markers
from forerun.text.probes import Message
from forerun.text.repairs import INSTRUCTING

_REPLY_SHARE, _LONG_REPLY = 4, 8192  # a reply is left a quarter of the context, or this many tokens
_STEP = 0.6  # of the room for turns, the share that is dropped at once
_MARKUP_TOKENS = 6  # that a template adds to a message, roughly
_SAMPLE = 1000  # characters of a message from which its tokens are estimated
_HOPELESS_CHARACTERS, _HOPELESS_TOKENS = 16, 2  # times the context. Such a text is not even written out


def truncated(
    tokenizer: Tokenizer,
    image_tokens: Callable[[str], int],
    messages: Sequence[Message],
    tools: str,
    max_length: int,
    max_tokens: int | None,
    encode: Callable[[list[Message]], Prompt],
) -> tuple[Prompt, int]:
    """The longest that leaves room for a reply, or else the shortest, and how many messages it lacks.

    System messages and the last question always stay, and a call goes only with its results. `image_tokens` counts
    those of the pictures in a text.
    """

    def estimate(text: str) -> int:
        return _estimate(tokenizer, without_markers(text)) + image_tokens(text)

    fixed = sum(estimate(text) for text in (tools, *map(_text_of, itertools.takewhile(_stays, messages))))
    free = max(max_length - fixed, max_length // 8)
    usual_room = min(free // _REPLY_SHARE, _LONG_REPLY)
    room, starts = min(usual_room, max_tokens or usual_room), _starts(messages)
    tight = None  # it leaves half of that room, which is better than to forget everything
    for cut in _cuts(estimate, messages, starts, max_length, step=int(_STEP * (free - usual_room))):
        check_cancelled()
        kept, is_last = _from(messages, cut), cut == max(starts, default=0)
        if is_last:
            return tight or (encode(kept), len(messages) - len(kept))
        with suppress(PromptLengthError):
            result = encode(kept), len(messages) - len(kept)
            if len(result[0].tokens) <= max_length - room:
                return result
            tight = tight or (result if len(result[0].tokens) <= max_length - room // 2 else None)
    raise AssertionError("the last start is always a cut")


def _cuts(
    estimate: Callable[[str], int], messages: Sequence[Message], starts: list[int], max_length: int, step: int
) -> Iterator[int]:
    """Of the `starts`, those that lie about `step` tokens apart, and the last. 0 cuts nothing."""
    texts = ["" if _stays(one) else _text_of(one) for one in messages]
    if not starts or sum(map(len, texts)) <= _HOPELESS_CHARACTERS * max_length:
        yield 0
    before, cut = [0, *itertools.accumulate(map(estimate, texts))], 0
    for start, end in itertools.pairwise([*starts, len(messages)]):
        if before[end] - before[cut] > step or start == starts[-1]:
            cut = start
            if before[-1] - before[cut] <= _HOPELESS_TOKENS * max_length or start == starts[-1]:
                yield cut


def _text_of(message: Message) -> str:
    return f"{message.get('content') or ''}{message.get('tool_calls') or ''}"


def _starts(messages: Sequence[Message]) -> list[int]:
    """Where a question begins, or a further round of calls, with something before it that could be dropped."""
    starts, roles = [], [one.get("role") for one in messages]
    following, awaited = None, set()
    for at in reversed(range(len(roles))):  # a user may speak between a call and its result
        following = roles[at] if roles[at] in ("assistant", "tool") else following
        if following == "tool":
            awaited.add(at)
    last = None
    for at, role in enumerate(roles):
        if last and at not in awaited and (role == "user" or (role, last) == ("assistant", "tool")):
            starts.append(at)
        last = last if _stays(messages[at]) else role
    return starts


def _from(messages: Sequence[Message], start: int) -> list[Message]:
    """A round of calls keeps the question that led to it."""
    question = next((at for at in range(start, -1, -1) if messages[at].get("role") == "user"), start)
    return [one for at, one in enumerate(messages) if at >= start or at == question or _stays(one)]


def _stays(message: Message) -> bool:
    return message.get("role") in INSTRUCTING


def _estimate(tokenizer: Tokenizer, text: str) -> int:
    check_cancelled()
    sample = text[:_SAMPLE].encode(errors="replace").decode()
    tokens = len(tokenizer.encode(sample, add_special_tokens=False, verbose=False))
    return _MARKUP_TOKENS + tokens * len(text) // max(len(sample), 1)
