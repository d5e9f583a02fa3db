"""Forerun on a Ray cluster: a stage for Ray Data, and an application for Ray Serve. It needs the `ray` extra."""

from forerun.utils.imports import require

require("forerun.ray", "ray", "pyarrow", extra="ray")

from forerun.ray.serve import build_app  # noqa: E402
from forerun.ray.stage import Processor  # noqa: E402

__all__ = ["Processor", "build_app"]
