from typing import Protocol

from forerun.draft import Budget, Draft


class Planner(Protocol):
    def budget(self, drafting: int, rows: int) -> Budget:
        """The budget of each of `drafting` sequences, in a pass that has `rows` rows before any draft."""

    def choose(self, drafts: list[Draft], rows: int) -> list[int]:
        """How many nodes of each draft to check. The drafts are within budget, best node first."""

    def observe(self, rows: int, pass_seconds: float, tokens: int, step_seconds: float) -> None:
        """A step with no prompt rows won `tokens`. The target's pass was part of the step."""
