"""Keeps a message that spells out a special token, such as <|im_end|>, from acting as one.

A mark is put inside each such spelling. It passes through the template, and the text is tokenized in pieces between the
marks, so that the tokenizer never sees the spelling whole. A conversation without one is tokenized as it always is.
"""

import functools
import itertools
import re
import secrets
from collections.abc import Iterable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from forerun.loader import Tokenizer

MARK = str(10**24 + secrets.randbelow(10**24))  # digits, which no filter of a template changes
HIDDEN = str(10**24 + secrets.randbelow(10**24))  # changes a text for the template alone, and is then taken out

_MARKUP = re.compile(r"<\S+>|\[\S+\]")
_WITHIN_A_TURN = re.compile(r"think|thought|reason|tool|channel|python_tag", re.IGNORECASE)
_OWN_ROLES = ("assistant", "developer", "system")


class _Spellings(NamedTuple):
    """Each pattern matches the first character of a token."""

    every: re.Pattern[str]
    of_turns: re.Pattern[str]  # without the tokens of reasoning and calls


_known: WeakKeyDictionary[Tokenizer, tuple[str, _Spellings]] = WeakKeyDictionary()  # with the template that it is for


def as_text(tokenizer: Tokenizer, template: str, value: Any) -> Any:
    """Marks every string within the value."""
    return _marked(value, _spellings(tokenizer, template).every)


def message_as_text(tokenizer: Tokenizer, template: str, message: dict[str, Any]) -> dict[str, Any]:
    """The model and the application may write reasoning and calls into a message's content. No one may end a turn."""
    spellings = _spellings(tokenizer, template)
    in_content = spellings.of_turns if message["role"] in _OWN_ROLES else spellings.every
    return {key: _marked(value, in_content if key == "content" else spellings.every) for key, value in message.items()}


def encode_marked(tokenizer: Tokenizer, text: str) -> list[int]:
    first, *others = text.split(MARK)
    if not others:
        return list(tokenizer.encode(first, add_special_tokens=False, verbose=False))
    # SentencePiece puts a space before a text. After a line end, which is then dropped, it does not.
    encode = functools.partial(tokenizer.encode, add_special_tokens=False, verbose=False)
    line_end = len(encode("\n"))
    tokens = {piece: encode(f"\n{piece}")[line_end:] for piece in set(others)}
    return [*encode(first), *itertools.chain.from_iterable(map(tokens.__getitem__, others))]


def _marked(value: Any, pattern: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        return pattern.sub(_with_mark, value)
    if isinstance(value, dict):
        return {_marked(key, pattern): _marked(item, pattern) for key, item in value.items()}
    return [_marked(item, pattern) for item in value] if isinstance(value, (list, tuple)) else value


def _with_mark(found: re.Match[str]) -> str:
    return found[0] + MARK


def _spellings(tokenizer: Tokenizer, template: str) -> _Spellings:
    known = _known.get(tokenizer)
    if known is None or known[0] != template:
        # Some tokens that end a turn are not flagged as special, as DeepSeek's are not. The template shows them.
        tokens = [
            token.content
            for token in tokenizer.added_tokens_decoder.values()
            if token.special or (_MARKUP.fullmatch(token.content) and token.content in template)
        ]
        tokens = [token for token in tokens if len(token.strip()) > 1]
        of_turns = (token for token in tokens if not _WITHIN_A_TURN.search(token))
        known = _known[tokenizer] = template, _Spellings(_first_characters(tokens), _first_characters(of_turns))
    return known[1]


def _first_characters(tokens: Iterable[str]) -> re.Pattern[str]:
    starts = (f"{re.escape(first)}(?={_any_of(rests)})" for first, rests in _by_first_character(tokens))
    return re.compile("|".join(starts) or "(?!)")


def _any_of(texts: list[str]) -> str:
    """As a trie, so that a thousand reserved tokens cost no more than a few."""
    if len(texts) == 1 or "" in texts:
        return re.escape(min(texts))
    return f"(?:{'|'.join(re.escape(first) + _any_of(rests) for first, rests in _by_first_character(texts))})"


def _by_first_character(texts: Iterable[str]) -> list[tuple[str, list[str]]]:
    groups = itertools.groupby(sorted(texts), lambda text: text[0])
    return [(first, [text[1:] for text in group]) for first, group in groups]
