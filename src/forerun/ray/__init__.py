"""Forerun on a Ray cluster: a stage for Ray Data, and an application for Ray Serve. It needs the `ray` extra."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from forerun.utils.imports import require

require("forerun.ray", "ray", "pyarrow", extra="ray")

__all__ = ["Processor", "build_app"]

if TYPE_CHECKING:
    from forerun.ray.serve import build_app
    from forerun.ray.stage import Processor
else:

    def __getattr__(name: str) -> Any:
        # Importing Ray Serve takes seconds, which every process of a job would wait for.
        if name not in __all__:
            raise AttributeError(f"module 'forerun.ray' has no attribute {name!r}")
        return getattr(import_module("forerun.ray.stage" if name == "Processor" else "forerun.ray.serve"), name)
