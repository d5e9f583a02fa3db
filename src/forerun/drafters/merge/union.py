"""Lays several drafters' trees over each other, and scores each node from what they all say of it."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from forerun import tree
from forerun.draft import Draft
from forerun.drafters.logistic import Logistic, logit
from forerun.tree import ROOT

_UNLISTED = 0.02  # the chance that a source is taken to give a token which it did not guess
# A node starts from its keenest source's odds. These weigh that, the others' support, and their rival guesses.
_COMMON_WEIGHTS = (0.0, 1.0, 0.5, -0.6)
_TRUST = 0.5


class UnionScorer:
    """One model for each set of sources that has a view on the same position."""

    def __init__(self, trusted: Collection[str] = ()) -> None:
        """A node's odds start partway towards the view of a `trusted` source."""
        self._trusted = trusted
        self.models: dict[tuple[str, ...], Logistic] = {}

    def weigh(self, chances: Mapping[str, float], claimed: Mapping[str, float]) -> tuple[Logistic, list[float]]:
        """`chances` are from the sources that guessed this token. `claimed` sums each one's guesses here."""
        sources = tuple(claimed)
        if sources not in self.models:
            self.models[sources] = Logistic(
                _COMMON_WEIGHTS + tuple(_TRUST * (name in self._trusted) for name in sources)
            )
        best = max(chances.values())
        support = sum(map(_evidence, chances.values())) - _evidence(best)
        rivals = sum(
            _evidence(total - chances.get(source, 0.0))
            for source, total in claimed.items()
            if chances.get(source) != best
        )
        each = [logit(chances.get(source, _UNLISTED)) - logit(best) for source in sources]
        return self.models[sources], [1.0, logit(best), support, rivals, *each]


class Union:
    def __init__(self, drafts: Mapping[str, Draft], scorer: UnionScorer, favoured: Collection[str] = ()) -> None:
        """A shared guess is credited to a `favoured` source, or else to the surest."""
        nodes: dict[tuple[int, int], int] = {}  # by parent and token
        views: list[dict[str, float]] = []  # each source's chance for the node, given its parent
        claimed: dict[int, dict[str, float]] = defaultdict(dict)
        for source, draft in drafts.items():
            ours = {ROOT: ROOT}
            for node, (token, parent, score) in enumerate(zip(draft.tokens, draft.parents, draft.scores, strict=True)):
                ours[node] = nodes.setdefault((ours[parent], token), len(nodes))
                if ours[node] == len(views):
                    views.append({})
                if source not in views[ours[node]]:
                    above = 1.0 if parent == ROOT else draft.scores[parent]
                    views[ours[node]][source] = chance = min(score / above, 1.0) if above else 0.0
                    claimed[ours[parent]][source] = claimed[ours[parent]].get(source, 0.0) + chance

        parents, tokens = [parent for parent, _ in nodes], [token for _, token in nodes]
        self._judged = [scorer.weigh(view, claimed[parent]) for view, parent in zip(views, parents, strict=True)]
        chances = [model.chance(features) for model, features in self._judged]
        totals: dict[int, float] = defaultdict(float)
        for parent, chance in zip(parents, chances, strict=True):
            totals[parent] += chance
        scores: list[float] = []
        for parent, chance in zip(parents, chances, strict=True):
            scores.append(chance / max(totals[parent], 1.0) * (1.0 if parent == ROOT else scores[parent]))
        sources = [max(view.items(), key=lambda item: (item[0] in favoured, item[1]))[0] for view in views]
        self.draft = Draft(tokens, parents, scores, sources)

    def learn(self, text: Sequence[int]) -> None:
        """`text` is what really followed."""
        for node, accepted in tree.outcomes(self.draft.tokens, self.draft.parents, text):
            model, features = self._judged[node]
            model.learn(features, accepted)


def _evidence(chance: float) -> float:
    return -math.log(1 - min(chance, 0.98))
