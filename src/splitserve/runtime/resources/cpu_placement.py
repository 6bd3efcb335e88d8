"""Sharing one machine's cores between the ranks that run on it."""

import itertools
import os
from dataclasses import dataclass
from pathlib import Path

from splitserve.runtime.resources.cgroups import find_cpu_quota

_CPUS = Path("/sys/devices/system/cpu")


@dataclass(frozen=True)
class Cores:
    """What this process may use: the hardware threads of each physical core, and any quota."""

    physical: tuple[tuple[int, ...], ...]
    quota: int | None = None

    @property
    def usable(self) -> int:
        """How many threads can compute at full speed."""
        return min(len(self.physical), self.quota or len(self.physical))


@dataclass(frozen=True)
class CpuPlacement:
    threads: int
    cores: tuple[int, ...] = ()  # none: not pinned


def find_cores() -> Cores:
    groups: dict[tuple[int, int], list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        try:
            topology = _CPUS / f"cpu{cpu}" / "topology"
            package = int((topology / "physical_package_id").read_text())
            core = int((topology / "core_id").read_text())
        except (OSError, ValueError):
            package, core = 0, cpu
        groups.setdefault((package, core), []).append(cpu)
    return Cores(tuple(tuple(groups[key]) for key in sorted(groups)), find_cpu_quota())


def place_on_cores(ranks: int, cores: Cores, threads: int | None = None) -> list[CpuPlacement]:
    """One for each rank. Adjacent ranks get adjacent cores, so a group shares its caches.

    Ranks are pinned only when they divide the whole machine between them. Otherwise the system
    does better, since it knows who is idle.
    """
    available, usable = len(cores.physical), cores.usable
    if threads is not None or usable < available or not 1 < ranks <= available:
        return [CpuPlacement(threads or max(1, usable // ranks))] * ranks
    bounds = [available * rank // ranks for rank in range(ranks + 1)]
    shares = [cores.physical[start:stop] for start, stop in itertools.pairwise(bounds)]
    return [
        CpuPlacement(len(share), tuple(cpu for core in share for cpu in core)) for share in shares
    ]
