"""The one loop. It knows no drafter by name."""

from forerun.engine.loop import MAX_PASS_ROWS, Engine
from forerun.engine.scheduler import Scheduler

__all__ = ["MAX_PASS_ROWS", "Engine", "Scheduler"]
