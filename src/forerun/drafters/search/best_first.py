"""Grows a tree best-first, for any drafter that can rank the tokens after a node. csrc/search has the arithmetic."""

from forerun import _native
from forerun.draft import Draft


class BestFirstTree(_native.BestFirstTree):
    def draft(self) -> Draft:
        return Draft(self.tokens, self.parents, self.scores)
