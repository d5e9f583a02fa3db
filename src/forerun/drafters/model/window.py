"""How much of a long text a draft model reads. Far context improves few draft tokens, and takes time to read."""

from collections.abc import Callable

from forerun.cache import KVCache
from forerun.models import Model
from forerun.ops import PAGE_SLOTS

_CONTEXT_SHARE, _LEAST_WINDOW = 0.35, 2048  # bytes of cache for each weight; tokens
_LEAST_TAIL = 256
_STARTS = 16  # in a window; few, so that a later turn finds the cache of an earlier one
_SHARE_FOR_A_TAIL = 1 / 16  # of what the reply can win back. Far context wins about that: see draft_window.py
_SHARE_FOR_THE_REPLY = 1 / 8  # of the window, so that a prompt is not read twice


def useful_window(model: Model, cache: KVCache) -> int:
    """A CPU drops the far context once it would slow every step by much."""
    if model.backend.is_launch_bound or not model.spec.parameters:
        return model.spec.max_positions
    token_bytes = cache.stores.page_bytes / PAGE_SLOTS
    return max(int(_CONTEXT_SHARE * model.spec.parameters / token_bytes), _LEAST_WINDOW)


def choose_start(
    length: int, to_come: int, window: int, new_from: int, affordable: float, unread: Callable[[int], int]
) -> int:
    """The earliest place to read a text from. `unread(start)` counts the tokens that the cache would then lack.

    The reply can win back the time of `affordable` tokens. What is new in this request, most often the subject of the
    reply, is worth all of that. Any start that costs more gets a share, and leaves half of the window to grow into.
    A start that leaves the reply no room is taken only if nearly all of it is cached.
    """
    step, half = max(window // _STARTS, 1), (window + 1) // 2
    first = -(-max(length - window, 0) // step) * step
    roomy = length + min(to_come, int(window * _SHARE_FOR_THE_REPLY)) - window
    last = max(length - min(_LEAST_TAIL, half), 0) // step * step
    new_start, most = new_from // step * step, min(affordable * _SHARE_FOR_A_TAIL, half)
    if roomy <= new_start < last and unread(new_start) <= affordable:
        most = max(most, unread(new_start))
    for start in range(first, last, step):
        if unread(start) <= (most if start >= roomy else min(most, _LEAST_TAIL)):
            return start
    return last
