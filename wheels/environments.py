"""A new virtual environment with a wheel in it, on each target: here, under qemu or under wine.

Whatever runs in one has a home of its own, no compiler on its path, and no network but loopback.
"""

import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import constants

from targets import PYTHONS, ROOT, TARGETS, WORK, Linux, Windows, conda, run, script

_ONLY_LOOPBACK = "unshare", "--map-root-user", "--net", "sh", "-c"
# Rust's standard library asks for this one function, and wine 8 lacks its library.
_PROCESS_PRNG = """
unsigned char SystemFunction036(void*, unsigned long);
__declspec(dllexport) int ProcessPrng(void* data, unsigned long long size) { return SystemFunction036(data, size); }
"""
_HIDE_WHAT_WINE_LACKS = """
import _socket, _winapi
vars(_winapi).pop("CopyFile2", None)
for name in ("TCP_KEEPCNT", "TCP_KEEPIDLE", "TCP_KEEPINTVL"):
    vars(_socket).pop(name, None)
"""


@dataclass
class Environment:
    python: list[object]
    variables: dict[str, str]
    folder: Path

    def run(self, *arguments: object, **options: object) -> None:
        """Python, with these arguments."""
        (home := WORK / "home").mkdir(exist_ok=True)
        variables = {"HOME": str(home), "HF_HUB_CACHE": constants.HF_HUB_CACHE, "LANG": "C.UTF-8", "PATH": "/nowhere"}
        clean = "env", "-i", *(f"{name}={value}" for name, value in (variables | self.variables).items())
        # Wine cannot write to a file that it inherits, and its server must not outlive the network that it has.
        stop = "; HOME=$0 WINEPREFIX=$0/wine wineserver -k" if "WINEPREFIX" in self.variables else ""
        steps = 'ip link set lo up; mkfifo $0/$$; cat $0/$$ & "$@" </dev/null >$0/$$ 2>&1; status=$?; rm $0/$$'
        command = *_ONLY_LOOPBACK, f"{steps}{stop}; wait; exit $status", home, *clean, *self.python, *arguments
        run(*command, **{"cwd": home, "start_new_session": True} | options)  # wine sends a Ctrl-C to its whole group


def installed(name: str, version: str, for_suite: bool = False) -> Environment:
    """The target's own pip installs the wheel. uv fetches what it depends on, which is far quicker."""
    target, folder = TARGETS[name], WORK / f"env-{name}-{version}{'-suite' * for_suite}"
    [wheel] = ROOT.glob(f"dist/forerun-*-{PYTHONS[version]}-{target.tag}.whl")
    if not for_suite:  # whose gigabyte is kept
        shutil.rmtree(folder, ignore_errors=True)
    if isinstance(target, Windows):
        environment, packages = _under_wine(target, version, folder), folder / "Lib/site-packages"
        platform = "x86_64-pc-windows-msvc"
    else:
        environment, packages = _on_linux(target, version, folder), folder / f"lib/python{version}/site-packages"
        platform = f"{target.processor}-manylinux_2_31"  # as llguidance's wheels need
    more = ("--extra", "dev") if for_suite else ()
    uv = sys.executable, "-m", "uv", "pip", "install", "--quiet", "--system-certs", "--python", sys.executable
    wanted = "--constraint", ROOT / "constraints.txt", "--requirement", ROOT / "pyproject.toml", "pip", *more
    run(
        *uv,
        "--only-binary",
        ":all:",
        "--python-platform",
        platform,
        "--python-version",
        version,
        "--target",
        packages,
        *wanted,
    )
    if for_suite:
        environment.run("-m", "pip", "uninstall", "--quiet", "--yes", "forerun")
    environment.run("-m", "pip", "install", "--quiet", "--no-index", "--no-compile", wheel)
    return environment


def _on_linux(target: Linux, version: str, folder: Path) -> Environment:
    python = target.python(version) / f"bin/python{version}"
    if target.processor == "x86_64":
        run(python, "-m", "venv", "--without-pip", folder)
    else:  # a script stands for Python, so that its children are emulated too
        glibc = conda(
            f"glibc-{target.processor}", "linux-64", f"sysroot_{target.conda_platform}=2.34"
        )  # for llguidance
        libraries = glibc / f"{target.processor}-conda-linux-gnu/sysroot"
        qemu = shutil.which(f"qemu-{target.processor}"), "-cpu", "max", "-L", libraries
        script(folder / "bin/python", *qemu, "-0", folder / "bin/python", python)
        (folder / "pyvenv.cfg").write_text(f"home = {python.parent}\ninclude-system-site-packages = false\n")
    return Environment([folder / "bin/python"], {}, folder)


def _under_wine(target: Windows, version: str, folder: Path) -> Environment:
    base, wine = target.python(version), shutil.which("wine")
    variables = {
        "PATH": os.defpath,  # for wine's own scripts; Windows' programs have WINEPATH
        "WINEPREFIX": str(WORK / "home/wine"),
        "WINEPATH": f"Z:{base};Z:{base}/Library/bin",
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree,mshtml,winedbg.exe=",  # wine's C library lacks what NumPy needs
        "HF_HUB_CACHE": f"Z:{constants.HF_HUB_CACHE}",
        "HF_HUB_DISABLE_SYMLINKS": "1",  # wine only pretends to make them
        "KMP_AFFINITY": "disabled",  # PyTorch's OpenMP asks about NUMA nodes, which wine does not implement
        "OMP_NUM_THREADS": "1",
    }
    (base / "DLLs/_wmi.pyd").unlink(missing_ok=True)  # wine aborts in it, and Python does without
    (base / "Lib/sitecustomize.py").write_text(_HIDE_WHAT_WINE_LACKS)
    if not (library := base / "bcryptprimitives.dll").exists():
        (source := WORK / "prng.c").write_text(_PROCESS_PRNG)
        run(target.zig("cc"), "-O3", "-s", "-shared", source, "-ladvapi32", "-o", library)
    if not (WORK / "home/wine").exists():
        Environment([wine], variables, folder).run("winecfg", "-v", "win10")
    if not folder.exists():
        Environment([wine, base / "python.exe"], variables, folder).run("-m", "venv", "--without-pip", folder)
    return Environment([wine, folder / "Scripts/python.exe"], variables, folder)
