"""What a process holds, and whether that grows."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.targets import Check


class Holdings(NamedTuple):
    memory_mb: float  # its own, resident or swapped out
    shared_mb: float  # mapped, whether touched or not
    descriptors: int
    threads: int
    children: int  # zombies too


# What may come and go with no leak: an allocator's spare pages, and the mappings, connections,
# pooled threads and grammar processes that are made on first use.
LEEWAY = Holdings(memory_mb=4.0, shared_mb=4.0, descriptors=6, threads=6, children=2)


def holdings_of(pid: int) -> Holdings:
    process, folder = psutil.Process(pid), Path(f"/proc/{pid}")
    facts = dict(line.split(":", 1) for line in (folder / "status").read_text().splitlines())
    own_kib = sum(int(facts[name].split()[0]) for name in ("RssAnon", "VmSwap"))
    shared_bytes = 0
    for line in (folder / "maps").read_text().splitlines():
        span, permissions, *_ = line.split()
        if permissions.endswith("s"):
            start, end = (int(address, 16) for address in span.split("-"))
            shared_bytes += end - start
    return Holdings(
        memory_mb=own_kib * 1024 / 1e6,
        shared_mb=shared_bytes / 1e6,
        descriptors=process.num_fds(),
        threads=process.num_threads(),
        children=len(process.children(recursive=True)),
    )


def flatness(name: str, samples: Sequence[Holdings]) -> Check:
    """The first third of the samples against the last, by their medians."""
    third = max(1, len(samples) // 3)
    early, late = (
        Holdings(*map(statistics.median, zip(*part, strict=True)))
        for part in (samples[:third], samples[-third:])
    )
    rows = list(zip(Holdings._fields, early, late, LEEWAY, strict=True))
    return Check(
        name,
        ", ".join(f"{field} {a:.4g} to {b:.4g}" for field, a, b, _ in rows),
        "flat",
        all(b - a <= leeway for _, a, b, leeway in rows),
    )
