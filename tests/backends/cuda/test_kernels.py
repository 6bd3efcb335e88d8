"""What the conformance suite's tiny models don't reach: real head sizes, windows, large pools."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from splitserve.backends.cuda.kernels import attention_hopper, dense
from splitserve.backends.cuda.kernels.attention import Attention
from splitserve.backends.cuda.kernels.attention_tilings import attention_tilings
from splitserve.backends.cuda.kernels.kv_pages import PoolPages, copy_pages, rotate_and_store
from splitserve.backends.cuda.work_list import ChunkArrays
from splitserve.protocol.kv_pool import PoolShape
from tests.backends.cuda.gluon_interpreter import interpret
from tests.backends.cuda.shapes import attention_params
from tests.support.devices import to_device

BLOCK = 16
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 4e-2}


def ints(device, values, *shape):
    return to_device(device, np.array(values, np.int32).reshape(shape or -1))


def plain_attention(q, k, v, start, heads, sinks):
    """`q` is `[tokens, heads, size]`, and `k` and `v` are `[positions, size]`."""
    age = start + torch.arange(len(q))[:, None, None] - torch.arange(len(k))
    hidden = (age < 0) | (age >= (heads.cache.window or len(k)))
    scores = (q @ k.T * heads.scale).masked_fill(hidden, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None].expand(len(q), -1, 1)], dim=2)
    return scores.softmax(-1)[..., : len(k)] @ v


def check_attention(device, heads, dtype, length, prompt, first_block=0, tilings=None, sinks=None):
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

    attend, start = Attention(device, heads, dtype, tilings), length - 1 - prompt
    places = np.array([start, length - 1], np.int32)
    chunks = ChunkArrays(places, np.array([prompt, 1], np.int32), places, 0 * places)
    work = attend.planner.on_device(device, chunks)
    on_device = None if sinks is None else sinks.to(device.place)
    out = attend(qkv, kv, ints(device, table.tolist()), work, prefill=True, sinks=on_device)
    whole = whole.float()
    expected = plain_attention(whole[start:, :-2], whole[:, -2], whole[:, -1], start, heads, sinks)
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


@pytest.fixture
def on_hopper(device, monkeypatch):
    """`check_attention` in float16 with Hopper's kernel, which the interpreter needs help with."""
    if device.interpreted:
        copies = interpret(attention_hopper, monkeypatch)
    elif device.capability != 90:
        pytest.skip("needs a Hopper GPU")

    def check(heads, **sizes):
        decode, prefill = attention_tilings(device, heads, torch.float16)
        tilings = decode, replace(prefill, keys=128, fewest_keys=256, on_hopper=True)
        check_attention(device, heads, torch.float16, **sizes, tilings=tilings)

    check.copies = copies if device.interpreted else None
    return check


@pytest.mark.parametrize(
    ("size", "group", "window", "length", "prompt", "processors"),
    [
        (128, 4, None, 41, 40, 1),
        (128, 4, None, 129, 70, 1),
        (64, 1, None, 700, 300, 1),
        (128, 7, None, 1300, 20, 132),
        (64, 8, 5, 400, 40, 1),
        (64, 3, 600, 900, 50, 132),
    ],
)
def test_hoppers_prefill_attention(
    device, on_hopper, size, group, window, length, prompt, processors
):
    device.processors = processors
    heads = attention_params(count=group, group=group, size=size, scale=size**-0.5, window=window)
    on_hopper(heads, length=length, prompt=prompt)


def test_hoppers_prefill_attention_counts_a_sink_once_in_a_split_span(device, on_hopper):
    device.processors = 132
    heads = attention_params(count=8, group=8, size=64, scale=0.125)
    on_hopper(heads, length=530, prompt=30, sinks=torch.linspace(0, 9, 8))


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore:All-NaN")
@pytest.mark.parametrize("device", ["interpreter"], indirect=True)
def test_hoppers_attention_would_fail_if_it_left_a_copy_in_flight(on_hopper):
    wait = on_hopper.copies.wait_group
    on_hopper.copies.wait_group = lambda left: wait(left + 1)
    with pytest.raises(AssertionError):
        on_hopper(attention_params(count=4, group=4, size=64, scale=0.1), length=300, prompt=20)


@pytest.mark.parametrize(("count", "has_bias"), [(1, False), (5, True), (16, True)])
def test_a_matmul_of_few_tokens_takes_any_shape(device, monkeypatch, count, has_bias):
    random = torch.Generator().manual_seed(0)
    weight, bias, x = (
        torch.randn(shape, generator=random).to(device.place, torch.float16)
        for shape in ((75, 601), (75,), (count + 1, 601))
    )
    x[count] = torch.nan  # just past the end
    tiling = dense.dense_tiling(SimpleNamespace(overlaps_kernels=True), weight, count)
    monkeypatch.setattr(dense, "dense_tiling", lambda *_: tiling)
    monkeypatch.setattr(dense, "functional", None)  # so that cuBLAS can't stand in
    out = dense.dense_matmul(device, weight, bias if has_bias else None, x[:count])
    expected = x[:count].double() @ weight.double().T + has_bias * bias
    assert ((out - expected).abs() < 1e-3 * (1 + expected.abs())).all()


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
