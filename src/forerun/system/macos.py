"""The cores and memory of a Mac."""

import ctypes
import math
import resource
import subprocess

import psutil

from forerun.system.cores import worth_using

GPU_DRIVER = "libcuda.dylib"


def processor() -> str:
    return _sysctl("machdep.cpu.brand_string")


def usable_cores() -> int:
    return worth_using(psutil.cpu_count(logical=False) or 1, int(_sysctl("hw.perflevel0.physicalcpu") or 0))


def available_memory() -> int:
    return int(psutil.virtual_memory().available)


def address_space() -> float:
    return math.inf


def release_freed_memory() -> None:
    ctypes.CDLL(None).malloc_zone_pressure_relief(None, ctypes.c_size_t(0))


def resident_memory(pid: int) -> tuple[int, int]:
    return psutil.Process(pid).memory_info().rss, 0


def peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _sysctl(name: str) -> str:
    return subprocess.run(["/usr/sbin/sysctl", "-in", name], capture_output=True, text=True, check=False).stdout.strip()
