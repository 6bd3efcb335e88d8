"""The host's time in `Worker.step`, and to read its tokens, with all of the device's work stubbed.

It needs no GPU. Tensors are on torch's meta device, and a launch or a replay is one empty call.
"""

from collections.abc import Callable
from typing import Any

import torch

from benchmarks.gpu.bench import Bench
from benchmarks.gpu.harness import PENALTIES, Case, Harness
from benchmarks.gpu.results import Figure
from splitserve.backends.cuda.device import Device

_TARGET_MS = 3
_CASES = (
    Case("decode 256x1024", [1024] * 256),
    Case("decode 256x1024, with penalties", [1024] * 256, sampling=PENALTIES),
    Case("mixed 64x1024 and a prompt of 448", [1024] * 64, [(0, 448)]),
    Case("mixed 255x1024 and a prompt of 1024", [1024] * 255, [(0, 1024)]),
)


class _Pinned(torch.Tensor):
    """A meta tensor has no values, so a copy from one gives zeros."""

    def copy_(self, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
        return self.zero_() if source.is_meta else super().copy_(source)


class _StubbedDevice(Device):
    place = torch.device("meta")
    capability, processors, shared_bytes = 90, 132, 227 << 10  # an H100's
    interpreted = False

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        pass

    def pinned(self, size: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(size, dtype=dtype).as_subclass(_Pinned)

    def capture(self, run: Callable[[], None]) -> Callable[[], None]:
        return lambda: None


def run(bench: Bench) -> None:
    if cases := [case for case in _CASES if bench.wants(case.name)]:
        torch.set_num_threads(1)
        harness = Harness(bench.source, _StubbedDevice(), cases, step_tokens=2048)
        for case in cases:
            step = harness.time(case)
            note = f"and {1e3 * step.planning_seconds:.2f} ms to make its chunks"
            milliseconds = 1e3 * step.worker_seconds
            bench.record(Figure(case.name, milliseconds, "ms", at_most=_TARGET_MS, note=note))
