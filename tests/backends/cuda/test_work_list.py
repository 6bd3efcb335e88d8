"""Work items cover each token's keys once, fit their lists, and are of about equal length."""

import numpy as np
import pytest

from splitserve.backends.cuda.work_list import ChunkArrays, Split, WorkLists, WorkPlanner


def plan(planner, counts, starts):
    chunks = ChunkArrays.of(counts, starts, 16)
    shapes = planner.shapes(sum(counts), len(counts))
    planner.write(lists := WorkLists(*(np.full(shape, 7, np.int32) for shape in shapes)), chunks)
    return [each[1 : 1 + each[0, 0]].tolist() for each in lists]


@pytest.mark.parametrize("seed", range(60))
def test_every_token_sees_each_of_its_keys_once(seed):
    random = np.random.default_rng(seed)
    decode, prefill = (
        Split(span_tokens=tokens, tile_keys=16, fewest_keys=32, items=int(random.integers(1, 90)))
        for tokens in (int(random.integers(1, 5)), 32)
    )
    window = [None, 1, 50, 700][seed % 4]
    counts = random.choice([1, 1, 1, 2, 5, 32, 33, 150], random.integers(1, 20)).tolist()
    starts = (random.random(len(counts)) ** 6 * 9000).astype(int).tolist()
    short, long, merges = plan(WorkPlanner(decode, prefill, window), counts, starts)
    assert all(item[1] <= decode.span_tokens for item in short)

    ranges, slots = {}, {}
    for row, tokens, start, _, begin, end, slot, splits in short + long:
        assert begin < end
        assert end == start + tokens or (end - begin) % 16 == 0
        for token in range(tokens):
            ranges.setdefault((row + token, start + token), []).append((begin, end))
            if splits > 1:
                slots.setdefault(row + token, []).append(slot + token * splits)
    positions = [start + i for start, n in zip(starts, counts, strict=True) for i in range(n)]
    assert sorted(ranges) == list(enumerate(positions))
    for (_, position), found in ranges.items():
        begins, ends = zip(*sorted(found), strict=True)
        assert begins[1:] == ends[:-1]
        assert begins[0] <= (max(0, position + 1 - window) if window else 0)
        assert ends[-1] > position
    assert {row: sorted(found) for row, found in slots.items()} == {
        row: list(range(first, first + count)) for row, first, count, _ in merges
    }
    used = [slot for found in slots.values() for slot in found]
    assert len(set(used)) == len(used)
    assert max(used, default=0) < decode.max_slots + bool(long) * prefill.max_slots


def test_one_long_context_among_many_is_split_to_their_length():
    split = Split(span_tokens=4, tile_keys=64, fewest_keys=128, items=99)
    items, _, merges = plan(WorkPlanner(split, split, None), [1] * 128, [1023] * 127 + [31_999])
    lengths = [item[5] - item[4] for item in items]
    assert lengths == sorted(lengths, reverse=True)
    assert max(lengths) <= 1.05 * sum(lengths) / split.items
    assert [row for row, *_ in merges] == [127]
