"""Shortens two kinds of loop with which published templates search the conversation again for each message.

Both make a template quadratic, and neither rewriting changes what it writes.
"""

from collections.abc import Iterator
from typing import Any

from jinja2 import nodes

# What a test may consist of, if its result is to depend on its variables alone.
_PURE = (nodes.Name, nodes.Const, nodes.Getattr, nodes.Getitem, nodes.Compare, nodes.Operand)
_LOGIC = (nodes.Not, nodes.And, nodes.Or)


def stop_when_idle(loop: nodes.For) -> None:
    """Gemma 4's loops are all `if not found`. Once a turn does nothing, so will all the others."""
    if (branch := _only_branch(loop)) is None or (names := _names(branch.test)) is None:
        return
    if isinstance(loop.target, nodes.Name) and not names & {loop.target.name, "loop"}:
        if not branch.body:
            branch.body = [nodes.Break()]
        elif not branch.elif_ and not branch.else_:
            branch.else_ = [nodes.Break()]


def search_of(loop: nodes.For) -> tuple[nodes.Expr, nodes.Expr] | None:
    """The list and the start, if the loop only sets a flag where an item of `list[start:]` passes a test.

    gpt-oss's template looks for a later answer in that way.
    """
    branch, items = _only_branch(loop), loop.iter
    if branch is None or branch.elif_ or branch.else_ or len(branch.body) != 1:
        return None
    action = branch.body[0]
    sets_flag = isinstance(action, nodes.Assign) and isinstance(action.target, nodes.NSRef)
    if not (sets_flag and isinstance(getattr(action, "node", None), nodes.Const)):
        return None
    if not isinstance(loop.target, nodes.Name) or _names(branch.test) != {loop.target.name}:
        return None
    if isinstance(items, nodes.Getitem) and isinstance(part := items.arg, nodes.Slice):
        return (items.node, part.start) if part.start and not (part.stop or part.step) else None
    return None


class Search:
    """One such loop, over one list of messages. It ends at its first hit, and ignores earlier misses."""

    def __init__(self, items: list[Any]) -> None:
        self.items = items
        self._first = self._next = 0  # the items between are misses

    def starting_at(self, start: int) -> Iterator[Any]:
        if not self._first <= start <= self._next:
            self._first = self._next = start
        while self._next < len(self.items):
            yield self.items[self._next]
            self._next += 1


def _only_branch(loop: nodes.For) -> nodes.If | None:
    is_plain = len(loop.body) == 1 and not (loop.else_ or loop.test or loop.recursive)
    return loop.body[0] if is_plain and isinstance(loop.body[0], nodes.If) else None


def _names(test: nodes.Node) -> set[str] | None:
    """None unless it is pure."""
    parts = [test, *test.find_all(nodes.Node)]
    if not all(isinstance(part, _PURE + _LOGIC) for part in parts):
        return None
    return {part.name for part in parts if isinstance(part, nodes.Name)}
