"""The cores and memory that this process may use, which in a container are not the machine's."""

import math
import os
import platform
import re
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil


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
    if hasattr(os, "sched_getaffinity"):
        topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        cores = len({_read(root / topology.format(cpu)) or str(cpu) for cpu in os.sched_getaffinity(0)})
    else:
        cores = psutil.cpu_count(logical=False) or 1
    for group in _cgroups(root, "cpu"):
        quota = _read(group / "cpu.max").split() or [_read(group / f"cpu.cfs_{x}_us") for x in ("quota", "period")]
        if len(quota) == 2 and all(part.isdigit() and int(part) > 0 for part in quota):
            # Rounded down: a thread that overdraws the quota gets the whole process paused.
            cores = min(cores, max(1, math.floor(int(quota[0]) / int(quota[1]))))
    return cores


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
    for kind, used in ((resource.RLIMIT_AS, taken.vms), (resource.RLIMIT_DATA, getattr(taken, "data", 0))):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            left = min(left, limit - used)
    if _read(root / "proc/sys/vm/overcommit_memory") == "2":
        kilobytes = dict(re.findall(r"(\w+): +(\d+) kB", _read(root / "proc/meminfo")))
        left = min(left, 1024 * (int(kilobytes["CommitLimit"]) - int(kilobytes["Committed_AS"])))
    return max(left, 0)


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
