"""`grammar`: guesses the tokens that a request's schema or pattern forces. It joins every drafter unasked."""

from forerun.draft import ROOT, Budget, Draft, DrafterContext, Sequence, Step, Tap
from forerun.errors import check_no_argument


def build(argument: str, context: DrafterContext) -> "GrammarDrafter":
    check_no_argument("grammar", argument)
    return GrammarDrafter(context.target.spec.vocabulary)


class GrammarDrafter:
    taps: tuple[Tap, ...] = ()

    def __init__(self, vocabulary: int) -> None:
        self._vocabulary = vocabulary

    def propose(self, seqs: list[Sequence], budgets: list[Budget]) -> list[Draft]:
        return [self._forced(seq, budget) for seq, budget in zip(seqs, budgets, strict=True)]

    def _forced(self, seq: Sequence, budget: Budget) -> Draft:
        tokens = seq.sampler.grammar.forced()[: budget.depth] if seq.sampler.grammar else []
        if not tokens or max(tokens) >= self._vocabulary:
            return Draft()
        return Draft(tokens, range(ROOT, len(tokens) - 1), [1.0] * len(tokens))

    def attach(self, seq: Sequence, cached: int) -> None: ...
    def observe(self, step: Step) -> None: ...
    def release(self, seq: Sequence) -> None: ...
