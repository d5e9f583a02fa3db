"""The one loop. It knows no drafter by name."""

from forerun.engine.loop import Engine
from forerun.engine.scheduler import MAX_PASS_ROWS, Scheduler

__all__ = ["MAX_PASS_ROWS", "Engine", "Scheduler"]
