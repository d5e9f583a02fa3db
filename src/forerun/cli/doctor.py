"""`forerun doctor`."""

import platform
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import typer

from forerun import system
from forerun.errors import one_line

_PACKAGES = ("numpy", "tokenizers", "llguidance", "huggingface_hub", "pillow", "torch", "transformers", "triton")


def doctor() -> None:
    """Describe this machine for a bug report, and check that Forerun's kernels are right and exact on it.

    It needs no model and no network. Exits 1 if a check fails.
    """
    for label, text in _facts():
        print(f"{label + ':':<12}{text}")
    print()
    faults = 0
    for name, check in _checks():
        try:
            fault = check()
        except Exception as error:  # whatever it is, it belongs in the report
            fault = one_line(error)
        print(f"{name:<20}{f'FAILED: {fault}' if fault else 'ok'}", flush=True)
        faults += bool(fault)
    if faults:
        raise typer.Exit(1)


def _facts() -> Iterator[tuple[str, str]]:
    import psutil
    from huggingface_hub import constants

    from forerun.frontend.settings import usual_config_path
    from forerun.ops import devices
    from forerun.utils.build import build_digest
    from forerun.utils.files import cache_folder

    yield "Forerun", f"{version('forerun')}, build {build_digest()[:12]}"
    yield "Python", f"{platform.python_version()}, at {_shown(Path(sys.executable))}"
    yield "Packages", ", ".join(_versions())
    yield "System", platform.platform()
    yield "Processor", system.processor()
    first, *others = (name for name in devices() if name != "torch")
    yield "Kernels", ", ".join([f"{first} (the default)", *others])
    yield "Cores", f"{system.usable_cores()} to use, of {psutil.cpu_count()} logical"
    yield "Memory", f"{system.available_memory() / 1e9:.1f} GB available, of {psutil.virtual_memory().total / 1e9:.1f}"
    yield "Cache", _described(cache_folder())
    yield "Models", _described(Path(constants.HF_HUB_CACHE))
    yield "Settings", _shown(path := usual_config_path()) + ("" if path.exists() else " (there is none)")


def _checks() -> Iterator[tuple[str, Callable[[], str | None]]]:
    from functools import partial

    from forerun.ops import devices, gpu_count, open_backend, self_test
    from forerun.structured.sandbox import Sandbox

    def kernels(device: str) -> str | None:
        return self_test.find_fault(open_backend(device), open_backend("cpu:portable"))

    for device in [*devices(), *(f"cuda:{number}" for number in range(gpu_count()))]:
        if device != "torch":
            yield device, partial(kernels, device)
    yield "structured output", lambda: Sandbox().fault_of_rule("/[a-z]+/")


def _versions() -> Iterator[str]:
    for name in _PACKAGES:
        with suppress(PackageNotFoundError):
            yield f"{name} {version(name)}"


def _described(folder: Path) -> str:
    size = 0
    for path in folder.rglob("*"):
        with suppress(OSError):
            size += path.lstat().st_size
    return f"{_shown(folder)} ({size / 1e9:.1f} GB)"


def _shown(path: Path) -> str:
    """Without the user's name, since a report is made public."""
    home = Path("~").expanduser()
    return str("~" / path.relative_to(home) if path.is_relative_to(home) else path)
