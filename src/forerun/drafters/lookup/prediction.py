"""`prediction`: drafts from the text that a request says it expects. It joins every drafter unasked."""

from forerun.draft import Budget, DrafterContext, Sequence
from forerun.drafters.lookup.base import DraftBuilder, LookupDrafter
from forerun.drafters.lookup.suffix import WEIGHTS, add_counted
from forerun.drafters.method import Options
from forerun.suffix import SuffixDecodingCache

_DEPTH = 128
_START = [2**31 - 1] * 8  # put before both texts, so that they match from their first token
_HEAD_START = 1.0  # in log-odds: the caller expects this text, which cannot be said of a prompt


def build(argument: str, context: DrafterContext, options: Options) -> "PredictionDrafter":
    return PredictionDrafter(context.target.spec.vocabulary)


class PredictionDrafter(LookupDrafter):
    """Follows the prediction while the reply does, and finds its place again after an edit by the longest match."""

    def __init__(self, vocabulary: int) -> None:
        super().__init__((WEIGHTS[0] + _HEAD_START, *WEIGHTS[1:]))
        self._vocabulary = vocabulary
        self._cache = SuffixDecodingCache(_DEPTH, max_cached_requests=0)

    def attach(self, seq: Sequence, cached: int) -> None:
        super().attach(seq, cached)
        if seq.prediction:
            self._cache.start_request(seq, _START + seq.prediction)

    def release(self, seq: Sequence) -> None:
        super().release(seq)
        if seq in self._cache.active_requests:
            self._cache.stop_request(seq)

    def add_nodes(self, seq: Sequence, budget: Budget, builder: DraftBuilder) -> None:
        if seq.prediction:
            reply = _START + seq.tokens[max(seq.prompt_length, len(seq.tokens) - _DEPTH // 2) :]
            found = self._cache.speculate(seq, reply, budget.rows - 1, 1.0, 8.0, 0.05, budget.width > 1)
            add_counted(builder, found, self._vocabulary)
