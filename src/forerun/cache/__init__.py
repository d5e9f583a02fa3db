"""The paged KV cache, and the reuse of prefixes."""

from forerun.cache.paged import BlockTable, KVBudget, KVCache, pages_for

__all__ = ["BlockTable", "KVBudget", "KVCache", "pages_for"]
