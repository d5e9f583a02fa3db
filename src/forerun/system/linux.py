"""The cores and memory that this process may use on Linux, which in a container are not the machine's."""

import ctypes
import math
import os
import platform
import re
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil

from forerun.system.cores import worth_using

GPU_DRIVER = "libcuda.so.1"
_LITTLE_CAPACITY = 0.6  # of the fastest core's


def processor() -> str:
    info = _read(Path("/proc/cpuinfo"))
    fields = {
        name: re.search(rf"^{name}\s*: (.+)$", info, re.MULTILINE) for name in ("model name", "cpu family", "model")
    }
    name, family, model = (match[1] if match else "" for match in fields.values())
    # A virtual machine may give only the brand, so the numbers say which generation it is.
    return (name or platform.processor() or platform.machine()) + (
        f" (family {family}, model {model})" if family else ""
    )


def usable_cores(root: Path = Path("/")) -> int:
    """Physical cores within the affinity mask and the cgroup quota. A core's second thread adds nothing."""
    topology, allowed = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", os.sched_getaffinity(0)
    cores, fast = (
        len({_read(root / topology.format(cpu)) or str(cpu) for cpu in cpus})
        for cpus in (allowed, allowed - _efficiency_cpus(root, allowed))
    )
    cores = worth_using(cores, fast)
    for group in _cgroups(root, "cpu"):
        quota = _read(group / "cpu.max").split() or [_read(group / f"cpu.cfs_{x}_us") for x in ("quota", "period")]
        if len(quota) == 2 and all(part.isdigit() and int(part) > 0 for part in quota):
            # Rounded down: a thread that overdraws the quota gets the whole process paused.
            cores = min(cores, max(1, math.floor(int(quota[0]) / int(quota[1]))))
    return cores


def _efficiency_cpus(root: Path, allowed: set[int]) -> set[int]:
    """Intel's are listed, and Arm's have a low capacity."""
    spans = re.findall(r"(\d+)(?:-(\d+))?", _read(root / "sys/devices/cpu_atom/cpus"))
    listed = {cpu for first, last in spans for cpu in range(int(first), int(last or first) + 1)}
    capacities = {cpu: int(_read(root / f"sys/devices/system/cpu/cpu{cpu}/cpu_capacity") or 0) for cpu in allowed}
    return listed | {cpu for cpu in allowed if capacities[cpu] < _LITTLE_CAPACITY * max(capacities.values())}


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that can still be taken without swapping or meeting a limit."""
    available = int(min(psutil.virtual_memory().available, address_space(root)))
    for group in _cgroups(root, "memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        if limit.isdigit():
            # Only anonymous memory counts as used, since cached files give way.
            words = _read(group / "memory.stat").split()
            stats = dict(zip(words[::2], words[1::2], strict=False))
            available = min(available, int(limit) - int(stats.get("anon", stats.get("total_rss", 0))))
    return max(available, 0)


def address_space(root: Path = Path("/")) -> float:
    """Bytes that can still be mapped, used or not: under `ulimit -v` and `-d`, and where Linux does not overcommit."""
    taken, left = psutil.Process().memory_info(), math.inf
    for kind, used in ((resource.RLIMIT_AS, taken.vms), (resource.RLIMIT_DATA, taken.data)):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            left = min(left, limit - used)
    if _read(root / "proc/sys/vm/overcommit_memory") == "2":
        kilobytes = dict(re.findall(r"(\w+): +(\d+) kB", _read(root / "proc/meminfo")))
        left = min(left, 1024 * (int(kilobytes["CommitLimit"]) - int(kilobytes["Committed_AS"])))
    return max(left, 0)


def release_freed_memory() -> None:
    """glibc keeps freed memory that lies between live blocks, such as tens of megabytes from building a tokenizer."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def resident_memory(pid: int) -> tuple[int, int]:
    """A process's bytes, and the part of them that maps files."""
    info = psutil.Process(pid).memory_info()
    return info.rss, info.shared


def peak_memory() -> int:
    """This process's own. getrusage would include the peak of the process that started it."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup folders and their ancestors, under cgroup v1 or v2."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            relative = Path(name.lstrip("/"))
            for folder in (relative, *relative.parents):
                yield root / "sys/fs/cgroup" / (controller if controllers else "") / folder


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
