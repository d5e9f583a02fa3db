"""What the drafters that draft from text share: they describe each draft token, and this learns what it is worth."""

from collections import abc
from dataclasses import dataclass, field

from forerun import tree
from forerun._native import Logistic
from forerun.draft import BaseDrafter, Budget, Draft, Sequence, Step
from forerun.drafters.tenants import Tenants
from forerun.tree import ROOT

_STREAK_MEMORY = 0.8
_LEAST_SCORE = 0.005  # below this a draft token is not worth the Python that it takes to weigh it


@dataclass
class DraftBuilder:
    """One sequence's draft in the making."""

    model: Logistic
    streak: float  # how much better than expected the drafter has lately done on this sequence
    start: int  # the length of the text that the draft tokens follow
    tokens: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    features: list[abc.Sequence[float]] = field(default_factory=list)
    _unclaimed: dict[int, float] = field(default_factory=dict)  # of each parent's chance

    def add(self, parent: int, token: int, *features: float, always: bool = False) -> int | None:
        """Add siblings best first. Returns the node, or None if it is too unlikely to keep."""
        features = (1.0, self.streak, *features)
        left = self._unclaimed.get(parent, 1.0)
        chance = min(self.model.chance(features), left)
        score = chance * (1.0 if parent == ROOT else self.scores[parent])
        # The root's first child is always kept, so that a drafter that has fallen from favour can still learn.
        if score < _LEAST_SCORE and self.tokens and not always:
            return None
        self._unclaimed[parent] = left - chance
        self.tokens.append(token)
        self.parents.append(parent)
        self.scores.append(score)
        self.features.append(features)
        return len(self.tokens) - 1


class LookupDrafter(BaseDrafter):
    """Subclasses give `add_nodes`, and `read` if they follow the reply."""

    def __init__(self, weights: abc.Sequence[float]) -> None:
        """The starting weights of a constant, of the streak, and then of the features that `add_nodes` gives."""
        self._models = Tenants(lambda: Logistic(weights))
        self._streaks: dict[Sequence, float] = {}
        self._read: dict[Sequence, int] = {}
        self._open: dict[Sequence, DraftBuilder] = {}

    def add_nodes(self, seq: Sequence, budget: Budget, builder: DraftBuilder) -> None:
        raise NotImplementedError

    def read(self, seq: Sequence, tokens: list[int]) -> None:
        """Each token of the reply is given once after `attach`, in order, and no token that was not emitted."""

    def attach(self, seq: Sequence, cached: int) -> None:
        self._streaks[seq], self._read[seq] = 0.0, seq.prompt_length

    def release(self, seq: Sequence) -> None:
        for table in (self._streaks, self._read, self._open):
            table.pop(seq, None)

    def propose(self, seqs: list[Sequence], budgets: list[Budget]) -> list[Draft]:
        drafts = []
        for seq, budget in zip(seqs, budgets, strict=True):
            self._read_new(seq)
            self._open[seq] = builder = DraftBuilder(self._models.of(seq), self._streaks[seq], len(seq.tokens))
            self.add_nodes(seq, budget, builder)
            drafts.append(Draft(builder.tokens, builder.parents, builder.scores))
        return drafts

    def observe(self, step: Step) -> None:
        for advance in step.advances:
            seq = advance.seq
            self._read_new(seq)
            if builder := self._open.pop(seq, None):
                # The text judges every draft token whose parent was right, whether or not the target ran it.
                for node, accepted in tree.outcomes(builder.tokens, builder.parents, seq.tokens[builder.start :]):
                    surprise = accepted - builder.model.chance([1.0, 0.0, *builder.features[node][2:]])
                    self._streaks[seq] = _STREAK_MEMORY * self._streaks[seq] + (1 - _STREAK_MEMORY) * surprise * 4
                    builder.model.learn(builder.features[node], accepted)

    def _read_new(self, seq: Sequence) -> None:
        if self._read[seq] < len(seq.tokens):
            self.read(seq, seq.tokens[self._read[seq] :])
            self._read[seq] = len(seq.tokens)
