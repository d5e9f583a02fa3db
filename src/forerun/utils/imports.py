"""A light install has no PyTorch and no transformers. What needs them asks here first."""

import importlib.util
import sys

from forerun.errors import MissingPackageError


def is_installed(package: str) -> bool:
    return sys.modules[package] is not None if package in sys.modules else importlib.util.find_spec(package) is not None


def require(feature: str, *packages: str) -> None:
    if missing := [package for package in packages if not is_installed(package)]:
        raise MissingPackageError(
            f"{feature} needs {' and '.join(missing)}, which a light install leaves out; "
            "`pip install .` in Forerun's folder adds everything"
        )
