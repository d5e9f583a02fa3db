"""Drops the oldest turns of a conversation that has outgrown the context.

The places where it may be cut depend only on what precedes them, and lie half a context apart. So the next requests of
the same chat are cut at the same place and reuse the cached prefix, although nothing is remembered between them.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from forerun.errors import PromptLengthError
from forerun.loader import Tokenizer
from forerun.sequence import Prompt
from forerun.structured.allowance import check_cancelled
from forerun.text.probes import Message
from forerun.text.repairs import INSTRUCTING

_REPLY_SHARE, _LONG_REPLY = 4, 8192  # a reply is left a quarter of the context, or this many tokens
_MARKUP_TOKENS = 6  # that a template adds to a message, roughly
_SAMPLE = 1000  # characters of a message from which its tokens are estimated
_HOPELESS_CHARACTERS, _HOPELESS_TOKENS = 16, 2  # times the context. Such a text is not even written out


def truncated(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    tools: str,
    max_length: int,
    max_tokens: int | None,
    encode: Callable[[list[Message]], Prompt],
) -> Prompt:
    """The longest that leaves room for a reply, or else the shortest.

    System messages and the last question always stay, and a call goes only with its results.
    """
    usual_room = min(max_length // _REPLY_SHARE, _LONG_REPLY)
    most = max_length - min(usual_room, max_tokens or usual_room)
    result: Prompt | PromptLengthError
    for kept in _candidates(tokenizer, messages, tools, max_length, max_length - usual_room):
        check_cancelled()
        try:
            prompt = encode(kept)
        except PromptLengthError as error:
            result = error
            continue
        result = replace(prompt, chat=prompt.chat and prompt.chat._replace(dropped=len(messages) - len(kept)))
        if len(result.tokens) <= most:
            break
    if isinstance(result, PromptLengthError):
        raise result
    return result


def _candidates(
    tokenizer: Tokenizer, messages: Sequence[Message], tools: str, max_length: int, room: int
) -> Iterator[list[Message]]:
    texts = [f"{one.get('content') or ''}{one.get('tool_calls') or ''}" for one in messages]
    starts = _starts(messages)
    if not starts or sum(map(len, texts)) <= _HOPELESS_CHARACTERS * max_length:
        yield list(messages)
    if not starts:
        return
    sizes = [_estimate(tokenizer, text) for text in texts]
    fixed = _estimate(tokenizer, tools) + sum(sizes[at] for at in range(starts[0]) if _stays(messages[at]))
    before = [0, *itertools.accumulate(0 if _stays(one) else size for one, size in zip(messages, sizes, strict=True))]
    step, cut = max((room - fixed) // 2, room // 8), 0
    for start, end in itertools.pairwise([*starts, len(messages)]):
        if before[end] - before[cut] > step or start == starts[-1]:
            cut = start
            if before[-1] - before[cut] <= _HOPELESS_TOKENS * max_length or start == starts[-1]:
                yield _from(messages, cut)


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
