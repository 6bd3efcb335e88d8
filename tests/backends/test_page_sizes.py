"""Cache groups with pages of different sizes share a pool, its swap space and its hand-offs."""

import contextlib
from types import SimpleNamespace

import numpy as np
import pytest

from splitserve.config.network import Network
from splitserve.protocol.instance_info import GpuReach
from splitserve.protocol.step import NULL_BLOCK, PullKV, StepPlan
from splitserve.worker.kv.handshake import SPARE_BLOCKS
from splitserve.worker.kv.host_memory import HostKV
from splitserve.worker.kv.transfer import RankKV
from splitserve.worker.kv.transports import TRANSPORTS
from splitserve.worker.worker import Worker
from tests.backends.compare import assert_right, tokens
from tests.backends.synthetic import SyntheticModel
from tests.support.devices import visible_device_pool

# A full layer's KV takes twice the room of a window's on one rank, and four times on each of two.
MODEL = SyntheticModel(
    shape={"num_heads": 2, "num_kv_heads": 1, "head_dim": 64},
    window_shape={"num_heads": 4, "num_kv_heads": 2, "head_dim": 16},
    windows=(None, 19, 19, 19, 19),
)
PROMPT = tokens(53, 0, MODEL.spec.vocab_size)
COMPUTED = 51
GPU = GpuReach(id="", ipc_namespace=1, out_of_reach=())


class Instance:
    """Ranks with the product's own memory, and one transport."""

    def __init__(self, stack, start, target, layout, transport):
        memories = []

        def make_pool(setup, blocks):
            shape = setup.pool_shape(blocks, SPARE_BLOCKS)
            if target.device:
                memory, array = visible_device_pool(target.device, shape)
            else:
                memory = HostKV(shape, shape, shareable=True)
                array = memory.pool.array
            memories.append(memory)
            return array

        tp, pp = layout
        self.ranks = start(
            MODEL, tp=tp, pp=pp, pool_tokens=128, max_num_seqs=1, make_pool=make_pool
        )
        self.kvs = []
        for setup, memory in zip(self.ranks.setups, memories, strict=True):
            end = TRANSPORTS[transport](memory.pool, Network(token="a token"))
            stack.callback(end.close)
            self.kvs.append(RankKV(setup, memory, {transport: end}, GPU))
        self.info = SimpleNamespace(
            id="prefill-0",
            address="loopback",
            incarnation=1,
            layout=self.ranks.layout,
            endpoints=[kv.endpoint for kv in self.kvs],
            kv_tokens=128,
            fingerprint=SimpleNamespace(block_size=16),
        )

    def prefill(self):
        sequence = self.ranks.admit(PROMPT)
        self.ranks.forward([sequence.take(COMPUTED)])
        self.ranks.release_behind_windows(sequence)
        return sequence

    def room(self):
        """For the computed part of the prompt, in blocks that hold nothing yet."""
        sequence = self.ranks.admit(PROMPT)
        sequence.computed = COMPUTED
        self.ranks.release_behind_windows(sequence)
        return sequence

    def swap(self, plan):
        for setup, kv in zip(self.ranks.setups, self.kvs, strict=True):
            Worker(setup.shard, None, kv, None).step(plan)()

    def check_going_on(self, sequence, dtype):
        rows = np.concatenate([self.ranks.forward([sequence.take(1)]) for _ in range(2)])
        assert_right(rows, MODEL, PROMPT, [COMPUTED + 1, COMPUTED + 2], dtype)


@pytest.fixture
def instance(start, target):
    """`instance((tp, pp))`, whose transport is tcp or else the one that maps a peer's pool."""
    with contextlib.ExitStack() as stack:
        mapping = "cuda-ipc" if target.device else "shm"
        yield lambda layout, *, maps=False: Instance(
            stack, start, target, layout, mapping if maps else "tcp"
        )


def held(sequence):
    return [block for table in sequence.tables for block in table if block != NULL_BLOCK]


@pytest.mark.parametrize("layout", [(1, 1), (2, 2)], ids=["1x1", "2x2"])
def test_a_sequence_goes_on_in_other_blocks_after_swap(instance, dtype, layout):
    one = instance(layout)
    before, after = one.prefill(), one.room()
    one.swap(StepPlan(list(zip(held(before), held(before), strict=True)), [], []))
    for pool in one.ranks.pools:
        pool.fill(0xFF)
    one.swap(StepPlan([], list(zip(held(before), held(after), strict=True)), []))
    one.check_going_on(after, dtype)


@pytest.mark.parametrize(
    ("theirs", "ours", "maps"),
    [((2, 1), (1, 3), True), ((1, 2), (2, 1), False)],
    ids=["2x1-1x3-mapped", "1x2-2x1-tcp"],
)
def test_a_sequence_goes_on_in_another_layout_after_a_hand_off(instance, dtype, theirs, ours, maps):
    prefill, decode = instance(theirs, maps=maps), instance(ours, maps=maps)
    assert prefill.ranks.groups != decode.ranks.groups
    there, here = prefill.prefill(), decode.room()
    for kv in decode.kvs:
        assert kv.verify(prefill.info, "decode-0", 30).error is None
    pulls = [kv.pull(PullKV(1, prefill.info, there.tables, here.tables), 30) for kv in decode.kvs]
    assert [pull.error for pull in pulls] == [None] * len(pulls)
    decode.check_going_on(here, dtype)

    # Four blocks of the full layer, on every TP rank, and two of each layer with a window.
    values = 16 * 2 * (4 * 64 * ours[0] + 2 * 4 * 2 * 16)
    assert sum(pull.size_bytes for pull in pulls) == values * (4 if dtype == "float32" else 2)
