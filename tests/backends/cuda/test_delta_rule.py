"""The delta rule's kernels against the reference back end's, with states in scattered pages."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from splitserve.backends.cuda.kernels.delta_rule import DeltaRule, state_planner
from splitserve.backends.cuda.work_list import ChunkArrays
from splitserve.backends.reference import delta_rule as reference
from splitserve.models.cache_groups import StateCacheSpec
from splitserve.models.ops import DeltaRuleParams
from splitserve.protocol.step import Chunk, Snapshot

# The interpreter rounds to bfloat16 towards zero, which costs twice what a GPU's rounding does.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 4e-2}
SMALL = StateCacheSpec(key_dim=16, value_dim=32, value_heads=1, conv_size=4)


def check(device, spec, dtype, chunks, *, heads=1, tokens_alike=False):
    """A chunk is its start, its tokens, and those after which it takes a snapshot, or else 0."""
    random, value_heads = torch.Generator().manual_seed(0), heads * spec.value_heads
    starts, counts, snapshots = zip(*chunks, strict=True)

    def noise(*shape):
        return torch.randn(shape, generator=random)

    blocks, total = -(-spec.rows // 3), sum(counts)
    widths = [heads * spec.key_dim] * 2 + [value_heads * spec.value_dim] * 2
    projected, logits = noise(total + 2, sum(widths)), noise(total + 2, 2 * value_heads)
    taps, rates = noise(sum(widths[:3]), spec.conv_size) / 2, noise(2, value_heads) / 2 - 1.5
    if tokens_alike:  # with beta near 1, and no decay
        projected, logits, rates = projected[:1] + projected / 20, logits + 6, rates - 6
    projected[total:] = logits[total:] = torch.nan  # padding
    projected, logits, norm = projected.to(dtype), logits.to(dtype), 1 + noise(spec.value_dim) / 4
    pages = noise((2 * len(chunks) + 1) * blocks, heads, 3 * spec.value_dim)
    free = iter(torch.randperm(len(pages), generator=random).view(-1, blocks).tolist())
    step = SimpleNamespace(chunks=[], rows=[])
    for start, count, snapshot in chunks:
        own, first = next(free), sum(counts[: len(step.rows)])
        taken = Snapshot(start + snapshot, [next(free)]) if snapshot else None
        step.chunks.append(Chunk(0, start, [0] * count, [own], [], snapshot=taken))
        step.rows.append(slice(first, first + count))
        pages[own] *= 1 if start else torch.nan
    tables = [each.block_tables[0] for c in step.chunks for each in (c, c.snapshot) if each]

    params, place = DeltaRuleParams(0, spec, heads, 1e-6), device.place
    weights = (each.contiguous().to(place) for each in (taps.T, rates.flatten(), norm))
    rule = DeltaRule(device, params, state_planner(device, blocks, dtype), *weights)
    work = rule.planner.on_device(device, ChunkArrays.of(counts, starts, 1), snapshots)
    ours, listed = pages.to(place, copy=True), torch.tensor(tables, dtype=torch.int32).to(place)
    out = rule(projected.to(place), logits.to(place), ours, listed, work, prefill=True)

    plain = reference.DeltaRule(params, pages, 0, taps.split(widths[:3]), *rates, norm)
    *qkv, gate = projected[:total].float().split(widths, 1)
    expected = plain(step, qkv, gate, *logits[:total].float().chunk(2, 1))
    used = spec.value_heads * spec.key_dim * spec.value_dim + (spec.conv_size - 1) * spec.channels
    states = [
        each[np.array(tables)].transpose(1, 2).flatten(2)[..., :used]
        for each in (ours.cpu(), pages)
    ]
    for actual, right in ((out[:total].cpu(), expected), states):
        error = float(((actual - right).norm(dim=-1) / right.norm(dim=-1)).max())
        assert error < TOLERANCE[dtype]
    untouched = np.array(list(free))
    assert torch.equal(ours.cpu()[untouched], pages[untouched])


def test_a_snapshot_may_be_anywhere_in_a_chunk_of_either_kind(device):
    short = [(0, 1, 1), (1, 1, 0), (7, 3, 2)]
    long = [(0, 9, 1), (2, 33, 32), (5, 34, 33), (9, 32, 32)]
    check(device, SMALL, torch.float32, short + long)


def test_sizes_need_not_be_powers_of_two(device):
    spec = StateCacheSpec(key_dim=10, value_dim=36, value_heads=1, conv_size=2)
    check(device, spec, torch.float32, [(3, 1, 0), (3, 9, 4)], heads=2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_spans_stay_accurate_when_the_keys_are_alike(device, dtype):
    check(device, SMALL, dtype, [(4, 70, 0)], tokens_alike=True)
