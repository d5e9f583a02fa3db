"""The paged KV cache, and the reuse of prefixes."""

from forerun.cache.paged import KVBudget, KVCache, Slots, pages_for

__all__ = ["KVBudget", "KVCache", "Slots", "pages_for"]
