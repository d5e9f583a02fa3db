"""What `auto` drafts with. `known.toml` lists the draft models and heads that it knows."""

from forerun.drafters.auto.ranking import LOOKUPS, METHODS, Candidate, candidates

__all__ = ["LOOKUPS", "METHODS", "Candidate", "candidates"]
