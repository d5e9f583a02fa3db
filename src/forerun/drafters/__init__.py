"""The built-in drafters, and the merging of any drafters into one."""

from forerun.drafters.config import DrafterArgument, DrafterConfig, methods_of
from forerun.drafters.registry import METHODS

__all__ = ["METHODS", "DrafterArgument", "DrafterConfig", "methods_of"]
