"""Indexes that draft the next tokens from earlier text. They import no torch, and work without the engine."""

from forerun.suffix import sa_spec
from forerun.suffix.cache import SuffixDecodingCache, SuffixDecodingDraft

__all__ = ["SuffixDecodingCache", "SuffixDecodingDraft", "sa_spec"]
