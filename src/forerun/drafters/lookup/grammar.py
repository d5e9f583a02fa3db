"""`grammar`: drafts the tokens that a request's schema or pattern forces. It joins every drafter unasked."""

from forerun.draft import ROOT, BaseDrafter, Budget, Draft, DrafterContext, Sequence
from forerun.drafters.method import Options


def build(argument: str, context: DrafterContext, options: Options) -> "GrammarDrafter":
    return GrammarDrafter(context.target.spec.vocabulary)


class GrammarDrafter(BaseDrafter):
    def __init__(self, vocabulary: int) -> None:
        self._vocabulary = vocabulary

    def propose(self, seqs: list[Sequence], budgets: list[Budget]) -> list[Draft]:
        return [self._forced(seq, budget) for seq, budget in zip(seqs, budgets, strict=True)]

    def _forced(self, seq: Sequence, budget: Budget) -> Draft:
        tokens = seq.sampler.grammar.forced()[: budget.depth] if seq.sampler.grammar else []
        if not tokens or max(tokens) >= self._vocabulary:
            return Draft()
        return Draft(tokens, range(ROOT, len(tokens) - 1), [1.0] * len(tokens))
