"""Trees whose size the user chose. They never back off."""

import re

from forerun.draft import MAX_TREE_ROWS, Budget, Draft
from forerun.errors import OptionError


class FixedPlanner:
    def __init__(self, budget: Budget) -> None:
        self._budget = budget

    def budget(self, drafting: int, rows: int) -> Budget:
        return self._budget

    def choose(self, drafts: list[Draft], rows: int) -> list[int]:
        return [len(draft) for draft in drafts]

    def observe(self, rows: int, pass_seconds: float, tokens: int, step_seconds: float) -> None:
        pass


def parse_tree(tree: object) -> Budget | None:
    """The budget that a `tree` argument fixes, or None for `auto`."""
    if tree == "auto":
        return None
    match = re.fullmatch(r"(rows|chain):([0-9]{1,9})", tree) if isinstance(tree, str) else None
    if not match:
        raise OptionError(f"tree must be 'auto', 'rows:N' or 'chain:N', not {tree!r}")
    is_chain = match[1] == "chain"
    rows = int(match[2]) + is_chain
    if not 1 <= rows <= MAX_TREE_ROWS:
        raise OptionError(f"tree {tree!r} has {rows} rows with its root; it may have from 1 to {MAX_TREE_ROWS}")
    return Budget(rows, depth=rows - 1, width=1 if is_chain else rows)
