"""The paged KV cache, the states of recurrent layers, and the reuse of prefixes."""

from forerun.cache.block_table import BlockTable, pages_for
from forerun.cache.budget import KVBudget, Role
from forerun.cache.layout import CacheLayout, KVLayer
from forerun.cache.paged import KVCache

__all__ = ["BlockTable", "CacheLayout", "KVBudget", "KVCache", "KVLayer", "Role", "pages_for"]
