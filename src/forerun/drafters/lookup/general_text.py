"""What follows each short context in a general text, from which Token Recycling's table starts.

The text is model-written: SmolLM3-3B's greedy replies, of up to 128 tokens, to about 400 prompts from GSM8K's training
set and from GPTeacher. It is kept as text so that it serves every tokenizer.
"""

import functools
from array import array
from bisect import bisect_left
from collections import Counter, abc
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np

from forerun.errors import one_line
from forerun.loader import Checkpoint
from forerun.utils.log import notice_once

Context = tuple[int, ...]
Successors = tuple["array[int]", "array[float]"]  # tokens, best first, and their chances

LONGEST_CONTEXT = 3
MOST_SUCCESSORS = 8
_TOKEN_BITS = 21  # three fit in a key

_by_checkpoint: WeakKeyDictionary[Checkpoint, "NGrams"] = WeakKeyDictionary()


class NGrams:
    """A text's positions, sorted by the tokens before them, latest first. Each context then has one range of them."""

    def __init__(self, tokens: abc.Sequence[int]) -> None:
        text = np.asarray(tokens, np.int64)
        following = text[LONGEST_CONTEXT:]
        keys = np.zeros_like(following)
        for back in range(1, LONGEST_CONTEXT + 1):
            keys = keys << _TOKEN_BITS | text[LONGEST_CONTEXT - back : -back]
        order = keys.argsort(kind="stable")
        self._keys, self._following = array("q", keys[order].tobytes()), array("q", following[order].tobytes())
        self.get = functools.lru_cache(4096)(self._count)

    def _count(self, context: Context) -> Successors | None:
        key = functools.reduce(lambda key, token: key << _TOKEN_BITS | token, reversed(context))
        first, end = (
            bisect_left(self._keys, one << _TOKEN_BITS * (LONGEST_CONTEXT - len(context))) for one in (key, key + 1)
        )
        if first == end:
            return None
        counts = Counter(self._following[first:end])
        # Some chance is left for tokens that the text lacks: more if it has many kinds, or the context is short.
        total = end - first + len(counts) / 2 + 1 / len(context)
        best = counts.most_common(MOST_SUCCESSORS)
        return array("i", [token for token, _ in best]), array("f", [count / total for _, count in best])


def general_ngrams(model: Checkpoint) -> NGrams:
    if model not in _by_checkpoint:
        tokenizer, text = model.tokenizer, Path(__file__).with_suffix(".txt").read_text("utf-8")
        try:
            tokens = tokenizer.encode(text, add_special_tokens=False, verbose=False)
        except Exception as error:  # the tokenizers library raises plain exceptions, as for a word that it lacks
            notice_once(f"recycle starts from an empty table, as {model.name} cannot read English: {one_line(error)}")
            tokens = []
        _by_checkpoint[model] = NGrams([token for token in tokens if token < model.spec.vocabulary])
    return _by_checkpoint[model]
