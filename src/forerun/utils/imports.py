"""The default install has no PyTorch and no transformers. What needs an extra asks here first."""

import functools
import importlib.metadata
import importlib.util
import sys

from forerun.errors import MissingPackageError

_TORCH_EXTRA = ("torch", "transformers", "threadpoolctl")
_LEAST_TRANSFORMERS = "5.17"


def is_installed(package: str) -> bool:
    return sys.modules[package] is not None if package in sys.modules else importlib.util.find_spec(package) is not None


def how_to_add(extra: str) -> str:
    return f'install Forerun with its `{extra}` extra, as in `pip install ".[{extra}]"` in its folder'


def lacking(*packages: str) -> list[str]:
    """Of these, or else of the whole torch extra. Another program may have brought an old transformers."""
    packages = packages or _TORCH_EXTRA
    missing = [package for package in packages if not is_installed(package)]
    return missing or (_newer_transformers() if "transformers" in packages else [])


def require(feature: str, *packages: str, extra: str = "torch") -> None:
    if missing := lacking(*packages):
        raise MissingPackageError(f"{feature} needs {', '.join(missing)}; {how_to_add(extra)}")


@functools.cache
def _newer_transformers() -> list[str]:
    from packaging.version import Version

    is_old = Version(importlib.metadata.version("transformers")).release < Version(_LEAST_TRANSFORMERS).release
    return [f"transformers {_LEAST_TRANSFORMERS} or later"] if is_old else []
