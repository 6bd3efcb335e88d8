"""No bit from latent attention or the delta rule depends on the chunks, batch or threads."""

import re

import numpy as np
import pytest
from msgspec.structs import replace
from numpy.testing import assert_array_equal

from splitserve.backends.cpu.limits import check_supported
from splitserve.errors import ConfigError
from splitserve.protocol.step import NULL_BLOCK, Snapshot
from tests.backends.cpu.mixer_models import MixerModel, delta, latent, native
from tests.backends.cpu.single_rank import VOCAB_SIZE
from tests.support.ranks import Sequence

LATENT, DELTA = MixerModel(latent()), MixerModel(delta())
TOKENS = np.random.default_rng(0).integers(VOCAB_SIZE, size=1 << 14).tolist()


def every_row(ranks, sequence, sizes):
    return np.concatenate([ranks.forward([sequence.take(size, rows=size)]) for size in sizes])


@pytest.mark.parametrize(
    "model",
    [LATENT, DELTA, MixerModel(latent(), kv_quantization="int8")],
    ids=["latent", "delta", "latent-int8"],
)
def test_chunks_neighbours_and_threads_change_no_bit(isa, dtype, model):
    ranks = native(isa)(model, dtype)
    prompts = TOKENS[:440], TOKENS[500:540]
    expected = [every_row(ranks, ranks.admit(each), [40] * (len(each) // 40)) for each in prompts]
    assert np.isfinite(expected[0]).all()

    sequences = list(map(ranks.admit, prompts))
    for step, size in enumerate([1, 2, 1, 91, 1, 1, 280, 6, 1, 1, 3, 17, 5]):
        ranks.backends[0].threads = 1 + step % 3
        chunks = [sequences[0].take(size), sequences[1].take(1 + step % 4)]
        wanted = [rows[each.computed - 1] for rows, each in zip(expected, sequences, strict=True)]
        order = slice(None, None, 1 if step % 2 else -1)
        assert_array_equal(ranks.forward(chunks[order]), wanted[order])


def test_passes_and_panels_of_many_heads_change_no_bit(isa, dtype):
    """With 330 heads, a pass has room for 49 rows."""
    model = MixerModel(latent(heads=330, rank=6, key_dim=2, value_dim=2, rope_dim=2), layers=1)
    ranks = native(isa)(model, dtype, threads=2)
    expected = every_row(ranks, ranks.admit(TOKENS[:56]), [56])
    assert np.isfinite(expected).all()
    assert_array_equal(every_row(ranks, ranks.admit(TOKENS[:56]), [7, 1, 30, 18]), expected)


def test_segments_that_overflow_the_scratch_change_no_bit(isa, dtype):
    """Three streams of 23 segments need more than its 64 partial results."""
    ranks = native(isa)(MixerModel(latent(rank=8), layers=1), dtype, pool_tokens=8704)
    sequence = ranks.admit(TOKENS[:8704])
    while sequence.left:
        ranks.forward([sequence.take(512, rows=0)])
    ends = 8500, 8600, 8700
    step = [Sequence(TOKENS[:end], sequence.tables, computed=end - 1).take(1) for end in ends]
    expected = ranks.forward(step)
    assert np.isfinite(expected).all()
    ranks.backends[0].threads = 3
    assert_array_equal(ranks.forward(step), expected)


@pytest.mark.parametrize(("start", "length"), [(0, 1), (0, 17), (6, 7), (6, 8), (19, 20), (6, 20)])
def test_a_snapshot_goes_on_with_the_same_bits(isa, dtype, start, length):
    ranks = native(isa)(DELTA, dtype, threads=2)
    expected = every_row(ranks, ranks.admit(TOKENS[:24]), [24])
    first, snapshot = ranks.admit(TOKENS[:24]), Snapshot(length, ranks.tables(0))
    if start:
        ranks.forward([first.take(start)])
    ranks.forward([replace(first.take(20 - start), snapshot=snapshot)])
    second = Sequence(TOKENS[:24], snapshot.block_tables, computed=length)
    assert_array_equal(every_row(ranks, second, [second.left]), expected[length:])
    assert_array_equal(every_row(ranks, first, [4]), expected[20:])


@pytest.mark.parametrize("mixer", [latent(heads=4), delta()], ids=["latent", "delta"])
def test_a_head_has_the_same_bytes_in_every_layout(isa, dtype, mixer):
    pools = []
    for tp in (1, 2):
        ranks = native(isa)(MixerModel(mixer, layers=1), dtype, tp=tp)
        ranks.forward([ranks.admit(TOKENS[:21]).take(21)])
        pools.append(np.concatenate(ranks.pools, axis=2))
    whole, split = pools
    assert (whole != 0xFF).any()
    assert_array_equal(split, np.repeat(whole, split.shape[2] // whole.shape[2], axis=2))


def test_a_bad_state_table_or_snapshot_raises_and_changes_nothing():
    ranks = native("portable")(DELTA)
    good, [spare] = ranks.admit(TOKENS[:5]).take(5), ranks.tables(0)
    before, size = ranks.pools[0].copy(), len(spare)
    for message, changes in [
        (f"fills {size} blocks, not {size - 1}", {"block_tables": [spare[1:]]}),
        ("block -1 is outside", {"block_tables": [[NULL_BLOCK, *spare[1:]]]}),
        (f"fills {size} blocks, not 0", {"snapshot": Snapshot(3, [[]])}),
        ("block 99999 is outside", {"snapshot": Snapshot(3, [[*spare[1:], 99999]])}),
        ("a snapshot needs one block table", {"snapshot": Snapshot(3, [])}),
        ("a snapshot must follow", {"snapshot": Snapshot(0, [spare])}),
        ("a snapshot must follow", {"snapshot": Snapshot(6, [spare])}),
    ]:
        with pytest.raises(ValueError, match=re.escape(message)):
            ranks.backends[0].forward([replace(good, **changes)])
    assert_array_equal(ranks.pools[0], before)


@pytest.mark.parametrize(
    ("mixer", "field"),
    [
        (latent(rank=513), "kv_lora_rank"),
        (latent(rope_dim=130), "qk_rope_head_dim"),
        (latent(key_dim=513), "qk_nope_head_dim"),
        (delta(key_dim=257), "linear_key_head_dim"),
        (delta(value_dim=258), "linear_value_head_dim"),
        (delta(conv_size=9), "linear_conv_kernel_dim"),
    ],
)
def test_a_size_past_the_kernels_limits_is_refused_with_the_way_out(mixer, field):
    with pytest.raises(ConfigError, match=f"{field} of at most .*; use --backend reference"):
        check_supported(MixerModel(mixer).spec, 16)
