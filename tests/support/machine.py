"""A clock that only passes advance, so that the planner's choices under `auto` are the same on every run."""

import functools

from forerun.engine import MAX_PASS_ROWS
from forerun.frontend import session
from forerun.models.decoder import DecoderPass
from forerun.models.transformers_backend.trees import TreePass


class Machine:
    """A pass takes 1 for up to 6 rows, and `row_cost` for each beyond. The draft model is `draft_cost` as dear."""

    def __init__(self):
        self.now, self.draft_cost, self.slowness, self.target_passes = 0.0, 0.05, 1.0, 0
        self.row_cost = 0.15
        self.pause = 0  # added to the next draft step

    def spend(self, is_target, rows):
        self.target_passes += is_target
        if not is_target and rows < 6:
            self.now, self.pause = self.now + self.pause, 0
        self.now += self.slowness * (1 if is_target else self.draft_cost) * (1 + self.row_cost * max(rows - 6, 0))

    def install(self, monkeypatch):
        def timed(run, is_target):
            def run_and_spend(forward, spans, *more):
                self.spend(is_target(forward), sum(len(span.tokens) for span in spans))
                return run(forward, spans, *more)

            return run_and_spend

        monkeypatch.setattr(DecoderPass, "run", timed(DecoderPass.run, lambda one: len(one._states) == MAX_PASS_ROWS))
        monkeypatch.setattr(TreePass, "run", timed(TreePass.run, lambda _: True))
        monkeypatch.setattr(session, "assemble", functools.partial(session.assemble, clock=lambda: self.now))
