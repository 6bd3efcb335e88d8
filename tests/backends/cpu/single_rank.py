"""One back end with random weights, on a pool that has a forbidden page on either side."""

import ctypes
import mmap
from functools import partial

import numpy as np

from splitserve.backends.base import BackendSetup
from splitserve.backends.cpu.backend import NativeBackend
from splitserve.config.parallel import Layout
from splitserve.config.scheduler import SchedulerConfig
from splitserve.models.loader.checkpoint import open_weights
from splitserve.models.sharding import shard_of
from splitserve.models.spec import ModelSource
from splitserve.protocol.kv_pool import PoolShape
from splitserve.protocol.request import Sampling
from splitserve.protocol.step import Chunk, SamplingMetadata
from tests.models.specs import dense_model

VOCAB_SIZE = 100
model_with = partial(
    dense_model,
    vocab_size=VOCAB_SIZE,
    hidden_size=72,
    mlp_size=88,
    num_layers=2,
    num_heads=6,
    num_kv_heads=2,
    head_dim=16,
    max_positions=2048,
    bias=True,
    attention_scale=20.0,  # the weights are small, and attention should not be flat
    tied_embeddings=True,
)


def fenced_pool(shape):
    """Its last byte is next to the fence, and it starts full of NaN."""
    page = mmap.PAGESIZE
    inner_bytes = -(-shape.size_bytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inner_bytes + 2 * page), np.uint8)
    for fence in (memory[:page], memory[-page:]):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence.ctypes.data), page, 0) == 0
    pool = memory[-page - shape.size_bytes : -page].reshape(shape.dims)
    pool.fill(0xFF)
    return pool


def start(
    model=None,
    dtype="float32",
    *,
    kind=NativeBackend,
    blocks=8,
    block_size=16,
    layout=None,
    rank=0,
    max_num_batched_tokens=512,
    max_num_seqs=32,
    **options,
):
    """Returns the back end and its pool."""
    model = model or model_with()
    shard = shard_of(model, layout or Layout(), rank)
    group = shard.cache.groups[0]
    page_bytes = block_size * group.spec.token_bytes(dtype)
    pool = fenced_pool(PoolShape(blocks, len(group.layers), len(group.heads), page_bytes))
    defaults = {
        "max_model_len": model.max_positions,
        "scheduler": SchedulerConfig(
            max_num_batched_tokens=max_num_batched_tokens, max_num_seqs=max_num_seqs
        ),
        "threads": 1,
    }
    setup = BackendSetup(
        model=model, shard=shard, dtype=dtype, block_size=block_size, kv=pool, **defaults | options
    )
    source = ModelSource(
        name="random",
        folder="",
        spec=model,
        stored_dtype="bfloat16",
        eos_token_ids=(),
        digest="",
        dummy_weights=True,
    )
    return kind(setup, partial(open_weights, source)), pool


def chunk(begin, end, blocks, seed=0):
    """Positions `begin` to `end` of the sequence that `seed` names."""
    token_ids = np.random.default_rng(seed).integers(VOCAB_SIZE, size=end)[begin:].tolist()
    return Chunk(
        seed, begin, token_ids, [list(blocks)], [SamplingMetadata(Sampling(), end, end, [])]
    )


def relative_error(actual, expected):
    return np.sqrt(np.mean((actual - expected) ** 2)) / expected.std()
