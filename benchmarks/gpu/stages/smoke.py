"""What all else rests on: a graph replays with new inputs, and another process's pool is read."""

import multiprocessing
from multiprocessing.connection import Connection

import torch
import triton
import triton.language as tl

from benchmarks.gpu.bench import Bench
from benchmarks.gpu.results import Figure
from splitserve.backends.cuda.device import Device
from splitserve.backends.cuda.gpu import Gpu
from splitserve.protocol.kv_pool import PoolShape
from splitserve.transport.base import PageRange
from splitserve.transport.pieces import PageSpan
from splitserve.worker.kv.device_memory import DeviceKV

_SHAPE = PoolShape(blocks=64, layers=4, heads=8, page_bytes=8192)
_SIZE = 64


@triton.jit
def _double(out, values, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    tl.store(out + at, 2 * tl.load(values + at))


def run(bench: Bench) -> None:
    has_peer = bench.on_gpu and bench.wants("IPC")
    if has_peer:  # first, so that it starts meanwhile
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        context.Process(target=_export_pool, args=(theirs,), daemon=True).start()
        theirs.close()
    if bench.wants("graph"):
        wrong = _wrong_after_replays(bench.device)
        bench.record(Figure("graph replay", wrong, "wrong values", at_most=0, is_check=True))
    if has_peer:
        wrong = _wrong_after_copying(bench.device, ours)
        bench.record(Figure("CUDA IPC", wrong, "wrong bytes", at_most=0, is_check=True))


def _wrong_after_replays(device: Device) -> int:
    """A Triton kernel, cuBLAS and a temporary, on small whole numbers, so that sums are exact."""
    values, out = (torch.zeros(_SIZE, device=device.place) for _ in range(2))
    matrix = torch.ones(_SIZE, _SIZE, device=device.place).tril()

    def running_sums() -> None:
        doubled = torch.empty_like(values)
        device.launch(_double, (1,), doubled, values, SIZE=_SIZE)
        out.copy_(matrix @ doubled)

    replay, wrong = device.capture(running_sums), 0
    for _ in range(3):
        staged = device.pinned(_SIZE, torch.float32).copy_(torch.randint(1, 9, (_SIZE,)))
        values.copy_(staged, non_blocking=True)
        replay()
        wrong += int((out.cpu() != 2 * staged.cumsum(0)).sum())
    return wrong


def _wrong_after_copying(device: Device, peer: Connection) -> int:
    pool, blocks = DeviceKV(device, _SHAPE), list(range(_SHAPE.blocks))
    with pool.mapped(peer.recv()) as address:
        source = PageSpan(address, _SHAPE, PageRange.whole(_SHAPE, blocks[::-1]))
        pool.copy_from(source, PageRange.whole(_SHAPE, blocks))
    peer.close()
    return int((pool.tensor.cpu() != _contents().flip(0)).sum())


def _export_pool(peer: Connection) -> None:
    device = Gpu(0)
    pool = DeviceKV(device, _SHAPE)
    pool.tensor.copy_(_contents())
    device.compute.fence()()
    peer.send(pool.export())
    peer.poll(None)  # until it closes its end


def _contents() -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(256, _SHAPE.dims, dtype=torch.uint8, generator=generator)
