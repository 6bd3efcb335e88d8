"""A device's KV memory: its size, its swap space and its peers."""

import contextlib
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
import torch

from splitserve.backends.base import ModelSetup
from splitserve.backends.cuda.device import Device, Memory
from splitserve.config.engine import EngineConfig
from splitserve.config.network import Address, Network
from splitserve.config.parallel import Layout
from splitserve.errors import ConfigError, UnmappableError
from splitserve.models.loader.source import find_model
from splitserve.models.sharding import shard_of
from splitserve.protocol.instance_info import GpuReach
from splitserve.protocol.kv_pool import PoolShape
from splitserve.protocol.launch import RankLaunch
from splitserve.protocol.step import PullKV, StepPlan
from splitserve.runtime.resolve_config import resolve_config
from splitserve.worker.collectives.devices import DeviceCommunicator, interface_of
from splitserve.worker.device import load_on_device
from splitserve.worker.kv import device_memory
from splitserve.worker.kv.device_memory import DeviceKV
from splitserve.worker.kv.transfer import RankKV
from splitserve.worker.kv.transports import TRANSPORTS
from testkit.server import wait_until
from tests.support.devices import to_device, visible_device_pool

SHAPE = PoolShape(blocks=8, layers=2, heads=1, page_bytes=264)
NETWORK = Network(token="secret")
GIB = 1 << 30


def noisy(kv, device):
    kv.tensor.copy_(to_device(device, np.random.default_rng(0).integers(256, size=SHAPE.dims)))
    return kv.tensor.clone()


def test_all_of_a_steps_copies_take_one_launch(device):
    kv, launch, launches = DeviceKV(device, PoolShape(9, 2, 2, 64)), device.launch, []
    kv.tensor.random_()
    before = kv.tensor.cpu().clone()
    device.launch = lambda *given, **named: launches.append(launch(*given, **named))
    kv.swap(StepPlan([], [], [], copies=[(7, 0), (2, 5), (2, 8)]))
    assert torch.equal(kv.tensor.cpu(), before[[7, 1, 2, 3, 4, 2, 6, 7, 2]])
    assert len(launches) == 1


def test_swapped_blocks_come_back_and_only_the_slabs_in_use_are_pinned(device, monkeypatch):
    monkeypatch.setattr(device_memory, "_SLAB_BYTES", 3 * SHAPE.block_bytes)
    kv = DeviceKV(device, SHAPE)
    before = noisy(kv, device)
    kv.swap(StepPlan([(0, 4), (1, 2), (2, 3), (3, 1000)], [], []))
    kv.swap(StepPlan([(4, 0)], [(1000, 7), (0, 6), (3, 5), (2, 0), (4, 1)], []))
    kv.fence()()
    assert torch.equal(kv.tensor, before[[1, 0, 2, 3, 4, 2, 4, 3]])
    assert len(kv._slabs) == 3


@pytest.mark.parametrize("block_mib", [2, 5, 20, 40, 80])
def test_a_slab_wastes_little_of_the_power_of_two_that_torch_pins(block_mib):
    size_bytes = device_memory.slab_shape(PoolShape(1, block_mib, 1, 1 << 20)).size_bytes
    assert size_bytes >= 15 / 16 * (1 << (size_bytes - 1).bit_length())


def test_blocks_go_to_the_host_pool_and_back_beside_the_steps(device, monkeypatch):
    monkeypatch.setattr(device_memory, "_SLAB_BYTES", 3 * SHAPE.block_bytes)
    monkeypatch.setattr(device_memory, "_AHEAD_BYTES", 9 * SHAPE.block_bytes)
    kv = DeviceKV(device, SHAPE, host_blocks=101)
    before = noisy(kv, device)
    kv.fence()()
    assert not kv.commit_ahead()
    kv.copy([(0, 4), (1, 2)], to_host=True)
    assert [kv.commit_ahead() for _ in range(4)] == [True, True, True, False]
    assert kv.host_block(4).tobytes() == before[0].cpu().numpy().tobytes()
    kv.host_block(100)[:] = kv.host_block(2)  # as a store fills it
    kv.copy([(100, 7), (4, 6)], to_host=False)
    assert torch.equal(kv.tensor, before[[0, 1, 2, 3, 4, 5, 0, 1]])
    assert not kv.commit_ahead()  # that was the last slab


def test_a_refusal_to_pin_fails_only_the_copy_and_is_not_repeated_at_once(device, monkeypatch):
    monkeypatch.setattr(device_memory, "_SLAB_BYTES", 3 * SHAPE.block_bytes)
    kv, pinned, tries = DeviceKV(device, SHAPE, host_blocks=12), device.pinned, []
    kv.copy([(0, 0)], to_host=True)

    def refuse_slabs(size, dtype):
        if size != 3 * SHAPE.block_bytes:
            return pinned(size, dtype)
        tries.append(size)
        raise RuntimeError("CUDA error: out of memory")

    monkeypatch.setattr(device, "pinned", refuse_slabs)
    assert not kv.commit_ahead()
    with pytest.raises(OSError, match="lower --kv-store-ram"):
        kv.copy([(0, 1), (1, 5)], to_host=True)
    kv.copy([(1, 2)], to_host=True)
    assert len(tries) == 1


@pytest.fixture
def peers(small_llama):
    """`peers(*transports)` gives a source's pool and a target's, and a way to pull a block."""
    model, gpu = find_model(small_llama).spec, GpuReach(id="", ipc_namespace=1, out_of_reach=())
    shard = shard_of(model, Layout(), 0)
    setup = ModelSetup(
        model=model, shard=shard, dtype="float32", block_size=2, max_model_len=8, scheduler=None
    )
    with contextlib.ExitStack() as stack:

        def make(*names):
            (there, theirs), (here, ours) = (
                visible_device_pool("interpreter", setup.pool_shape(8)) for _ in "ab"
            )
            theirs[:], ours[:] = 1, 0
            ends = [
                {name: TRANSPORTS[name](pool, NETWORK) for name in names} for pool in (there, here)
            ]
            for transport in (*ends[0].values(), *ends[1].values()):
                stack.callback(transport.close)
            endpoint = RankKV(setup, there, ends[0], gpu).endpoint
            source = SimpleNamespace(id="prefill-0", layout=Layout(), endpoints=[endpoint])
            target = RankKV(setup, here, ends[1], gpu)
            return SimpleNamespace(
                pull=lambda block: target.pull(PullKV(1, source, [[0]], [[block]]), 30),
                there=there,
                here=here,
                ours=ours,
                lender=ends[0][names[0]],
            )

        yield make


def refuse(*_):
    raise UnmappableError("peer access is not supported")


@pytest.mark.heavy
@pytest.mark.parametrize(("side", "call"), [("there", "export"), ("here", "mapped")])
def test_auto_stages_through_host_memory_if_mapping_fails_and_says_why_once(
    peers, side, call, caplog
):
    pair = peers("cuda-ipc", "shm", "tcp")
    setattr(getattr(pair, side), call, refuse)
    assert [pair.pull(block).transports for block in (2, 3)] == [["shm"], ["shm"]]
    assert (pair.ours[2:4] == 1).all()
    assert caplog.messages == [
        "KV from prefill-0 is staged through host memory: peer access is not supported"
    ]


@pytest.mark.heavy
def test_cuda_ipc_asked_for_by_name_is_never_swapped(peers):
    pair = peers("cuda-ipc")
    pair.here.mapped = refuse
    assert [pair.pull(0).error for _ in range(2)] == ["peer access is not supported"] * 2


@pytest.mark.heavy
def test_a_peers_pool_is_mapped_once_and_unmapped_when_the_peer_goes(peers):
    pair, events = peers("cuda-ipc", "shm"), []

    @contextlib.contextmanager
    def mapped(handle):
        events.append("mapped")
        yield handle.offset
        events.append("unmapped")

    pair.here.mapped = mapped
    assert [pair.pull(block).transports for block in (2, 3)] == [["cuda-ipc"]] * 2
    pair.lender.close()
    wait_until(lambda: events == ["mapped", "unmapped"], "the pool to be unmapped")


class MeteredDevice(Device):
    """Reports a GPU's numbers. Every step it is shown takes a quarter of a GiB."""

    def __init__(self, total_bytes, free_bytes):
        super().__init__()
        self._memory = Memory(total_bytes, free_bytes, held_bytes=GIB // 4)

    def memory(self):
        return self._memory

    def peak_bytes(self, run):
        run()
        return GIB // 4


def load(model, total_gib=8, free_gib=8, sharers=1, **options):
    limits = {"max_num_seqs": 2, "max_num_batched_tokens": 4, "gpu_memory_utilization": 0.5}
    config = EngineConfig(model, backend="triton", mode="colocated", **limits | options)
    [instance] = resolve_config(config, find_model(model), config.instance_roles())
    if "kv_cache_tokens" not in options:
        instance = msgspec.structs.replace(
            instance, cache=msgspec.structs.replace(instance.cache, num_blocks=None)
        )
    launch = RankLaunch(
        instance=instance, rank=0, supervisor=Address("", 0), network=NETWORK, gpu_sharers=sharers
    )
    device = MeteredDevice(total_gib * GIB, int(free_gib * GIB))
    return load_on_device(launch, device, DeviceCommunicator(launch, device.place, None, None))


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("options", "pool_gib"),
    # Of a share of 4 GiB, CUDA takes 0.75, torch holds 0.25, and steps and graphs take 0.25 each.
    [({}, 2.5), ({"enforce_eager": True}, 2.75), ({"sharers": 2}, 0.5)],
)
def test_the_pool_takes_what_the_warm_up_leaves_of_the_share(small_llama, options, pool_gib):
    assert load(small_llama, **options).kv.memory.shape.size_bytes == pool_gib * GIB


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"sharers": 3}, r"does not fit.*1\.5 GiB of working memory.*3 ranks.*a GPU of its own"),
        ({"free_gib": 2}, r"need 3\.0 GiB, and only 2\.0 GiB of the GPU's 8\.0 GiB are free"),
        ({"kv_cache_tokens": 2**24}, r"needs 4\.0 GiB.*leaves 2\.5 GiB.*at most 10485760$"),
    ],
)
def test_a_pool_that_does_not_fit_is_refused_with_the_numbers(small_llama, options, complaint):
    with pytest.raises(ConfigError, match=complaint):
        load(small_llama, **options)


@pytest.mark.heavy
def test_nccl_is_given_the_interface_of_the_workers_address():
    assert (interface_of("127.0.0.1"), interface_of("192.0.2.1")) == ("lo", None)
