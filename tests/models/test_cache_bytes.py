"""At published shapes, the cache holds and moves little more than the maths needs."""

import pytest

from splitserve.config.cache import CacheConfig
from splitserve.config.parallel import Layout
from splitserve.config.scheduler import SchedulerConfig
from splitserve.core.kv_cache.manager import KVCacheManager
from splitserve.core.sequence import Sequence
from splitserve.models.sharding import reshard, shard_of
from splitserve.protocol.messages import Attempt
from splitserve.protocol.request import Request
from splitserve.protocol.step import NULL_BLOCK
from tests.models.published import published

BLOCK_SIZE, DTYPE = 16, "bfloat16"
CONTEXTS = (1000, 30_000, 200_000)
LAYOUTS = [Layout(tp, pp) for tp, pp in ((1, 1), (2, 1), (4, 1), (8, 1), (1, 2), (8, 2), (2, 4))]
SOURCES = (Layout(), Layout(4, 3))  # of a hand-off


def kv(layers, heads, head_dim, window=None):
    """A kind of layer: how many, its heads, and one head's bytes at a context."""
    return layers, heads, lambda length: min(length, window or length) * 2 * head_dim * 2


def state(layers, value_heads):
    """In float32: a matrix for each value head, and the convolution's last three inputs."""
    values = value_heads * 128 * 128 + 3 * (2 * 16 + value_heads) * 128
    return layers, 16, lambda length: values * 4 / 16


LATENT = 61, 1, lambda length: length * 576 * 2
NEEDS = {
    "DeepSeek-V3": [LATENT],
    "Kimi-K2": [LATENT],
    "Qwen3.5-27B": [kv(16, 4, 256), state(48, 48)],
    "Qwen3.5-35B": [kv(10, 2, 256), state(30, 32)],
    "Qwen3.5-397B": [kv(15, 2, 256), state(45, 64)],
    "Gemma-4-26B": [kv(5, 2, 512), kv(25, 8, 256, 1024)],
    "Gemma-3-4B": [kv(5, 4, 256), kv(29, 4, 256, 1024)],
    "Gemma-3-27B": [kv(10, 16, 128), kv(52, 16, 128, 1024)],
}


def needed_bytes(name, tp, length):
    """Each TP rank needs a head, so with more ranks than heads there are copies."""
    return sum(layers * max(heads, tp) * size(length) for layers, heads, size in NEEDS[name])


def tables_of(model, layout, length):
    """Those that the manager gives a sequence that resumes with this context."""
    cache = CacheConfig(block_size=BLOCK_SIZE, num_blocks=1 << 20, enable_prefix_caching=False)
    scheduler = SchedulerConfig(max_num_seqs=8, max_num_batched_tokens=2048)
    manager = KVCacheManager(cache, shard_of(model, layout, 0).cache.partitions, scheduler, DTYPE)
    request = Request(prompt=[0] * length, max_tokens=1)
    sequence = Sequence(0, Attempt(0, 0), 0, request, request.prompt)
    sequence.computed = length - 1
    assert manager.allocate(sequence, length, streams=0) == 0
    return sequence.block_tables


def held_and_moved(model, layout, length):
    """The bytes of its blocks on all ranks, and the most that a hand-off copies into them."""
    tables, held, moved = tables_of(model, layout, length), 0, dict.fromkeys(SOURCES, 0)
    counts = [len(table) - table.count(NULL_BLOCK) for table in tables]
    for rank in range(layout.size):
        cache = shard_of(model, layout, rank).cache
        own = counts[sum(map(len, cache.partitions[: cache.partition])) :][: len(cache.groups)]
        held += sum(own) * BLOCK_SIZE * cache.block_token_bytes(DTYPE)
        for source in SOURCES:
            for _, (_, group, layers, heads) in reshard(model, source, layout, rank):
                page_bytes = BLOCK_SIZE * cache.groups[group].spec.token_bytes(DTYPE)
                moved[source] += own[group] * len(layers) * len(heads) * page_bytes
    assert len(set(moved.values())) == 1
    return held, moved[SOURCES[0]]


@pytest.mark.parametrize("name", NEEDS)
def test_bytes_held_and_moved_are_within_a_tenth_of_the_need(tmp_path, name):
    model = published(tmp_path, name).spec
    for layout in LAYOUTS:
        for length in CONTEXTS:
            held, moved = held_and_moved(model, layout, length)
            needed = needed_bytes(name, layout.tp, length)
            assert needed <= moved <= held <= 1.1 * needed, (layout, length)
