"""With a large vocabulary, most of a head's step is spent on logits of rare tokens. So it usually leaves them out."""

from dataclasses import replace

import numpy as np

from forerun.draft import Budget, Draft, DrafterContext, Sequence
from forerun.drafters.heads.base import Head, Projection
from forerun.drafters.heads.drafter import HeadDrafter
from forerun.models import Model
from forerun.ops.arrays import HostArray

USUAL_SIZE = 49152
_LEAST_TO_CUT = 100_000
_SPECIAL_SHARE = 0.02  # of the size: the vocabulary's last tokens, where the special ones are
_RECENT, _MOST_MISSED = 64, 0.125  # tokens of the text, and the share of them that may be rare


def frequent_tokens(target: Model, size: int | None) -> HostArray | None:
    """None for all of them. BPE numbers its tokens roughly from the commonest to the rarest."""
    vocabulary = target.spec.vocabulary
    size = USUAL_SIZE * (vocabulary >= _LEAST_TO_CUT) if size is None else size
    if not (0 < size < vocabulary and target.decoder and target.decoder.spec.logit_scale == 1):
        return None
    special = int(size * _SPECIAL_SHARE)
    return np.concatenate([np.arange(size - special), np.arange(vocabulary - special, vocabulary)])


class CutVocabularyDrafter(HeadDrafter):
    """While a text has many other tokens, as in a language that the first ones do not cover, it ranks them all."""

    def __init__(self, head: Head, context: DrafterContext) -> None:
        super().__init__(head, context)
        target = context.target.decoder
        assert target
        assert self._tokens is not None
        whole = Projection(target.weights.head, target.spec.vocabulary, target.spec.logit_cap).readout(target.backend)
        self._cut, self._whole_head = head, replace(head, readouts=[whole] * len(head.readouts), tokens=None)
        self._cut_tokens, self._is_rare = self._tokens, np.ones(target.spec.vocabulary, bool)
        self._is_rare[self._tokens] = False

    def propose(self, seqs: list[Sequence], budgets: list[Budget]) -> list[Draft]:
        missed = self._is_rare[[token for seq in seqs for token in seq.text_tokens[-_RECENT:]]].mean()
        self._head, self._tokens = (self._whole_head, None) if missed > _MOST_MISSED else (self._cut, self._cut_tokens)
        return super().propose(seqs, budgets)
