"""What `auto` drafts with. `known.toml` lists the draft models and heads that it knows."""

from forerun.drafters.auto.ranking import METHODS, Candidate, alternative, candidates, lookups

__all__ = ["METHODS", "Candidate", "alternative", "candidates", "lookups"]
