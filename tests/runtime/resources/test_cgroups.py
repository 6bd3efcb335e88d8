"""Reading cgroups' limits, from trees laid out as kernels and container runtimes lay them out."""

import pytest

from splitserve.runtime.resources.cgroups import find_cpu_quota, find_memory
from splitserve.runtime.resources.cpu_placement import find_cores
from tests.support.cgroups import fake_machine

GIB = 1 << 30
V1_NONE = 9223372036854771712
V1 = "9:name=systemd:/a/b\n4:memory:/a/b\n2:cpu,cpuacct:/a/b\n0::/a/b"


@pytest.mark.parametrize(
    ("cgroup", "files", "gib"),
    [
        ("1:pids:/", {}, 64),
        ("0::/", {"memory.max": "max", "memory.high": "max"}, 64),
        ("0::/", {"memory.max": 100 * GIB}, 64),
        ("0::/", {"memory.max": 2 * GIB}, 2),
        ("0::/", {"memory.max": 4 * GIB, "memory.high": 3 * GIB}, 3),
        ("0::/a/b", {"a/memory.max": GIB, "a/b/memory.max": 2 * GIB}, 1),
        ("0::/a/b", {"a/memory.max": 5 * GIB, "a/b/memory.high": 2 * GIB}, 2),
        ("0::/a/b", {"a/c/memory.max": GIB, "a/b/memory.max": "max"}, 64),
        ("0::/a:1/b", {"a:1/b/memory.max": GIB}, 1),
        (V1, {"memory/a/b/memory.limit_in_bytes": V1_NONE}, 64),
        (V1, {"memory/a/memory.limit_in_bytes": GIB, "memory/a/b/tasks": ""}, 1),
        (V1, {"memory/memory.limit_in_bytes": 2 * GIB}, 2),  # Docker mounts /a/b as the top
        (V1, {"memory/b/memory.limit_in_bytes": 3 * GIB}, 3),  # and here /a
        (V1, {"memory/memory.stat": f"hierarchical_memory_limit {GIB}"}, 1),
    ],
)
def test_the_least_memory_limit_counts(monkeypatch, tmp_path, cgroup, files, gib):
    fake_machine(monkeypatch, tmp_path, cgroup, files)
    memory = find_memory()
    assert (memory.limit_bytes, memory.free_bytes) == (gib * GIB, gib * GIB)
    assert memory.is_from_cgroup == (gib < 64)


@pytest.mark.parametrize(
    ("cgroup", "files"),
    [
        (
            "0::/a/b",
            {
                "a/b/memory.max": 4 * GIB,
                "a/memory.max": 8 * GIB,
                "a/memory.stat": f"anon {4 * GIB}\nfile {3 * GIB}\nshmem {GIB}",
            },
        ),
        (
            V1,
            {
                "memory/memory.limit_in_bytes": 4 * GIB,
                "memory/memory.stat": f"rss 0\ntotal_rss {GIB}\ntotal_cache {GIB}",
            },
        ),
    ],
)
def test_what_neighbours_hold_is_not_free_but_cached_files_are(
    monkeypatch, tmp_path, cgroup, files
):
    fake_machine(monkeypatch, tmp_path, cgroup, files)
    assert (find_memory().limit_bytes, find_memory().free_bytes) == (4 * GIB, 3 * GIB)


@pytest.mark.parametrize(
    ("cgroup", "files", "quota"),
    [
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/a/b", {"a/cpu.max": "10000 100000", "a/b/cpu.max": "400000 100000"}, 1),
        (V1, {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, None),
        (V1, {"cpu/a/b/cpu.cfs_quota_us": 50000, "cpu/a/b/cpu.cfs_period_us": 50000}, 1),
    ],
)
def test_the_least_cpu_quota_counts(monkeypatch, tmp_path, cgroup, files, quota):
    fake_machine(monkeypatch, tmp_path, cgroup, files)
    assert find_cpu_quota() == find_cores().quota == quota
