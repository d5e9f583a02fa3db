"""Which of the target's tokens a draft model's tokens come to."""

import bisect
import functools
import itertools

from forerun.loader import Checkpoint
from forerun.text.templates import template_source
from forerun.text.token_bytes import TokenBytes, starts_word

Tokens = tuple[int, ...]

LOOK_BACK = 4  # the most of the target's tokens that are split again when more text follows
_MOST_TESTED = 48  # longer tokens, for whether the target would split them at that place
_REMEMBERED = 2**15


class TokenMapping:
    def __init__(self, target: Checkpoint, draft: Checkpoint) -> None:
        self.target, self.draft = TokenBytes(target), TokenBytes(draft)
        self.specials_to_draft = _map_specials(target, self.target, draft, self.draft)
        self.specials_to_target = _map_specials(draft, self.draft, target, self.target)
        # Only a token that the target lacks can reach across the end of one of the target's.
        self._unshared = sorted(self.draft.ids.keys() - self.target.ids.keys())
        self._split = functools.lru_cache(_REMEMBERED)(self._split_afresh)
        self.extensions = functools.lru_cache(_REMEMBERED)(self._find_extensions)

    def extend(self, text: Tokens, branch: Tokens, piece: bytes) -> tuple[Tokens, bool]:
        """The target's `branch` after `text`, once `piece` is added. Its last tokens may merge or part.

        Also whether the target would split it so. It would not if a token then reached back into `text`.
        """
        both, pieces = text + branch, self.target.pieces
        if starts_word(piece) and pieces[both[-1]][-1:].strip():
            return branch + self._split((), piece), True
        start = self.target.word_start(both, max(len(both) - LOOK_BACK, 0))
        tokens = self._split(both[start:], piece)
        if start >= len(text):
            return branch[: start - len(text)] + tokens, True
        ends = list(itertools.accumulate(len(pieces[token]) for token in tokens))
        if (end := len(self.target.join(text[start:]))) in ends:
            return tokens[ends.index(end) + 1 :], True
        return self._split(branch, piece), False

    def _split_afresh(self, before: Tokens, piece: bytes) -> Tokens:
        if not before and (token := self.target.ids.get(piece)) is not None:
            return (token,)
        return tuple(self.target.split(self.target.join(before) + piece))

    def _find_extensions(self, tail: bytes) -> list[int]:
        """The draft's tokens that start with `tail` and go on, where one of the target's might end after `tail`."""
        first = bisect.bisect(self._unshared, tail)
        end = bisect.bisect(self._unshared, tail, first, key=lambda piece: piece[: len(tail)])
        longer = self._unshared[first:end]
        if len(longer) <= _MOST_TESTED:
            longer = [piece for piece in longer if self._parts_after(piece, len(tail))]
        return [self.draft.ids[piece] for piece in longer]

    def _parts_after(self, piece: bytes, length: int) -> bool:
        lengths = (len(self.target.pieces[token]) for token in self._split((), piece))
        return piece.isspace() or length in itertools.accumulate(lengths)  # what follows white space decides its split


def _map_specials(source: Checkpoint, ours: TokenBytes, other: Checkpoint, theirs: TokenBytes) -> dict[int, int]:
    """By spelling, and the end tokens by their role."""
    mapped = {id_: theirs.specials[text] for text, id_ in ours.specials.items() if text in theirs.specials}
    template, spellings = template_source(other), {id_: text for text, id_ in theirs.specials.items()}
    # The one that ends a turn is the one that the template writes.
    if ends := sorted(other.end_tokens, key=lambda token: spellings.get(token, "\0") not in template):
        mapped |= {token: ends[0] for token in source.end_tokens if mapped.get(token) not in ends}
    return {token: twin for token, twin in mapped.items() if twin < other.spec.vocabulary}
