"""A pass cut in two at a layer, so that rows which a drafter has taken through the first half need not go again."""

from collections.abc import Iterable, Sequence

from forerun.cache import KVCache
from forerun.models.base import Tap
from forerun.models.decoder import Decoder
from forerun.ops import Span
from forerun.ops.arrays import Array, concatenate, split


class SplitPass:
    """It can tap only the second half. The kernels are row-invariant, so its bits are those of a whole pass."""

    def __init__(self, decoder: Decoder, cache: KVCache, max_rows: int, taps: Iterable[Tap], layer: int) -> None:
        self._middle = Tap(layer)
        self._first = decoder.bind(cache, max_rows, [self._middle], range(layer))
        self._second = decoder.bind(cache, max_rows, taps, range(layer, decoder.spec.layers))
        self.taps = self._second.taps
        self._first_share = decoder.spec.share_of_a_pass(layer, with_head=False)
        self.share = 1.0  # of a whole pass's weights, that the last run read

    def run(self, spans: Sequence[Span], known: Sequence[Array]) -> Array:
        """`known` has the states at the cut for the first rows of each span, whose early keys are in the cache."""
        rest = [
            span._replace(tokens=span.tokens[len(states) :], start=span.start + len(states), outputs=0)
            for span, states in zip(spans, known, strict=True)
        ]
        if unknown := [span for span in rest if span.tokens]:
            self._first.run(unknown)
        self.share = 1 - self._first_share * (not unknown)
        computed = split(self._first.taps[self._middle], [len(span.tokens) for span in rest])
        return self._second.run(
            spans, concatenate([part for pair in zip(known, computed, strict=True) for part in pair])
        )
