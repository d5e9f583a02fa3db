"""The systems that wheels are built for, and how to get a compiler and a Python for each from conda-forge and PyPI."""

import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parent.parent
WORK = ROOT / "build/wheels"
PYTHONS = {"3.11": "cp311-cp311", "3.12": "cp312-abi3"}  # nanobind has the stable ABI from 3.12 on


def run(*command: object, **options: object) -> None:
    subprocess.run(list(map(str, command)), check=True, **options)


def conda(name: str, platform: str, *packages: str) -> Path:
    """An environment, made on first use."""
    if not (made := WORK / name / ".made").exists():
        shutil.rmtree(made.parent, ignore_errors=True)  # what a failed attempt left
        command = "micromamba", "create", "--quiet", "--yes", "--override-channels", "--channel", "conda-forge"
        # The solver cannot see another system's C library.
        run(
            *command,
            "--platform",
            platform,
            "--prefix",
            made.parent,
            *packages,
            env=os.environ | {"CONDA_OVERRIDE_GLIBC": "2.34"},
        )
        made.touch()
    return made.parent


def script(path: Path, *command: object) -> Path:
    """For where one word must stand for a command."""
    text = f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n'
    if not path.exists() or path.read_text() != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)
    return path


@dataclass(frozen=True)
class Linux:
    """GCC, for which the kernels are tuned, against glibc 2.28."""

    processor: str
    conda_platform: str

    @property
    def tag(self) -> str:
        return f"manylinux_2_28_{self.processor}"

    def python(self, version: str) -> Path:
        return conda(f"python-{version}-{self.tag}", self.conda_platform, f"python={version}")

    def toolchain(self) -> Path:
        packages = f"gxx_impl_{self.conda_platform}=14", f"sysroot_{self.conda_platform}=2.28"
        return conda(f"gcc-{self.tag}", "linux-64", *packages)

    def cmake_variables(self, version: str) -> dict[str, object]:
        return {
            "CMAKE_SYSTEM_NAME": "Linux",
            "CMAKE_CXX_COMPILER": self.toolchain() / f"bin/{self.processor}-conda-linux-gnu-g++",
            "CMAKE_MODULE_LINKER_FLAGS": "-s -static-libstdc++ -static-libgcc -Wl,--exclude-libs,ALL",
            "PYTHON_INCLUDE": self.python(version) / f"include/python{version}",
        }

    def module_name(self, version: str) -> str:
        return "_native.abi3.so" if "abi3" in PYTHONS[version] else f"_native.cpython-311-{self.processor}-linux-gnu.so"


@dataclass(frozen=True)
class Windows:
    """Zig's Clang. MSVC lacks the vector extensions, and MinGW's GCC misaligns AVX registers on the stack."""

    processor, tag = "AMD64", "win_amd64"

    def python(self, version: str) -> Path:
        return conda(f"python-{version}-{self.tag}", "win-64", f"python={version}")

    def zig(self, tool: str) -> Path:
        target = ("-target", "x86_64-windows-gnu") if tool in ("cc", "c++") else ()
        return script(WORK / "zig" / tool, sys.executable, "-m", "ziglang", tool, *target)

    def cmake_variables(self, version: str) -> dict[str, object]:
        library = "python3.lib" if "abi3" in PYTHONS[version] else "python311.lib"
        return {
            "CMAKE_SYSTEM_NAME": "Windows",
            "CMAKE_CXX_COMPILER": self.zig("c++"),
            "CMAKE_AR": self.zig("ar"),
            "CMAKE_RANLIB": self.zig("ranlib"),
            "CMAKE_CXX_FLAGS": "-O3 -g0",
            "CMAKE_TRY_COMPILE_TARGET_TYPE": "STATIC_LIBRARY",  # Zig builds its libraries anew for each set of flags
            "CMAKE_MODULE_LINKER_FLAGS": "-s",
            "PYTHON_INCLUDE": self.python(version) / "include",
            "PYTHON_LIBRARY": self.python(version) / "libs" / library,
        }

    def module_name(self, version: str) -> str:
        return "_native.pyd" if "abi3" in PYTHONS[version] else "_native.cp311-win_amd64.pyd"


TARGETS = {"x86-64": Linux("x86_64", "linux-64"), "aarch64": Linux("aarch64", "linux-aarch64"), "windows": Windows()}
