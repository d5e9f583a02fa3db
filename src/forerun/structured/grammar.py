"""Which tokens may come next, in the text or on a branch of a draft."""

import json
from array import array
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from forerun.errors import ModelError, OptionError, one_line
from forerun.structured.sandbox import PARSER_LIMITS, Sandbox, llguidance, reason_for
from forerun.tree import common_length

if TYPE_CHECKING:
    from llguidance import LLMatcher

Mask = Sequence[int]  # a bit for each token id, in 32-bit words

# With no choice of white space, more tokens are forced, and a small model cannot pad for ever.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
LOOSE_LAYOUT = {"item_separator": ", ?", "key_separator": ": ?"}  # for models that write compact JSON too


def text_rule(text: str) -> str:
    """This function and the next three give pieces of a grammar in llguidance's Lark."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def json_rule(schema: dict[str, Any], /, **options: Any) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _JSON_LAYOUT | options})}"


def regex_rule(pattern: str) -> str:
    return f"/{llguidance().regex_to_lark(pattern, 'd')}/"


def choice_rule(choices: Iterable[str]) -> str:
    """As one pattern, since the parser can follow only so many rules at once."""
    escaped = ("".join(one if one.isalnum() else f"\\x{{{ord(one):x}}}" for one in text) for text in choices)
    return f"/{'|'.join(escaped)}/"


def allows(mask: Mask, token: int) -> bool:
    return token >> 5 < len(mask) and bool(mask[token >> 5] >> (token & 31) & 1)


def only(token: int) -> Mask:
    return array("I", [0] * (token >> 5) + [1 << (token & 31)])


class Vocabulary:
    """A tokenizer as llguidance sees it. Making one takes up to a second."""

    def __init__(self, tokenizer: Any, size: int, end_tokens: Collection[int]) -> None:
        library, self._end_tokens = llguidance(), end_tokens
        try:
            described, size = tokenizer.backend_tokenizer.to_str(), max(size, len(tokenizer))
            ends = sorted(token for token in end_tokens if token < size)
            self._tokens = library.LLTokenizer(_without_limits(described), size, ends)
        except (AttributeError, ValueError) as error:
            raise ModelError(f"structured output does not work with this tokenizer: {one_line(error)}") from error
        self._ids: dict[str, int] = tokenizer.get_added_vocab()
        self._added, self._count = set(self._ids.values()), len(tokenizer)

    def special_id(self, text: str) -> int | None:
        """A grammar can name such a token only by its id: it matches no text."""
        token = self._ids.get(text)
        return token if token is not None and self._tokens.is_special_token(token) else None

    def bytes_of(self, token: int) -> bytes:
        # llguidance marks special tokens with a first byte of 255, and so drops that from a token that really has it.
        lost = self._tokens.is_special_token(token) and token not in self._added and token < self._count
        return b"\xff" * lost + bytes(self._tokens.decode_bytes([token]))

    def compile(
        self, lark: str, copies: int, stop_tokens: Iterable[int] = (), salt: str | None = None
    ) -> list["Grammar"]:
        """`stop_tokens` are allowed wherever the end tokens are."""
        if fault := Sandbox(salt).fault_of_grammar(lark):
            raise OptionError(f"the schema or pattern cannot be enforced: {fault}")
        limits = llguidance().LLParserLimits(**PARSER_LIMITS)
        matcher = llguidance().LLMatcher(self._tokens, lark, log_level=0, limits=limits)
        ends = {*self._end_tokens, *stop_tokens}
        grammars = [Grammar(matcher.deep_copy(), ends) for _ in range(copies)]
        matcher.compute_bitmask()  # some faults show only now
        if matcher.is_error():
            raise OptionError(f"the schema or pattern cannot be enforced: {reason_for(matcher.get_error())}")
        return grammars


class Grammar:
    """One sequence's place in a grammar.

    The main matcher gets only the calls that plain decoding would make, so not even its limits on work depend on
    the drafts. A copy of it walks up and down their branches.
    """

    def __init__(self, matcher: "LLMatcher", end_tokens: Collection[int]) -> None:
        self._matcher, self._end_tokens = matcher, end_tokens
        self._lookahead: LLMatcher | None = None
        self._ahead: tuple[int, ...] = ()  # how far it is past the committed text
        self._masks: dict[tuple[int, ...], Mask] = {}  # by branch, since the last commit

    @property
    def error(self) -> str | None:
        return reason_for(self._matcher.get_error()) if self._matcher.is_error() else None

    def allowed(self, branch: Sequence[int] = ()) -> Mask:
        """After the committed tokens and then `branch`. Nothing may follow an illegal token, or an end token."""
        branch = tuple(branch)
        if branch not in self._masks:
            matcher: LLMatcher | None = self._matcher
            if branch:
                goes_on = branch[-1] not in self._end_tokens and allows(self.allowed(branch[:-1]), branch[-1])
                matcher = self._lookahead_at(branch) if goes_on else None
            self._masks[branch] = self._mask_of(matcher) if matcher else [0]
        return self._masks[branch]

    def forced(self) -> list[int]:
        """The tokens that must come next."""
        return self._lookahead_at(()).compute_ff_tokens()

    def commit(self, token: int) -> None:
        self._masks.clear()
        self._matcher.consume_token(token)
        if self._lookahead and self._ahead[:1] != (token,):
            self._move_lookahead(self._lookahead, (token,))
        self._ahead = self._ahead[1:]

    def _mask_of(self, matcher: "LLMatcher") -> Mask:
        mask = array("I", matcher.compute_bitmask())
        for token in self._end_tokens if matcher.is_accepting() else ():
            if token >> 5 < len(mask):
                mask[token >> 5] |= 1 << (token & 31)
        return [0] if matcher.is_error() else mask

    def _lookahead_at(self, branch: tuple[int, ...]) -> "LLMatcher":
        if self._lookahead is None or self._lookahead.is_error():
            self._lookahead, self._ahead = self._matcher.deep_copy(), ()
        self._move_lookahead(self._lookahead, branch)
        return self._lookahead

    def _move_lookahead(self, lookahead: "LLMatcher", branch: tuple[int, ...]) -> None:
        shared = common_length(self._ahead, branch)
        if shared < len(self._ahead):
            lookahead.rollback(len(self._ahead) - shared)
        if shared < len(branch):
            lookahead.consume_tokens(list(branch[shared:]))
        self._ahead = branch


def _without_limits(tokenizer_json: str) -> str:
    """Truncation or padding would spoil the tokens of forced text."""
    return json.dumps(json.loads(tokenizer_json) | {"truncation": None, "padding": None})
