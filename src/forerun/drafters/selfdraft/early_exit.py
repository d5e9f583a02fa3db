"""Measures how well a model's early layers already know its next token."""

from collections.abc import Sequence

from forerun.cache import BlockTable, KVCache
from forerun.loader.spec import DecoderSpec
from forerun.models import Decoder, Tap
from forerun.ops import Span
from forerun.sampling import SamplingRule

# Model-written: some prose, some code and some arithmetic.
_TEXT = """To keep a loaf fresh, let it cool before you wrap it, and store it at room temperature. If you will not \
eat it within a few days, cut it into slices and put them in the freezer.

def mean(numbers):
    return sum(numbers) / len(numbers)

A box holds 6 eggs, so 4 boxes hold 4 * 6 = 24 eggs. The answer is 24."""
_MOST_TOKENS = 128
_DEEPEST = 8


def agreements(target: Decoder, cache: KVCache, layers: Sequence[int]) -> dict[int, float]:
    """For each count of layers, how often the head gives the same token after those as after all."""
    slots, count = BlockTable(), target.spec.layers
    most = min(_MOST_TOKENS, target.spec.max_positions, cache.longest(cache.spare_pages))
    encoded = target.checkpoint.tokenizer.encode(_TEXT, verbose=False)[:most]
    tokens = [token % target.spec.vocabulary for token in encoded]
    forward = target.bind(cache, len(tokens), map(Tap, [*layers, count]))
    head = target.bind(cache, len(tokens), (), range(count, count))
    try:
        cache.reserve(slots, len(tokens))
        span, picks = Span(tokens, 0, slots.pages), {}
        forward.run([span])
        for tap, states in forward.taps.items():
            logits = head.run([span._replace(outputs=len(tokens))], states)
            picks[tap.layer] = [
                best.tokens for best in target.backend.rank_rows(logits, [SamplingRule()] * len(logits), 1)
            ]
    finally:
        cache.release(slots)
    return {
        layer: sum(a == b for a, b in zip(picks[layer], picks[count], strict=True)) / len(tokens) for layer in layers
    }


def likely_speedup(spec: DecoderSpec, layer: int, agreement: float) -> float:
    """Of the best chain, where a pass costs as much as the weights that it reads."""
    step = spec.share_of_a_pass(layer, with_head=True)
    return max(sum(agreement**level for level in range(depth + 1)) / (1 + depth * step) for depth in range(1, _DEEPEST))
