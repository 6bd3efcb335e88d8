"""`Device` on an NVIDIA GPU. With `driver.py`, this is the code that only a GPU can run."""

import contextlib
import gc
import os
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from splitserve.backends.cuda.device import Device, DeviceStream, Fence, Memory
from splitserve.backends.cuda.driver import Driver, DriverError
from splitserve.errors import ConfigError, UnmappableError
from splitserve.protocol.instance_info import GpuReach
from splitserve.protocol.kv_pool import MemoryHandle

_OLDEST = (8, 0)


class _CudaStream(DeviceStream):
    """A new thread is on GPU 0, where a call would make a context. So each sets its GPU first."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        torch.cuda.set_device(self.stream.device)
        with torch.cuda.stream(self.stream):
            yield

    def follow(self, other: DeviceStream) -> None:
        assert isinstance(other, _CudaStream)
        self.stream.wait_stream(other.stream)

    def fence(self) -> Fence:
        event = self.stream.record_event()

        def wait() -> None:
            torch.cuda.set_device(self.stream.device)
            event.synchronize()

        return wait


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Collecting an old graph destroys it, and CUDA then fails any capture that is under way."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Gpu(Device):
    """`index` counts within `CUDA_VISIBLE_DEVICES`. Make it on the thread that will run steps."""

    def __init__(self, index: int) -> None:
        if index >= (count := torch.cuda.device_count()):
            raise ConfigError(
                f"this rank needs GPU {index}, and torch {torch.__version__} sees {count}; "
                "check CUDA_VISIBLE_DEVICES, and that torch is a CUDA build"
            )
        self.place = torch.device("cuda", index)
        torch.cuda.set_device(self.place)
        properties: Any = torch.cuda.get_device_properties(self.place)
        if (properties.major, properties.minor) < _OLDEST:
            raise ConfigError(
                f"{properties.name} has compute capability {properties.major}.{properties.minor}, "
                "and the kernels need 8.0 or newer; use --device cpu"
            )
        self.compute = _CudaStream(torch.cuda.current_stream(self.place))
        self.processors = properties.multi_processor_count
        self.shared_bytes = properties.shared_memory_per_block_optin
        self.interpreted = False
        self.capability = 10 * properties.major + properties.minor
        self.reach = GpuReach(
            id=str(properties.uuid),
            ipc_namespace=os.stat("/proc/self/ns/ipc").st_ino,
            out_of_reach=tuple(
                str(torch.cuda.get_device_properties(other).uuid)
                for other in range(count)
                if other != index and not torch.cuda.can_device_access_peer(index, other)
            ),
        )
        self._graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()
        self._capturing = _CudaStream(torch.cuda.Stream(self.place))  # type: ignore[no-untyped-call]
        self._driver = Driver()
        self.versions = f"{properties.name} (driver {self._driver.version()})"
        self.versions += f" with torch {torch.__version__}"

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        overlap = constants.get("OVERLAP", False)
        kernel[grid](*arguments, **constants, enable_fp_fusion=True, launch_pdl=overlap)

    def stream(self) -> DeviceStream:
        # Copies are short and somebody waits for each, so they go ahead of a long prefill.
        return _CudaStream(torch.cuda.Stream(self.place, priority=-1))  # type: ignore[no-untyped-call]

    def pinned(self, size: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(size, dtype=dtype, pin_memory=True)

    def capture(self, run: Callable[[], None]) -> Callable[[], None]:
        # Graphs never run at once, so they share their memory. torch frees it with the last one.
        graph, other = torch.cuda.CUDAGraph(), next(iter(self._graphs), None)
        self._capturing.follow(self.compute)
        # Not `torch.cuda.graph`, which waits for the GPU and empties the allocator each time.
        with self._capturing.current(), _no_garbage_collection():
            run()  # nothing may be compiled, and no library may set itself up, during a capture
            # NCCL's watchdog thread makes CUDA calls, which in the default mode would spoil this.
            graph.capture_begin(other.pool() if other else None, capture_error_mode="thread_local")
            try:
                run()
            finally:
                graph.capture_end()
        self.compute.follow(self._capturing)
        self._graphs.add(graph)
        return graph.replay

    def memory(self) -> Memory:
        torch.cuda.synchronize(self.place)
        torch.cuda.empty_cache()
        free_bytes, total_bytes = torch.cuda.mem_get_info(self.place)
        return Memory(total_bytes, free_bytes, torch.cuda.memory_reserved(self.place))

    def peak_bytes(self, run: Callable[[], None]) -> int:
        before = self.memory().held_bytes
        torch.cuda.reset_peak_memory_stats(self.place)
        run()
        return torch.cuda.max_memory_reserved(self.place) - before

    def export(self, tensor: Tensor) -> MemoryHandle:
        try:
            self._driver.enter(self.place.index)
            return MemoryHandle(*self._driver.export(tensor.data_ptr()))
        except DriverError as error:
            raise UnmappableError(
                f"the KV pool can't be shared: {error}; one cause is PYTORCH_ALLOC_CONF's "
                "expandable_segments"
            ) from None

    @contextlib.contextmanager
    def mapped(self, handle: MemoryHandle) -> Iterator[int]:
        try:
            self._driver.enter(self.place.index)
            base = self._driver.open(handle.allocation)
        except DriverError as error:
            raise UnmappableError(
                f"{error}; the GPUs need peer-to-peer access, and the processes one IPC namespace"
            ) from None
        try:
            yield base + handle.offset
        finally:
            with contextlib.suppress(DriverError):  # its owner has usually died
                self._driver.enter(self.place.index)
                self._driver.close(base)
