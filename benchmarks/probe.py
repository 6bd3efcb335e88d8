"""What this machine allows: its read bandwidth, and the peak of the instructions in use.

Both drift within seconds on a shared machine, so probe next to each measurement.
"""

import platform
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from splitserve.backends.cpu.isa import chosen_isa
from splitserve.config.model import DType

# (interleaved streams, bytes prefetched ahead). Which is fastest depends on the CPU.
_READ_PATTERNS = ((1, 0), (1, 2048), (2, 1024), (4, 0), (4, 1024), (8, 0))


@dataclass(frozen=True)
class HardwareLimits:
    bytes_per_s: float
    flops_per_s: float


@dataclass(frozen=True)
class Spread:
    """A median and its quartiles."""

    low: float
    median: float
    high: float

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Spread":
        if len(samples) == 1:
            return cls(samples[0], samples[0], samples[0])
        return cls(*statistics.quantiles(samples, n=4, method="inclusive"))

    def __format__(self, spec: str) -> str:
        return f"{self.median:{spec}} ({self.low:{spec}} to {self.high:{spec}})"


class HardwareProbe:
    """Give it the size of the weights, so that caches help it as much as they help a step."""

    def __init__(self, threads: int, dtype: DType, size_bytes: int) -> None:
        from splitserve.backends.cpu import _native  # the rest of this module needs no extension

        pool = _native.ThreadPool(threads)
        self._probe = _native.Probe(chosen_isa(), _native.DType[dtype], size_bytes, pool)

    def measure(self) -> HardwareLimits:
        """The best of several tries, since a limit that is too low flatters the kernels."""
        return HardwareLimits(
            bytes_per_s=max(self._probe.read_bytes_per_s(*each) for each in _READ_PATTERNS),
            flops_per_s=max(self._probe.flops_per_s() for _ in range(3)),
        )


def cpu_name() -> str:
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    facts = {key.strip(): value.strip() for key, _, value in lines}
    if "model name" not in facts:
        return platform.machine()
    # Virtual machines often give a vague name, and the numbers tell the generation.
    numbers = ", ".join(f"{key} {facts[key]}" for key in ("cpu family", "model") if key in facts)
    return f"{facts['model name']} ({numbers})" if numbers else facts["model name"]
