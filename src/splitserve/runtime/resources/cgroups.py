"""The memory and CPU time that this process and its children may use. Nothing else reads these.

A cgroup is bound by its own limits and by those of each one above it, in either version.
"""

import contextlib
import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path

import msgspec

ROOT = Path("/")  # holds proc, sys and dev


class MemoryLimits(msgspec.Struct, frozen=True, kw_only=True):
    machine_bytes: int
    limit_bytes: int  # the least of that and the cgroups' limits
    free_bytes: int  # under every limit, now. Cached files count as free
    own_bytes: int = 0  # that this process has taken already
    address_space_bytes: int | None = None  # `ulimit -v`, which is for each process
    gpus: int = 0  # in the machine, even those that this process may not use
    container_gpus: int = 0  # of those, the ones that have a device file here

    @property
    def is_from_cgroup(self) -> bool:
        return self.limit_bytes < self.machine_bytes


def find_memory() -> MemoryLimits:
    machine = _numbers(ROOT / "proc/meminfo")
    limit = machine_bytes = machine["MemTotal"] << 10
    free = machine.get("MemAvailable", machine["MemTotal"]) << 10
    for group in _cgroups("memory"):
        stat = _numbers(group / "memory.stat")
        # Past memory.high a cgroup is throttled so hard that a rank would count as frozen.
        files = ("memory.max", "memory.high", "memory.limit_in_bytes")
        limits = [size for file in files for size in _words(group / file)]
        # Version 1 also tells of the cgroups above the part that a container can see.
        limits.append(stat.get("hierarchical_memory_limit", machine_bytes))
        if (least := min(limits)) < machine_bytes:
            names = ("total_rss", "total_shmem") if "total_rss" in stat else ("anon", "shmem")
            used = sum(stat.get(name, 0) for name in names)
            limit, free = min(limit, least), min(free, max(0, least - used))
    return MemoryLimits(
        machine_bytes=machine_bytes,
        limit_bytes=limit,
        free_bytes=free,
        own_bytes=_numbers(ROOT / "proc/self/status").get("RssAnon", 0) << 10,
        address_space_bytes=find_address_space(),
        gpus=len(list((ROOT / "sys/bus/pci/drivers/nvidia").glob("*:*"))),
        container_gpus=len(list((ROOT / "dev").glob("nvidia[0-9]*"))),
    )


def find_address_space() -> int | None:
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    return None if limit == resource.RLIM_INFINITY else limit


def find_cpu_quota() -> int | None:
    """In cores, rounded up. A cpuset is no quota: it shows in the process's affinity."""
    quotas = []
    for group in _cgroups("cpu"):
        files = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        match [number for file in files for number in _words(group / file)]:
            case [allowed_us, period_us] if allowed_us and period_us:
                quotas.append(math.ceil(allowed_us / period_us))
    return min(quotas, default=None)


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of each one above it."""
    for line in _text(ROOT / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount = ROOT / "sys/fs/cgroup" / (controller if controllers else "")
        names = [name for name in path.split("/") if name not in ("", "..")]
        # A container may have only its own part of the tree, mounted as the top.
        while names and not os.path.isdir(mount.joinpath(*names)):
            del names[0]
        for depth in range(len(names) + 1):
            yield mount.joinpath(*names[:depth])


def _words(file: Path) -> list[int]:
    """Its numbers. "max" and -1 stand for no limit, and are left out."""
    return [int(word) for word in _text(file).split() if word.isdecimal()]


def _numbers(file: Path) -> dict[str, int]:
    """Of a file with a name and a number on each line."""
    lines = (line.replace(":", " ").split() for line in _text(file).splitlines())
    return {words[0]: int(words[1]) for words in lines if words[1:] and words[1].isdecimal()}


def _text(file: Path) -> str:
    """Each version has its own files, and only for the controllers that are on."""
    with contextlib.suppress(OSError):
        return file.read_text(errors="surrogateescape")
    return ""
