"""All that the Triton back end asks of the hardware, and a CPU that stands in for it."""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from splitserve.errors import UnmappableError
from splitserve.protocol.instance_info import GpuReach
from splitserve.protocol.kv_pool import MemoryHandle

# Calling it waits for the work that had been queued when it was made.
Fence = Callable[[], None]


class DeviceStream:
    """A queue of work that runs in order, beside the other queues. A CPU does the work at once."""

    def current(self) -> AbstractContextManager[Any]:
        """Within this, the calling thread's work goes here."""
        return contextlib.nullcontext()

    def follow(self, other: "DeviceStream") -> None:
        """Later work here starts after what `other` holds now. The host does not wait."""

    def fence(self) -> Fence:
        return lambda: None


@dataclass(frozen=True)
class Memory:
    total_bytes: int
    free_bytes: int
    held_bytes: int  # by torch, in this process


class Device:
    """The CPU, under `TRITON_INTERPRET=1`: for testing, and slow. `Gpu` overrides all of it."""

    place = torch.device("cpu")
    compute = DeviceStream()  # where work goes unless another stream is current
    processors = 1
    shared_bytes = 1 << 20  # that one program of a kernel may use
    interpreted = True
    versions = "the CPU"  # the GPU, its driver and torch
    capability = 0  # NVIDIA's compute capability, as 10 * major + minor
    reach: GpuReach | None = None

    @property
    def overlaps_kernels(self) -> bool:
        """See `kernels/dependent_launch.py`."""
        return self.capability >= 90

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        """Queue a kernel on the current stream."""
        from splitserve.backends.cuda.interpreter import interpreting  # the rest needs no Triton

        with interpreting():
            kernel[grid](*arguments, **constants)

    def stream(self) -> DeviceStream:
        return DeviceStream()

    def pinned(self, size: int, dtype: torch.dtype) -> Tensor:
        """Host memory that kernels can address, and that copies need not wait on."""
        return torch.empty(size, dtype=dtype)

    def capture(self, run: Callable[[], None]) -> Callable[[], None]:
        """Record the work that `run` queues. Calling the result queues it again, unchanged.

        `run` may also be run once for real.
        """
        return run

    def memory(self) -> Memory | None:
        """None where memory is committed only as it is used."""
        return None

    def peak_bytes(self, run: Callable[[], None]) -> int:
        """The most memory that `run` needs, beyond what is held already."""
        run()
        return 0

    def export(self, tensor: Tensor) -> MemoryHandle:
        """Let other processes map it, or raise `UnmappableError` with the reason."""
        raise UnmappableError("the KV pool is not on a GPU")

    def mapped(self, handle: MemoryHandle) -> AbstractContextManager[int]:
        """The address here of what another process exported. Raises as `export` does."""
        raise UnmappableError("this rank has no GPU")


def upload(device: Device, values: NDArray[Any]) -> Tensor:
    """Queue a copy to the device. torch reuses no pinned memory that a queued copy reads."""
    source = torch.from_numpy(values)
    staged = device.pinned(source.numel(), source.dtype).view(source.shape).copy_(source)
    return staged.to(device.place, non_blocking=True)
