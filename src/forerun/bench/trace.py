"""Watches an `LLM`'s steps, for the figures that a completion's statistics do not hold."""

from collections import Counter, defaultdict
from typing import Any

from forerun.draft import Step
from forerun.llm import LLM
from forerun.planner import Load
from forerun.planner.tree_files import with_root
from forerun.tree import ROOT, children_of


class Trace:
    def __init__(self, llm: LLM) -> None:
        self.costs = llm.session.costs()
        self.passes = 0
        self.offered: Counter[int] = Counter()  # by depth: passes in which the text reached a node with children
        self.accepted: dict[str, Counter[int]] = defaultdict(Counter)  # by source, then by depth
        self.first_ranks: Counter[int] = Counter()  # of the root's accepted child
        self._shapes: Counter[tuple[int, ...]] = Counter()
        self._expected_tokens = self._pass_seconds = self._plain_seconds = 0.0
        llm.session.engine.listeners.append(self._record)

    def _record(self, step: Step) -> None:
        for advance in step.advances:
            draft, path = advance.draft, advance.path
            if advance.start < advance.seq.prompt_length:
                continue
            children = children_of(draft.parents)
            self.passes += 1
            self.offered.update(depth for depth, node in enumerate([ROOT, *path], 1) if children[node])
            for depth, node in enumerate(path, 1):
                self.accepted[draft.sources[node]][depth] += 1
            self.first_ranks.update(children[ROOT].index(node) for node in path[:1])
            self._shapes[_level_by_level(children)] += 1
            rows, context = 1 + len(draft), advance.start + 1
            self._expected_tokens += 1 + sum(draft.scores)
            self._pass_seconds += self.costs(Load(rows, context, rows * context))
            self._plain_seconds += self.costs(Load(1, context, context))

    def predicted_speedup(self, draft_seconds: float) -> float | None:
        """From the drafts' scores and the cost model, which is all that the planner knows before a pass."""
        if not self.passes:
            return None
        return self._expected_tokens / self.passes * self._plain_seconds / (self._pass_seconds + draft_seconds)

    def summary(self, draft_seconds: float) -> dict[str, Any]:
        levels = range(1, max(self.offered, default=0) + 1)
        shape, uses = (self._shapes.most_common(1) or [((), 0)])[0]
        return {
            "passes": self.passes,
            "mean_rows": 1 + sum(len(shape) * n for shape, n in self._shapes.items()) / max(self.passes, 1),
            "offered_by_depth": [self.offered[depth] for depth in levels],
            "accepted_by_depth": {
                source: [counts[depth] for depth in levels] for source, counts in self.accepted.items()
            },
            "commonest_tree": {"parents": with_root(shape), "passes": uses},
            "predicted_speedup": self.predicted_speedup(draft_seconds),
            "pass_seconds": {rows: self.costs(Load(rows, 0, 0)) for rows in self.costs.points},
        }


def _level_by_level(children: dict[int, list[int]]) -> tuple[int, ...]:
    """One numbering for all trees of a shape."""
    order, parents = [ROOT], []
    for place, node in enumerate(order):  # it grows as it is walked
        order += children[node]
        parents += [place - 1] * len(children[node])
    return tuple(parents)
