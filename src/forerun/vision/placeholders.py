"""Where a prompt's pictures stand among its tokens, and what follows from that for the caches and for RoPE."""

import bisect
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from forerun.vision.images import Image
    from forerun.vision.processors import Layout


class Placeholder(NamedTuple):
    """The tokens that stand for one tile of a picture. The tower's output takes the place of their embeddings."""

    start: int
    end: int
    key: int  # a digest of all that this output depends on. It is wider than any token id
    image: "Image"
    layout: "Layout"
    tile: int
    with_markup: tuple[int, int]  # the start and the end, with the special tokens around it
    position_delta: int  # of the text after it. With M-RoPE a picture takes only as many positions as its longer side
    has_mrope: bool
    is_whole: bool  # its rows see each other, so no pass may end among them


Placeholders = Sequence[Placeholder]


def after(placeholders: Placeholders, slot: int) -> Placeholders:
    """Those that have a token there or later."""
    return placeholders[bisect.bisect(placeholders, slot, key=lambda one: one.end) :]


def cache_keys(tokens: list[int], placeholders: Placeholders) -> list[int]:
    """The tokens, with each picture's key in its place. So two pictures never share a page."""
    keys = list(tokens)
    for one in placeholders:
        keys[one.start : one.end] = [one.key] * (one.end - one.start)
    return keys[: len(tokens)]


def without_images(tokens: list[int], placeholders: Placeholders) -> list[int]:
    kept, at = [], 0
    for one in placeholders:
        kept += tokens[at : one.with_markup[0]]
        at = one.with_markup[1]
    return kept + tokens[at:]


def positions(placeholders: Placeholders, start: int, end: int) -> tuple[int, list[int]]:
    """For a span of these slots: its `position_delta` and its `positions`."""
    later = after(placeholders, start)
    delta = placeholders[-len(later) - 1].position_delta if len(later) < len(placeholders) else 0
    listed: list[int] = []
    for one in later:
        if one.start >= end:
            break
        if one.has_mrope:
            first, columns = one.start + delta, one.layout.grid[0]
            listed += [slot + delta for slot in range(start + len(listed) // 3, one.start) for _ in range(3)]
            for index in range(max(start - one.start, 0), min(end, one.end) - one.start):
                listed += first, first + index // columns, first + index % columns
        delta = one.position_delta
    return delta, listed
