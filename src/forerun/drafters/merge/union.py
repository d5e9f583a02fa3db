"""Lays several drafters' trees over each other, and scores each node. csrc/search has the arithmetic."""

from collections.abc import Sequence

from forerun import _native
from forerun.draft import Draft

UnionScorer = _native.UnionScorer


class Union(_native.Union):
    def __init__(self, drafts: dict[str, Draft], scorer: UnionScorer, favoured: Sequence[str] = ()) -> None:
        """A shared draft token is credited to a `favoured` source, or else to the surest."""
        super().__init__(drafts, scorer, favoured)
        (tokens, parents, scores, credited), names = self.nodes(), list(drafts)
        self.draft = Draft(tokens, parents, scores, [names[source] for source in credited])
