"""The two kinds of BPE that GGUF holds, built with the `tokenizers` library."""

import re
from collections import defaultdict
from typing import Any

import numpy as np
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from forerun.loader.gguf.pre_tokenizers import PreTokenizer
from forerun.loader.tokenizer.files import sentencepiece_decoder

Merges = list[tuple[str, str]]

_TWIN = "\0"  # it follows the spelling of a token that is listed again, and no merge leads there


class Pieces:
    """The library needs a spelling for each id. Of equal ones, a text is given one id, and all are decoded."""

    def __init__(self, tokens: list[str], merges: Merges, is_byte_level: bool) -> None:
        self.ids, self.merges = dict(zip(tokens, range(len(tokens)), strict=True)), merges
        self.twins: set[int] = set()
        if len(self.ids) < len(tokens):
            self._tell_apart(tokens, is_byte_level)
        self.untwin = [decoders.Replace(Regex(r"\x00\d+\x00\z"), "")] if self.twins else []

    def _tell_apart(self, tokens: list[str], is_byte_level: bool) -> None:
        """Google's Gemma 4 QAT files list #, // and <? twice: the tokens that start with a byte order mark lack it.

        The common token is the earlier one, except that SentencePiece lists single characters after all others.
        """
        places = defaultdict(list)
        for id_, text in enumerate(tokens):
            places[text].append(id_)
        for text, ids in places.items():
            self.ids[text] = ids.pop(-1 if len(text) == 1 and not is_byte_level else 0)
            self.twins.update(ids)
        self.merges = [pair for pair in self.merges if all(one in self.ids for one in (*pair, "".join(pair)))]
        self.ids |= {f"{tokens[id_]}{_TWIN}{id_}{_TWIN}": id_ for id_ in self.twins}


def listed_merges(merges: list[str]) -> Merges:
    return [(merge[: (space := merge.find(" ", 1))], merge[space + 1 :]) for merge in merges]


def merges_by_score(pieces: list[str], scores: Any) -> Merges:
    """SentencePiece joins the two neighbours that make the token with the highest score.

    Of equal ones it joins the leftmost, so a run of spaces grows from its start: the longer token goes first.
    """
    known, order = set(pieces), np.lexsort(([-len(piece) for piece in pieces], -scores.astype(float)))
    return [
        (left, right)
        for piece in map(pieces.__getitem__, order.tolist())
        for cut in range(len(piece) - 1, 0, -1)
        if (left := piece[:cut]) in known and (right := piece[cut:]) in known
    ]


def byte_level(pieces: Pieces, rule: PreTokenizer, added: list[str]) -> Tokenizer:
    backend = Tokenizer(models.BPE(pieces.ids, pieces.merges, ignore_merges=rule.ignore_merges))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.splits]
    as_bytes, alphabet = pre_tokenizers.ByteLevel(False, use_regex=False), set(pre_tokenizers.ByteLevel.alphabet())
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
    # An added token is plain text, and the decoder would take one such as ü for the spelling of a byte.
    steps = pieces.untwin + [
        decoders.Replace(Regex(rf"\A{re.escape(text)}\z"), as_bytes.pre_tokenize_str(text)[0][0])
        for text in added
        if not text.isascii() and alphabet.issuperset(text)
    ]
    backend.decoder = decoders.Sequence([*steps, decoders.ByteLevel()]) if steps else decoders.ByteLevel()
    return backend


def sentencepiece(pieces: Pieces, unknown: str | None, space: str, splits_lines: bool) -> Tokenizer:
    """`space` says where one is added: as Metaspace's prepend_scheme, or "legacy" for after every added token."""
    backend = Tokenizer(models.BPE(pieces.ids, pieces.merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    steps: list[Any] = [pre_tokenizers.Split(Regex(r"\n+"), "isolated")] * splits_lines
    if space in ("first", "always"):
        steps.insert(0, pre_tokenizers.Metaspace("▁", space, split=False))
    else:
        leading = [normalizers.Prepend("▁")] if space == "legacy" else []
        backend.normalizer = normalizers.Sequence([*leading, normalizers.Replace(" ", "▁")])
    if steps:
        backend.pre_tokenizer = pre_tokenizers.Sequence(steps) if steps[1:] else steps[0]
    decoder = sentencepiece_decoder(*([decoders.Strip(" ", left=1)] if space != "never" else []))
    backend.decoder = decoders.Sequence([*pieces.untwin, decoder]) if pieces.untwin else decoder
    return backend
