"""Builds the wheels for Linux and Windows into dist/, on x86-64 Linux. `make wheels` runs it."""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import files
from pathlib import Path

import nanobind

from targets import PYTHONS, ROOT, TARGETS, WORK, Linux, Windows, run


def compiled(target: Linux | Windows, version: str) -> Path:
    """One folder serves both versions of Python, so that the kernels are compiled once."""
    variables = target.cmake_variables(version) | {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_SYSTEM_PROCESSOR": target.processor,
        "NANOBIND": Path(nanobind.__file__).parent,
        "STABLE_ABI": "abi3" in PYTHONS[version],
    }
    folder = WORK / target.tag
    run(
        "cmake",
        "--log-level=WARNING",
        "-S",
        ROOT,
        "-B",
        folder,
        "-G",
        "Ninja",
        *(f"-D{k}={v}" for k, v in variables.items()),
    )
    run("cmake", "--build", folder, "--target", "_native")
    return folder / "_native.module"


def linked_licenses(target: Linux | Windows) -> dict[str, Path]:
    """Of what is linked into the module and asks to be named."""
    wanted = {"nanobind": ("nanobind", r"dist-info/.*LICENSE$")}
    if isinstance(target, Windows):
        wanted["mingw-w64"] = "ziglang", r"^ziglang/lib/libc/mingw/COPYING$"
    return {
        name: next(Path(file.locate()) for file in files(package) if re.search(pattern, file.as_posix()))
        for name, (package, pattern) in wanted.items()
    }


def build(target: Linux | Windows, version: str, pure: Path) -> None:
    with tempfile.TemporaryDirectory() as name:
        shutil.unpack_archive(pure, folder := Path(name), "zip")
        shutil.copy(compiled(target, version), module := folder / "forerun" / target.module_name(version))
        [info] = folder.glob("*.dist-info")
        for name, path in linked_licenses(target).items():
            shutil.copy(path, info / "licenses" / f"LICENSE.{name}")
        tags = re.sub(r"(?m)^Tag: .*", f"Tag: {PYTHONS[version]}-{target.tag}", (info / "WHEEL").read_text())
        (info / "WHEEL").write_text(tags)
        if isinstance(target, Linux):
            run("patchelf", "--remove-rpath", module)  # conda's compiler adds its own folder
        run(sys.executable, "-m", "wheel", "pack", "--dest-dir", ROOT / "dist", folder)
    if isinstance(target, Linux):
        audit(ROOT / f"dist/{info.stem}-{PYTHONS[version]}-{target.tag}.whl")


def audit(wheel: Path) -> None:
    needed = json.loads(subprocess.check_output(["auditwheel", "show", "--json", wheel]))["overall_tag"]
    if not (found := re.match(r"manylinux_2_(\d+)", needed)) or int(found[1]) > 28:
        wheel.unlink()
        raise SystemExit(f"{wheel.name} would need {needed}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", action="append", choices=TARGETS, help="all by default")
    parser.add_argument("--python", action="append", choices=PYTHONS, help="both by default")
    options = parser.parse_args()
    (ROOT / "dist").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        without_module = "-Cwheel.cmake=false", "-Cwheel.platlib=true"
        run(
            sys.executable,
            "-m",
            "pip",
            "wheel",
            "-q",
            "--no-deps",
            "--no-build-isolation",
            *without_module,
            "-w",
            folder,
            ROOT,
        )
        [pure] = Path(folder).iterdir()
        for name in options.target or TARGETS:
            for version in options.python or PYTHONS:
                build(TARGETS[name], version, pure)


if __name__ == "__main__":
    main()
