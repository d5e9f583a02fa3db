import os

import pytest

linux = pytest.importorskip("forerun.system.linux", reason="Linux only", exc_type=ImportError)


def system(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)
    return root


V2, V1 = {"proc/self/cgroup": "0::/pod/app\n"}, {"proc/self/cgroup": "4:cpu,cpuacct:/gone\n3:memory:/gone\n"}
TWINS = {
    f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)
}


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 6),
        (TWINS, 4),
        ({"sys/devices/cpu_atom/cpus": "4-5,9"}, 4),
        ({"sys/devices/cpu_atom/cpus": "2-5"}, 6),  # two cores would be too few
        (
            {
                f"sys/devices/system/cpu/cpu{cpu}/cpu_capacity": ["1024", "800", "800", "800", "800", "300"][cpu]
                for cpu in range(6)
            },
            5,
        ),
        (V2 | {"sys/fs/cgroup/pod/app/cpu.max": "max 100000"}, 6),
        (V2 | {"sys/fs/cgroup/pod/app/cpu.max": "400000 100000", "sys/fs/cgroup/pod/cpu.max": "250000 100000"}, 2),
        (V2 | {"sys/fs/cgroup/cpu.max": "10000 100000"}, 1),
        (V1 | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "300000", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000"}, 3),
        (V1 | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000"}, 6),
    ],
)
def test_cores_follow_affinity_topology_and_quota(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(6)), raising=False)
    assert linux.usable_cores(system(tmp_path, files)) == cores


@pytest.mark.parametrize(
    "files",
    [
        V2 | {"sys/fs/cgroup/pod/memory.max": "5000", "sys/fs/cgroup/pod/memory.stat": "anon 1000\nfile 3000\n"},
        V1
        | {"sys/fs/cgroup/memory/memory.limit_in_bytes": "5000", "sys/fs/cgroup/memory/memory.stat": "total_rss 1000"},
    ],
)
def test_memory_follows_the_cgroups_limit(tmp_path, files):
    assert linux.available_memory(system(tmp_path, files)) == 4000


def test_memory_follows_the_commit_limit_where_linux_does_not_overcommit(tmp_path):
    files = {"proc/meminfo": "CommitLimit:     900 kB\nCommitted_AS:    400 kB\n", "proc/sys/vm/overcommit_memory": "2"}
    assert linux.available_memory(system(tmp_path, files)) == 500 * 1024
    assert linux.available_memory(system(tmp_path, {"proc/sys/vm/overcommit_memory": "0"})) > 10**8
