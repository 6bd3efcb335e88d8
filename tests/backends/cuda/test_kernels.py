"""What the conformance suite's tiny models don't reach: real head sizes, windows, large pools."""

import numpy as np
import pytest
import torch

from splitserve.backends.cuda.kernels.attention import Attention
from splitserve.backends.cuda.kernels.kv_pages import PoolPages, copy_pages, rotate_and_store
from splitserve.backends.cuda.work_list import ChunkArrays
from splitserve.protocol.kv_pool import PoolShape
from tests.backends.cuda.shapes import attention_params
from tests.support.devices import to_device

BLOCK = 16
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 4e-2}


def ints(device, values, *shape):
    return to_device(device, np.array(values, np.int32).reshape(shape or -1))


def plain_attention(q, k, v, start, heads):
    """`q` is `[tokens, heads, size]`, and `k` and `v` are `[positions, size]`."""
    age = start + torch.arange(len(q))[:, None, None] - torch.arange(len(k))
    hidden = (age < 0) | (age >= (heads.cache.window or len(k)))
    return (q @ k.T * heads.scale).masked_fill(hidden, -torch.inf).softmax(-1) @ v


def check_attention(device, heads, dtype, length, prompt, first_block=0):
    """One sequence's last token is decoded, beside a chunk of the `prompt` tokens before it."""
    random, size = torch.Generator().manual_seed(0), heads.cache.head_dim
    whole = torch.randn(length, len(heads.heads) + 2, size, generator=random).to(dtype)
    count = -(-length // BLOCK)
    table = first_block + torch.randperm(count, generator=random)
    kv = torch.empty(first_block + count, 1, 2, BLOCK, size, dtype=dtype, device=device.place)
    kv[first_block:] = torch.nan
    qkv, positions = whole.flatten(1).to(device.place), torch.arange(length)
    where = ints(device, positions.tolist()), ints(device, table[positions // BLOCK].tolist())
    rotate_and_store(device, qkv, kv, None, *where)

    attend, start = Attention(device, heads, dtype), length - 1 - prompt
    places = np.array([start, length - 1], np.int32)
    chunks = ChunkArrays(places, np.array([prompt, 1], np.int32), places, 0 * places)
    work = attend.planner.on_device(device, chunks)
    out = attend(qkv, kv, ints(device, table.tolist()), work, prefill=True)
    whole = whole.float()
    expected = plain_attention(whole[start:, :-2], whole[:, -2], whole[:, -1], start, heads)
    assert (out[start:].cpu().float() - expected.flatten(1)).abs().max() < TOLERANCE[dtype]


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize(("size", "group"), [(64, 3), (128, 4), (256, 2)])
def test_attention_at_real_head_sizes_with_its_keys_split(device, size, group, dtype):
    heads = attention_params(count=group, group=group, size=size, scale=size**-0.5)
    check_attention(device, heads, dtype, length=300, prompt=45)


@pytest.mark.parametrize("window", [1, 7, 64, 200, 1000])
def test_a_sliding_window_hides_older_keys(device, window):
    heads = attention_params(count=2, group=2, size=16, scale=0.5, window=window)
    check_attention(device, heads, torch.float32, length=330, prompt=150)


@pytest.mark.parametrize(("prompt", "window"), [(2, None), (70, None), (70, 2100)])
def test_a_long_context_is_split_many_ways(device, prompt, window):
    device.processors = 132
    heads = attention_params(count=2, group=2, size=16, scale=1.0, window=window)
    check_attention(device, heads, torch.float32, length=32 * 128 - 5, prompt=prompt)


def test_blocks_past_two_to_the_31_elements_are_reached(device):
    heads = attention_params(count=1, group=1, size=64, scale=0.125)
    check_attention(device, heads, torch.float16, 40, 20, first_block=2**31 // (2 * BLOCK * 64))


def test_pages_past_two_to_the_31_words_are_copied(device):
    shape = PoolShape(2**17 + 2, 2, 2, 16384)
    pool = torch.empty(shape.dims, dtype=torch.uint8, device=device.place)
    pool[-2:] = to_device(device, np.random.default_rng(0).integers(256, size=pool[-2:].shape))
    source, target = (
        PoolPages(pool.data_ptr(), shape, ints(device, [shape.blocks - back])) for back in (1, 2)
    )
    assert not torch.equal(pool[-1], pool[-2])
    copy_pages(device, source, target, PoolShape(1, 2, 2, 16384), bus=False)
    assert torch.equal(pool[-1], pool[-2])
