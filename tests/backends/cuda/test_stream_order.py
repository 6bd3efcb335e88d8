"""Steps, swaps and hand-offs give the same results in whatever order their streams run."""

import contextlib
from collections import deque

import pytest

from splitserve.backends.cuda.device import Device
from splitserve.protocol.request import Sampling
from splitserve.protocol.step import PENDING_TOKEN, Chunk, SamplingMetadata, StepPlan
from splitserve.worker.kv.device_memory import DeviceKV
from tests.backends.cuda.shuffled_device import ShuffledDevice
from tests.backends.cuda.workload import copy_blocks, start_worker
from tests.backends.synthetic import SyntheticModel

pytestmark = pytest.mark.heavy

MODEL = SyntheticModel(shape={"hidden_size": 32, "mlp_size": 32, "num_heads": 1, "num_kv_heads": 1})
SEEDS = range(6)


def chunk(sequence, start, token_ids, block):
    """Its log-probability shows any change in the KV that it reads."""
    metadata = SamplingMetadata(Sampling(), start + len(token_ids), 0, [], logprobs=0)
    return Chunk(sequence, start, token_ids, [[block]], [metadata])


def start(device):
    options = {"step_tokens": 16, "max_seqs": 2, "warm_up": False, "enforce_eager": True}
    worker = start_worker(device, MODEL, "float32", **options)
    worker.kv.memory.tensor.zero_()
    device.compute.fence()()
    return worker


def scenario(device):
    """Yields each step's outputs, and the blocks that are handed off.

    As in an instance, a step is queued before the one ahead of it is waited for, and a block goes
    to a transfer or to another sequence only when the last step that used it is complete.
    """
    worker, running = start(device), deque()
    kv = worker.kv.memory
    peer = DeviceKV(device, kv.shape)

    def step(chunks, swap_out=(), swap_in=(), copies=()):
        running.append(worker.step(StepPlan([*swap_out], [*swap_in], chunks, [*copies])))
        return running.popleft()() if len(running) > 1 else []

    step([chunk(0, 0, [1, 2, 3], 0), chunk(1, 0, [4, 5], 1)])
    # Sequence 0 is swapped out while the step that writes its KV may not have begun.
    yield step([chunk(1, 2, [PENDING_TOKEN], 1)], swap_out=[(0, 3)])
    yield step([chunk(0, 3, [6], 2)], swap_in=[(3, 2)], copies=[(1, 3)])
    copy_blocks(kv, peer, [0], staged=True)
    copy_blocks(kv, peer, [1], staged=False)
    yield peer.tensor[:2].numpy().tobytes()
    # Sequence 1 goes on in its copy. Only the swap's own fence says when block 2 is free.
    yield step([chunk(1, 3, [7], 3)], swap_out=[(2, 0)])
    yield step([])
    peer.tensor[2] = peer.tensor[1]
    device.compute.fence()()
    copy_blocks(peer, kv, [2], staged=False)
    yield step([chunk(0, 4, [8], 4), chunk(2, 3, [9], 2)], swap_in=[(0, 4)])
    yield step([])


@pytest.fixture(scope="module")
def in_order():
    return list(scenario(Device()))


def agrees(device, in_order):
    with device.active(), contextlib.closing(scenario(device)) as results:
        return all(ours == theirs for ours, theirs in zip(results, in_order, strict=True))


@pytest.mark.parametrize("seed", SEEDS)
def test_the_order_of_streams_changes_nothing(in_order, seed):
    assert agrees(ShuffledDevice(seed), in_order)


def never_follows(stream):
    stream.follow = lambda other: None


def never_waited_for(stream):
    stream.fence = lambda: lambda: None


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("swaps", never_follows),
        ("compute", never_follows),
        ("swaps", never_waited_for),
        ("transfers", never_waited_for),
        ("compute", never_waited_for),
    ],
)
def test_each_follow_and_fence_is_needed(in_order, name, fault):
    def faulty(seed):
        device, names = ShuffledDevice(seed), iter(["transfers", "swaps", "in", "out"] * 2)

        def stream():
            made = ShuffledDevice.stream(device)
            if next(names) == name:
                fault(made)
            return made

        device.stream = stream
        if name == "compute":
            fault(device.compute)
        return device

    assert not all(agrees(faulty(seed), in_order) for seed in SEEDS)


def test_a_transfer_waits_for_no_step():
    device = ShuffledDevice(0)
    with device.active():
        kv = start(device).kv.memory
        device.compute.queue.append((lambda: False, None))  # a step that never ends
        kv.tensor.numpy()[0] = 7
        peer = DeviceKV(device, kv.shape)
        for staged in (False, True):
            peer.tensor.numpy()[0] = 0
            copy_blocks(kv, peer, [0], staged=staged)
            assert (peer.tensor.numpy()[0] == 7).all()
