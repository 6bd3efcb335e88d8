"""All that the Triton back end asks of the hardware, and a CPU that stands in for it."""

import contextlib
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from splitserve.errors import UnmappableError
from splitserve.protocol.instance_info import GpuReach
from splitserve.protocol.kv_pool import MemoryHandle

# Calling it waits for the work that had been queued when it was made.
Fence = Callable[[], None]


class DeviceStream(Protocol):
    """A queue of work that runs in order, beside the other queues."""

    def current(self) -> AbstractContextManager[Any]:
        """Within this, the calling thread's work goes here."""

    def follow(self, other: "DeviceStream") -> None:
        """Later work here starts after what `other` holds now. The host does not wait."""

    def fence(self) -> Fence: ...


@dataclass(frozen=True)
class Memory:
    total_bytes: int
    free_bytes: int
    held_bytes: int  # by torch, in this process


class Device(Protocol):
    place: torch.device
    compute: DeviceStream  # where work goes unless another stream is current
    processors: int
    shared_bytes: int  # that one program of a kernel may use
    interpreted: bool
    reach: GpuReach | None

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        """Queue a kernel on the current stream."""

    def stream(self) -> DeviceStream: ...

    def pinned(self, size: int, dtype: torch.dtype) -> Tensor:
        """Host memory that kernels can address, and that copies need not wait on."""

    def capture(self, run: Callable[[], None]) -> Callable[[], None]:
        """Record the work that `run` queues. Calling the result queues it again, unchanged."""

    def memory(self) -> Memory | None:
        """None where memory is committed only as it is used."""

    def peak_bytes(self, run: Callable[[], None]) -> int:
        """The most memory that `run` needs, beyond what is held already."""

    def export(self, tensor: Tensor) -> MemoryHandle:
        """Let other processes map it, or raise `UnmappableError` with the reason."""

    def mapped(self, handle: MemoryHandle) -> AbstractContextManager[int]:
        """The address here of what another process exported. Raises as `export` does."""


def upload(device: Device, values: NDArray[Any]) -> Tensor:
    """Queue a copy to the device. torch reuses no pinned memory that a queued copy reads."""
    source = torch.from_numpy(values)
    staged = device.pinned(source.numel(), source.dtype).view(source.shape).copy_(source)
    return staged.to(device.place, non_blocking=True)


class _Immediate:
    """The interpreter's stream: work is done by the time that it has been queued."""

    def current(self) -> AbstractContextManager[None]:
        return contextlib.nullcontext()

    def follow(self, other: DeviceStream) -> None:
        pass

    def fence(self) -> Fence:
        return lambda: None


class Interpreter:
    """Implements `Device` on a CPU, under `TRITON_INTERPRET=1`. It is for testing, and slow."""

    # Triton's interpreter keeps the running kernel's state in its own module.
    _one_kernel_at_a_time = threading.Lock()

    def __init__(self) -> None:
        self.place = torch.device("cpu")
        self.compute: DeviceStream = _Immediate()
        self.processors = 1
        self.shared_bytes = 1 << 20
        self.interpreted = True
        self.reach: GpuReach | None = None

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        with self._one_kernel_at_a_time, np.errstate(all="ignore"):
            kernel[grid](*arguments, **constants)

    def stream(self) -> DeviceStream:
        return _Immediate()

    def pinned(self, size: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(size, dtype=dtype)

    def capture(self, run: Callable[[], None]) -> Callable[[], None]:
        return run

    def memory(self) -> Memory | None:
        return None

    def peak_bytes(self, run: Callable[[], None]) -> int:
        run()
        return 0

    def export(self, tensor: Tensor) -> MemoryHandle:
        raise UnmappableError("the KV pool is not on a GPU")

    def mapped(self, handle: MemoryHandle) -> AbstractContextManager[int]:
        raise UnmappableError("this rank has no GPU")
