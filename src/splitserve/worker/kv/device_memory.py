"""A KV pool on a device, and every copy in and out of it. None of them is on the compute stream.

A transfer needs no ordering against steps: the scheduler exports a block only once the step that
wrote it is complete, and gives a transfer only blocks that no step in flight can touch.
"""

import errno
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from splitserve.backends.cuda.device import Device, Fence, upload
from splitserve.backends.cuda.kernels.kv_pages import PoolPages, copy_pages
from splitserve.protocol.kv_pool import MemoryHandle, PoolShape
from splitserve.protocol.step import StepPlan
from splitserve.transport.base import PageRange, Region
from splitserve.transport.memory import Bytes
from splitserve.transport.pieces import PageSpan

# Powers of two, because torch rounds pinned memory up to one.
_STAGING_BYTES = 1 << 24
_SLAB_BYTES = 1 << 26
_SLAB_WASTE = 1 / 16  # at most, by that rounding
_AHEAD_BYTES = 1 << 32
_PIN_PAUSE_S = 10.0  # after a refusal, since each try may hold up kernels


def slab_shape(shape: PoolShape) -> PoolShape:
    size_bytes = _SLAB_BYTES
    while size_bytes % shape.block_bytes > _SLAB_WASTE * size_bytes:
        size_bytes *= 2
    return replace(shape, blocks=size_bytes // shape.block_bytes)


class DeviceKV:
    """Implements `KVMemory`, `Pool`, `MappablePool` and `RegisteredPool`."""

    def __init__(self, device: Device, shape: PoolShape, host_blocks: int = 0) -> None:
        self._device, self.shape = device, shape
        self.tensor = torch.empty(shape.dims, dtype=torch.uint8, device=device.place)
        self._transfers, self._swaps = device.stream(), device.stream()
        # Pinned memory is committed at once, so the host pool is taken a slab at a time.
        self._slab_shape = slab_shape(shape)
        self._slabs: dict[int, Tensor] = {}
        self._slab_count = -(-host_blocks // self._slab_shape.blocks)
        self._slabs_used = 0  # the host pool is used from its start onwards
        self._pinning, self._pins_again_at = threading.Lock(), 0.0
        self._copies = {to_host: device.stream() for to_host in (False, True)}
        self._swapped: Fence = lambda: None
        # Compiles the kernel before a request waits for it.
        list(self.read(PageRange.whole(shape, [0])))

    def swap(self, plan: StepPlan) -> None:
        if plan.swap_out or plan.swap_in:
            self._swap(plan)
        if plan.copies:  # in one launch, since no copy's target is another's source
            ends = (
                PageRange.whole(self.shape, list(end)) for end in zip(*plan.copies, strict=True)
            )
            self._queue_copy(*map(self._span, ends), bus=False)

    def _swap(self, plan: StepPlan) -> None:
        compute = self._device.compute
        self._swaps.follow(compute)
        with self._swaps.current():
            for pool, slab in self._by_slab(plan.swap_out):
                self._queue_copy(pool, slab, bus=True)
            for pool, slab in self._by_slab([(block, slot) for slot, block in plan.swap_in]):
                self._queue_copy(slab, pool, bus=True)
        self._swapped = self._swaps.fence()
        # Swapping out runs beside the step, since its blocks are not reused until that is complete.
        if plan.swap_in:
            compute.follow(self._swaps)

    def copy(self, pairs: list[tuple[int, int]], *, to_host: bool) -> None:
        stream = self._copies[to_host]
        # All is pinned first, so that a failure leaves no copy running.
        ends = list(self._by_slab(pairs if to_host else [(b, a) for a, b in pairs]))
        with stream.current():
            for pool, slab in ends:
                self._queue_copy(*((pool, slab) if to_host else (slab, pool)), bus=True)
            stream.fence()()

    def host_block(self, slot: int) -> Bytes:
        slab, place = divmod(slot, self._slab_shape.blocks)
        block: Bytes = self._slab(slab).numpy().reshape(self._slab_shape.blocks, -1)[place]
        return block

    def fence(self) -> Fence:
        swapped, computed = self._swapped, self._device.compute.fence()

        def wait() -> None:
            computed()
            swapped()

        return wait

    def commit_ahead(self) -> bool:
        """Pinning may hold up the launch of kernels, so do it while there is no step."""
        end = self._slabs_used + _AHEAD_BYTES // self._slab_shape.size_bytes
        ahead = range(self._slabs_used, min(end, self._slab_count))
        number = next((each for each in ahead if each not in self._slabs), None)
        if not self._slabs_used or number is None:
            return False
        try:
            self._pin(number)
        except OSError:
            return False
        return True

    def read(self, pages: PageRange) -> Iterator[memoryview]:
        for batch, staging in self._batches(pages):
            self.pack(batch, staging)
            yield staging.data

    def write(self, pages: PageRange) -> Iterator[memoryview]:
        for batch, staging in self._batches(pages):
            yield staging.data
            self.unpack(staging, batch)

    @property
    def pool(self) -> "DeviceKV":
        return self

    @property
    def region(self) -> Region:
        gpu = self.tensor.device.index if self.tensor.is_cuda else None
        return Region(self.tensor.data_ptr(), self.shape.size_bytes, gpu)

    def staging(self, size_bytes: int) -> Bytes:
        return self._device.pinned(size_bytes, torch.uint8).numpy()

    def pack(self, pages: PageRange, buffer: Bytes) -> None:
        packed = PageSpan.packed(buffer.ctypes.data, pages.within(self.shape))
        self._transfer(self._span(pages), packed, bus=True)

    def unpack(self, buffer: Bytes, pages: PageRange) -> None:
        packed = PageSpan.packed(buffer.ctypes.data, pages.within(self.shape))
        self._transfer(packed, self._span(pages), bus=True)

    def export(self) -> MemoryHandle:
        return self._device.export(self.tensor)

    def mapped(self, handle: MemoryHandle) -> AbstractContextManager[int]:
        return self._device.mapped(handle)

    def copy_from(self, source: PageSpan, target: PageRange) -> None:
        self._transfer(source, self._span(target), bus=False)

    def _batches(self, pages: PageRange) -> Iterator[tuple[PageRange, Bytes]]:
        """Batches of the pages, each with pinned memory of its size. The memory is reused."""
        block_bytes = pages.within(self.shape).block_bytes
        size = max(1, min(len(pages.blocks), _STAGING_BYTES // block_bytes))
        with self._transfers.current():
            staging = self.staging(size * block_bytes)
        for batch in pages.batches(size):
            yield batch, staging[: len(batch.blocks) * block_bytes]

    def _by_slab(self, pairs: list[tuple[int, int]]) -> Iterator[tuple[PageSpan, PageSpan]]:
        """Both ends of the copies for some (block, slot) pairs."""
        blocks, places = defaultdict[int, list[int]](list), defaultdict[int, list[int]](list)
        for block, slot in pairs:
            slab, place = divmod(slot, self._slab_shape.blocks)
            blocks[slab].append(block)
            places[slab].append(place)
        for slab in blocks:
            pages, slots = (PageRange.whole(self.shape, each[slab]) for each in (blocks, places))
            yield self._span(pages), PageSpan(self._slab(slab).data_ptr(), self._slab_shape, slots)

    def _slab(self, number: int) -> Tensor:
        self._slabs_used = max(self._slabs_used, number + 1)
        if number not in self._slabs:
            self._pin(number)
        return self._slabs[number]

    def _pin(self, number: int) -> None:
        # A stream is made current only so that a new thread pins through our own GPU.
        with self._pinning, self._transfers.current():
            if number in self._slabs:
                return
            if time.monotonic() >= self._pins_again_at:
                with suppress(RuntimeError):  # torch's error for memory that the driver refuses
                    size_bytes = self._slab_shape.size_bytes
                    self._slabs[number] = self._device.pinned(size_bytes, torch.uint8)
                    return
                self._pins_again_at = time.monotonic() + _PIN_PAUSE_S
        raise OSError(errno.ENOMEM, "no more host memory can be pinned; lower --kv-store-ram")

    def _span(self, pages: PageRange) -> PageSpan:
        return PageSpan(self.tensor.data_ptr(), self.shape, pages)

    def _transfer(self, source: PageSpan, target: PageSpan, *, bus: bool) -> None:
        """Returns when the copy is complete."""
        with self._transfers.current():
            self._queue_copy(source, target, bus=bus)
            self._transfers.fence()()

    def _queue_copy(self, source: PageSpan, target: PageSpan, *, bus: bool) -> None:
        shape = target.pages.within(target.pool)
        copy_pages(self._device, self._upload(source), self._upload(target), shape, bus=bus)

    def _upload(self, span: PageSpan) -> PoolPages:
        address, pool, pages = span
        blocks = upload(self._device, np.array(pages.blocks, np.int32))
        return PoolPages(address, pages.view_of(pool), blocks, pages.layers[0], pages.heads[0])
