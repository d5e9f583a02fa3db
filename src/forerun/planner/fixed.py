"""Trees whose size or shape the user chose. They never back off."""

import itertools
import math
import operator
import os
import re
from collections.abc import Sequence
from pathlib import Path

from forerun.draft import MAX_TREE_ROWS, Budget, Draft
from forerun.errors import OptionError
from forerun.planner.base import Kept, Load
from forerun.planner.tree_files import read_tree
from forerun.tree import ROOT, children_of, depths
from forerun.utils.files import user_path

_PUBLISHED = {path.stem: path for path in sorted(Path(__file__).with_name("shapes").glob("*.json"))}


class FixedPlanner:
    def __init__(self, budget: Budget) -> None:
        self._budget = budget

    def budget(self, contexts: Sequence[int], load: Load) -> Budget:
        return self._budget

    def choose(self, drafts: list[Draft], probes: list[Draft], contexts: Sequence[int], load: Load) -> list[Kept]:
        return list(map(Kept, map(len, drafts), map(len, probes)))

    def likely_saving(self, sequences: int, context: int) -> float:
        return math.inf

    def observe(self, load: Load, pass_seconds: float, tokens: float, step_seconds: float) -> None:
        pass


def parse_tree(tree: object) -> Budget | None:
    """The budget that a `tree` argument fixes, or None for `auto`."""
    if tree == "auto":
        return None
    if isinstance(tree, str) and (match := re.fullmatch(r"(rows|chain):([0-9]{1,9})", tree)):
        is_chain = match[1] == "chain"
        rows = _checked_rows(tree, int(match[2]) + is_chain)
        return Budget(rows, depth=rows - 1, width=1 if is_chain else rows, probe_rows=MAX_TREE_ROWS * is_chain)
    if isinstance(tree, str) and re.fullmatch(r"[1-9][0-9]{0,8}(x[1-9][0-9]{0,8})*", tree):
        widths = list(map(int, tree.split("x")))[: MAX_TREE_ROWS + 1]
        _checked_rows(tree, 1 + sum(min(nodes, 10**9) for nodes in itertools.accumulate(widths, operator.mul)))
        shape = _levels_of(widths)
    elif isinstance(tree, str) and tree in _PUBLISHED and not os.path.isfile(tree):  # noqa: PTH113
        shape = read_tree(_PUBLISHED[tree])
    elif isinstance(tree, os.PathLike) or (isinstance(tree, str) and (os.path.isfile(tree) or re.search("[./]", tree))):  # noqa: PTH113
        shape = read_tree(user_path(tree))
    else:
        raise OptionError(
            f"tree must be auto, rows:N, chain:N, children by level as in 4x2x2, {', '.join(_PUBLISHED)}, "
            f"or a file, not {tree!r}"
        )
    width = max(map(len, children_of(shape).values()))
    rows = _checked_rows(tree, 1 + len(shape))
    return Budget(rows, max(depths(shape), default=0), width, shape=tuple(shape), probe_rows=MAX_TREE_ROWS)


def _checked_rows(tree: object, rows: int) -> int:
    if not 1 <= rows <= MAX_TREE_ROWS:
        raise OptionError(f"tree {tree} has {rows} rows with its root; it may have from 1 to {MAX_TREE_ROWS}")
    return rows


def _levels_of(widths: list[int]) -> list[int]:
    parents: list[int] = []
    level: Sequence[int] = [ROOT]
    for width in widths:
        first = len(parents)
        parents += [node for node in level for _ in range(width)]
        level = range(first, len(parents))
    return parents
