"""How one cap on memory is shared among the caches."""

import pytest

from forerun.cache import CacheLayout, KVBudget, KVCache
from forerun.ops import open_backend


def cache_of(layers, budget, role):
    return KVCache(open_backend("cpu", 1), CacheLayout.uniform(layers, 1, 16), budget, role)


@pytest.fixture
def budget():
    """Of 120 pages of one layer."""
    return KVBudget(120 * cache_of(1, KVBudget(10**6, "float32"), "target").stores.page_bytes, "float32")


def test_caches_hold_as_many_tokens_unless_the_target_needs_more(budget):
    target, draft = cache_of(3, budget, "target"), cache_of(1, budget, "drafter")
    assert (target.pages, draft.pages) == (30, 30)
    target.require(39 * 32)
    assert (target.pages, draft.pages, budget.has_room_for_drafters) == (39, 3, True)
    target.require(40 * 32)
    assert not budget.has_room_for_drafters


def test_a_drafter_that_fails_gives_its_share_back(budget):
    target, failed = cache_of(3, budget, "target"), []

    def build():
        with budget.undone_on_error():
            failed.append(cache_of(9, budget, "drafter"))
            raise MemoryError

    with pytest.raises(MemoryError):
        build()
    assert (budget.caches, target.pages) == ([target], 40)


def test_the_target_comes_first_and_once(budget):
    with pytest.raises(ValueError, match="one cache for the target"):
        cache_of(1, budget, "drafter")
    cache_of(1, budget, "target")
    with pytest.raises(ValueError, match="one cache for the target"):
        cache_of(1, budget, "target")
