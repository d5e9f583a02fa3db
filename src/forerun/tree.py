"""Arithmetic on draft trees.

A tree is a list of parents, one for each drafted node. A parent comes before its children, and
`ROOT` stands for the last committed token, which is not in the list.
"""

from collections.abc import Iterable, Sequence

ROOT = -1


def depths(parents: Sequence[int]) -> list[int]:
    """The root's children have depth 1."""
    result: list[int] = []
    for parent in parents:
        result.append(1 if parent == ROOT else result[parent] + 1)
    return result


def children_of(parents: Sequence[int]) -> dict[int, list[int]]:
    """For the root and every node."""
    children: dict[int, list[int]] = {node: [] for node in range(ROOT, len(parents))}
    for node, parent in enumerate(parents):
        children[parent].append(node)
    return children


def branch(tokens: Sequence[int], parents: Sequence[int], node: int) -> list[int]:
    """The tokens from the root to `node`."""
    path = []
    while node != ROOT:
        path.append(tokens[node])
        node = parents[node]
    return path[::-1]


def branches(tokens: Sequence[int], parents: Sequence[int]) -> dict[int, tuple[int, ...]]:
    """The same for the root and then every node."""
    found: dict[int, tuple[int, ...]] = {ROOT: ()}
    for node, (token, parent) in enumerate(zip(tokens, parents, strict=True)):
        found[node] = (*found[parent], token)
    return found


def children_by_token(tokens: Sequence[int], parents: Sequence[int]) -> dict[tuple[int, int], int]:
    """(parent, token) -> node. Of siblings with the same token, the first stands for all."""
    children: dict[tuple[int, int], int] = {}
    for node, edge in enumerate(zip(parents, tokens, strict=True)):
        children.setdefault(edge, node)
    return children


def follow(tokens: Sequence[int], parents: Sequence[int], text: Iterable[int]) -> list[int]:
    """The nodes that spell out the start of `text`."""
    children = children_by_token(tokens, parents)
    path: list[int] = []
    for token in text:
        node = children.get((path[-1] if path else ROOT, token))
        if node is None:
            break
        path.append(node)
    return path


def outcomes(tokens: Sequence[int], parents: Sequence[int], text: Sequence[int]) -> list[tuple[int, bool]]:
    """Each node whose parent is on the path of `text`, and whether the text went on through it."""
    following = dict(zip([ROOT, *follow(tokens, parents, text)], text, strict=False))
    return [(node, tokens[node] == following[parent]) for node, parent in enumerate(parents) if parent in following]


def best_first(parents: Sequence[int], scores: Sequence[float], depth: int, width: int) -> list[int]:
    """Nodes from the highest score down, so that every prefix of the result is a tree.

    Nodes deeper than `depth`, or behind `width` better siblings, are left out with their descendants.
    """
    capped: list[float] = []  # no node may outrank its parent
    for parent, score in zip(parents, scores, strict=True):
        capped.append(score if parent == ROOT else min(score, capped[parent]))
    levels = depths(parents)
    vacancies = {ROOT: width}
    order = []
    for node in sorted(range(len(parents)), key=lambda node: -capped[node]):
        if levels[node] <= depth and vacancies.get(parents[node], 0) > 0:
            vacancies[parents[node]] -= 1
            vacancies[node] = width
            order.append(node)
    return order


def clip(parents: Sequence[int], nodes: int, depth: int) -> list[int]:
    """The parents of the first `nodes` nodes that are no deeper than `depth`."""
    return subtree_parents(parents, [node for node, level in enumerate(depths(parents)) if level <= depth][:nodes])


def fit_shape(parents: Sequence[int], scores: Sequence[float], shape: Sequence[int]) -> list[int]:
    """The nodes that have a place in `shape`, where the k-th child is the k-th best."""
    children, places = children_of(parents), children_of(shape)
    pairs = [(ROOT, ROOT)]
    for node, place in pairs:  # it grows as it is walked
        pairs += zip(sorted(children[node], key=lambda child: -scores[child]), places[place], strict=False)
    return [node for node, _ in pairs[1:]]


def subtree_parents(parents: Sequence[int], nodes: Sequence[int]) -> list[int]:
    """The parents of the tree that `nodes` form, numbered by their place in `nodes`."""
    place = {ROOT: ROOT} | {node: index for index, node in enumerate(nodes)}
    return [place[parents[node]] for node in nodes]


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    return next((index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
