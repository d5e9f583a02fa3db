"""A vocabulary as bytes, so that two tokenizers' tokens can be compared, and any piece of a text can be split."""

import re
from collections.abc import Sequence

import tokenizers

from forerun.errors import ModelError
from forerun.loader import Checkpoint

_PRINTED = [*range(33, 127), *range(161, 173), *range(174, 256)]  # a byte-level vocabulary spells these as themselves
_SPELLED = {256 + place: byte for place, byte in enumerate(byte for byte in range(256) if byte not in _PRINTED)}
_FALLBACK = re.compile("<0x([0-9A-F]{2})>")
_NOT_UTF8 = re.compile("( ?[\udc80-\udcff]+)")  # a space merges with the start of a character
_LONGEST_MATCH = 32  # bytes


class TokenBytes:
    """Special tokens have no bytes, so no text is ever split into one."""

    def __init__(self, model: Checkpoint) -> None:
        backend = getattr(model.tokenizer, "backend_tokenizer", None)
        if backend is None or isinstance(backend.model, tokenizers.models.WordPiece | tokenizers.models.WordLevel):
            raise ModelError(f"the tokens of {model.name} do not stand for bytes, as BPE's and SentencePiece's do")
        added, is_byte_level = model.tokenizer.added_tokens_decoder, "ByteLevel" in repr(backend.decoder)
        spellings = backend.get_vocab(with_added_tokens=False)
        self.pieces = [b""] * max(model.spec.vocabulary, max(spellings.values()) + 1, max(added, default=0) + 1)
        self.specials = {token.content: id_ for id_, token in added.items() if token.special}
        self._names = {id_: name.encode() for name, id_ in self.specials.items()}
        fallbacks = []
        for spelling, id_ in spellings.items():
            if is_byte_level:
                self.pieces[id_] = spelling.translate(_SPELLED).encode("latin-1", "ignore")
            elif match := _FALLBACK.fullmatch(spelling):
                self.pieces[id_] = bytes.fromhex(match[1])
                fallbacks.append(id_)
            else:
                self.pieces[id_] = spelling.replace("▁", " ").encode()
        for id_, token in added.items():
            text = token.content if is_byte_level else token.content.replace("▁", " ")
            self.pieces[id_] = b"" if token.special else text.encode()
        self.pieces[model.spec.vocabulary :] = [b""] * (len(self.pieces) - model.spec.vocabulary)
        # Of several ids with the same bytes, a tokenizer writes the lowest that is no byte fallback.
        self.ids = {self.pieces[id_]: id_ for id_ in fallbacks}
        others = set(range(len(self.pieces))).difference(fallbacks)
        self.ids |= {self.pieces[id_]: id_ for id_ in sorted(others, reverse=True)}
        self.ids.pop(b"", None)

        # The same steps on the same model, with no special tokens. It numbers the other added tokens afresh.
        self._plain = plain = tokenizers.Tokenizer(backend.model)
        plain.normalizer, plain.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        ordinary = {id_: token for id_, token in added.items() if not token.special}
        plain.add_tokens(list(ordinary.values()))
        self._renumbered = {plain.token_to_id(token.content): id_ for id_, token in ordinary.items()}
        self._lead_lengths = {lead: len(self._encode(lead)) for lead in "0\n"}
        self.adds_space = self.join(self._encode("a")) == b" a"  # at the start of a text, as SentencePiece does

    def spelling(self, token: int) -> bytes:
        """A special token gives its name."""
        return self._names.get(token) or self.pieces[token]

    def join(self, tokens: Sequence[int]) -> bytes:
        return b"".join(map(self.pieces.__getitem__, tokens))

    def split(self, data: bytes) -> list[int]:
        """As the tokenizer would in the middle of a text. The bytes may start or end within a character."""
        tokens = []
        for number, run in enumerate(_NOT_UTF8.split(data.decode(errors="surrogateescape"))):
            if run:
                own, found = run.encode(errors="surrogateescape"), [] if number % 2 else self._within_a_text(run)
                # A normaliser may have altered it.
                tokens += found if self.join(found) == own else self._longest_matches(own)
        return tokens

    def word_start(self, tokens: Sequence[int], least: int) -> int:
        """From where, at `least` or later, the tokens may be split differently once more text follows."""
        start = len(tokens)
        while start > least and (piece := self.pieces[tokens[start - 1]]):
            start -= 1
            if starts_word(piece):
                break
        return start

    def _within_a_text(self, text: str) -> list[int]:
        """After a character that does not merge with it, which takes any space that is added at the start."""
        lead = "\n" if text[0].isnumeric() else "0"
        return self._encode(lead + text)[self._lead_lengths[lead] :]

    def _encode(self, text: str) -> list[int]:
        return [self._renumbered.get(id_, id_) for id_ in self._plain.encode(text, add_special_tokens=False).ids]

    def _longest_matches(self, data: bytes) -> list[int]:
        """A byte that no token has is left out."""
        tokens, at = [], 0
        while at < len(data):
            ends = range(min(at + _LONGEST_MATCH, len(data)), at, -1)
            end = next((end for end in ends if data[at:end] in self.ids), None)
            tokens += [self.ids[data[at:end]]] if end else []
            at = end or at + 1
        return tokens


def starts_word(piece: bytes) -> bool:
    return piece[:1] == b" " and bool(piece[1:2].strip())
