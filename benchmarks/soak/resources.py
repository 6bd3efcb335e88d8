"""A process's memory, descriptors, threads and children, and whether they grow."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.targets import TargetCheck


class ResourceUsage(NamedTuple):
    memory_mb: float  # its own, resident or swapped out
    shared_mb: float  # mapped, whether touched or not
    descriptors: int
    threads: int
    children: int  # zombies too


# What may come and go with no leak: an allocator's spare pages, and the mappings, connections,
# pooled threads and grammar processes that are made on first use.
GROWTH_TOLERANCE = ResourceUsage(memory_mb=4.0, shared_mb=4.0, descriptors=6, threads=6, children=2)


def resource_usage(pid: int) -> ResourceUsage:
    process, folder = psutil.Process(pid), Path(f"/proc/{pid}")
    facts = dict(line.split(":", 1) for line in (folder / "status").read_text().splitlines())
    own_kib = sum(int(facts[name].split()[0]) for name in ("RssAnon", "VmSwap"))
    shared_bytes = 0
    for line in (folder / "maps").read_text().splitlines():
        span, permissions, *_ = line.split()
        if permissions.endswith("s"):
            start, end = (int(address, 16) for address in span.split("-"))
            shared_bytes += end - start
    return ResourceUsage(
        memory_mb=own_kib * 1024 / 1e6,
        shared_mb=shared_bytes / 1e6,
        descriptors=process.num_fds(),
        threads=process.num_threads(),
        children=len(process.children(recursive=True)),
    )


def check_no_growth(name: str, samples: Sequence[ResourceUsage]) -> TargetCheck:
    """The first third of the samples against the last, by their medians."""
    third = max(1, len(samples) // 3)
    early, late = (
        ResourceUsage(*map(statistics.median, zip(*part, strict=True)))
        for part in (samples[:third], samples[-third:])
    )
    rows = list(zip(ResourceUsage._fields, early, late, GROWTH_TOLERANCE, strict=True))
    return TargetCheck(
        name,
        ", ".join(f"{field} {a:.4g} to {b:.4g}" for field, a, b, _ in rows),
        "flat",
        all(b - a <= tolerance for _, a, b, tolerance in rows),
    )
