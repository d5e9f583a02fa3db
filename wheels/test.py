"""Tests the wheels in dist/, each in a new environment. `make test-wheels` and `make test-windows` run it."""

import argparse
import sys
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

from environments import installed
from targets import PYTHONS, ROOT, TARGETS, run

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHECK = ROOT / "tests/check_wheel.py"


def check_wheels(targets: list[str], versions: list[str], more_models: list[Path]) -> None:
    """Each must give the bits of the build from source, for a real model and a tiny one of each family.

    Arm has only the portable kernels in common with it, and qemu takes seconds for a real model's token.
    """
    real = snapshot_download(REAL_MODEL, allow_patterns=["*.json", "model.safetensors"])
    with tempfile.TemporaryDirectory() as folder:
        run(sys.executable, "-m", "support.every_family", tiny := Path(folder, "tiny"), cwd=ROOT / "tests")
        models, expected = [real, *(path.absolute() for path in more_models)], Path(folder, "bits.json")
        run(sys.executable, CHECK, *models, "--tiny", tiny, "--save", expected)
        for name in targets:
            for version in versions:
                print(f"\n{name}, Python {version}", flush=True)
                own = [real, "--tokens", 4] if name == "aarch64" else models
                installed(name, version).run(CHECK, *own, "--tiny", tiny, "--same-as", expected)


def run_suite_under_wine(arguments: list[str]) -> None:
    """With PyTorch for Windows, which makes the tiny models and is the oracle."""
    environment = installed("windows", "3.12", for_suite=True)
    environment.run("-m", "pytest", "-p", "no:cacheprovider", *arguments, cwd=ROOT)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", action="append", choices=TARGETS, help="all by default")
    parser.add_argument("--python", action="append", choices=PYTHONS, help="both by default")
    parser.add_argument("--model", action="append", type=Path, default=[], help="a folder or GGUF file to compare too")
    parser.add_argument("--suite", nargs=argparse.REMAINDER, help="instead, run pytest under wine with these arguments")
    options = parser.parse_args()
    if options.suite is None:
        check_wheels(options.target or list(TARGETS), options.python or list(PYTHONS), options.model)
    else:
        run_suite_under_wine(options.suite)


if __name__ == "__main__":
    main()
