from collections.abc import Sequence
from typing import NamedTuple, Protocol

from forerun.draft import Budget, Draft


class Load(NamedTuple):
    """What a pass's cost depends on."""

    rows: int
    cached: int  # tokens in the cache of each sequence, summed: what attention reads
    pairs: int  # the same, summed over rows: what attention computes
    sequences: int = 1
    experts: int | None = None  # that it read, over all layers; None before it has run


class Kept(NamedTuple):
    """Counts of first nodes."""

    draft: int
    probe: int


class Planner(Protocol):
    """It decides the rows of each pass, and the price of a draft step's time."""

    def budget(self, contexts: Sequence[int], load: Load) -> Budget:
        """The budget of each drafting sequence. `contexts` are their lengths, and `load` is the pass without drafts."""

    def choose(self, drafts: list[Draft], probes: list[Draft], contexts: Sequence[int], load: Load) -> list[Kept]:
        """How much to run of each sequence's draft and probe.

        They are within budget and best node first, unless they stay whole.
        """

    def likely_saving(self, sequences: int, context: int) -> float:
        """The seconds that a good drafter might save on each token, in a batch of so many texts of this length."""

    def observe(self, load: Load, pass_seconds: float, tokens: float, step_seconds: float) -> None:
        """A step with no prompt rows won `tokens`. The target's pass was part of the step."""
