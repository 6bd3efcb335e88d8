"""Damage to the soak's own KV folder, while both servers use it."""

import asyncio
import contextlib
import os
import random
import shutil
from collections import Counter
from pathlib import Path

from benchmarks.targets import TargetCheck

LIMIT_BYTES = 32 << 20

_FAULT_EVERY_S = 4.0
_DAMAGED_SHARE = 0.05


class StoreFaults:
    def __init__(self, folder: Path, seed: int) -> None:
        self._folder, self._rng = folder, random.Random(f"store {seed}")
        self._faults: Counter[str] = Counter()
        self._most_bytes = 0

    async def run(self) -> None:
        """Until it is cancelled. The folder is seldom deleted, so that it also fills up."""
        faults = {_flip_a_bit: 8, _cut_short: 4, _zero: 4, os.unlink: 4, None: 1}
        while True:
            await asyncio.sleep(self._rng.uniform(0, 2 * _FAULT_EVERY_S))
            sizes = self._sizes()
            self._most_bytes = max(self._most_bytes, sum(sizes.values()))
            [fault] = self._rng.choices(list(faults), list(faults.values()))
            if fault is None:
                shutil.rmtree(self._folder, ignore_errors=True)
                self._faults["deleted folders"] += 1
                continue
            for path in sizes:
                if self._rng.random() < (0.3 if path.name == "index" else _DAMAGED_SHARE):
                    with contextlib.suppress(FileNotFoundError):
                        fault(path)
                        self._faults["damaged files"] += 1

    def checks(self) -> list[TargetCheck]:
        most, limit = (f"{each / 2**20:.1f} MiB" for each in (self._most_bytes, LIMIT_BYTES))
        faults = ", ".join(f"{count:,} {name}" for name, count in self._faults.items())
        return [
            TargetCheck(
                "the KV folder at its largest", most, limit, self._most_bytes <= LIMIT_BYTES
            ),
            TargetCheck("faults in the KV folder", faults or "none", "some", bool(faults)),
        ]

    def _sizes(self) -> dict[Path, int]:
        """Listed first, so that a file and the one that evicts it are not both counted."""
        paths = [Path(top, name) for top, _, names in os.walk(self._folder) for name in names]
        sizes = {}
        for path in paths:
            with contextlib.suppress(FileNotFoundError):
                sizes[path] = path.stat().st_size
        return sizes


def _flip_a_bit(path: Path) -> None:
    with path.open("r+b") as file:
        middle = os.fstat(file.fileno()).st_size // 2
        if byte := os.pread(file.fileno(), 1, middle):
            os.pwrite(file.fileno(), bytes([byte[0] ^ 0x40]), middle)


def _cut_short(path: Path) -> None:
    os.truncate(path, path.stat().st_size // 2)


def _zero(path: Path) -> None:
    """As a power cut may leave a file."""
    with path.open("r+b") as file:
        file.write(bytes(os.fstat(file.fileno()).st_size))
