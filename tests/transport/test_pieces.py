"""Windows become as few pieces as can be, and pieces are copied exactly."""

import numpy as np
import pytest

from splitserve.protocol.kv_pool import PoolShape
from splitserve.transport import pieces
from splitserve.transport.base import PageRange
from splitserve.transport.pieces import PageSpan, pieces_between

POOL = PoolShape(blocks=10, layers=2, heads=5, page_bytes=10)


def test_blocks_that_are_neighbours_at_both_ends_are_one_piece():
    there = PageSpan(1000, POOL, PageRange.whole(POOL, [1, 2, 3, 7]))
    here = PageSpan(5000, POOL, PageRange.whole(POOL, [4, 5, 0, 1]))
    expected = [[1100, 5400, 200], [1300, 5000, 100], [1700, 5100, 100]]
    assert pieces_between(there, here).tolist() == expected


def test_some_of_the_heads_are_a_piece_for_each_layer():
    there = PageSpan.packed(0, PoolShape(1, 2, 2, 10))
    here = PageSpan(5000, POOL, PageRange([1], (0, 2), (3, 5)))
    assert pieces_between(there, here).tolist() == [[0, 5130, 20], [20, 5180, 20]]


@pytest.mark.parametrize(
    "copy", [pieces.copy_pieces, pieces._copy_with_memmove], ids=["built", "plain"]
)
def test_a_piece_of_any_size_and_alignment_is_copied_exactly(copy):
    draw = np.random.default_rng(0)
    source = draw.integers(1, 256, 5000, np.uint8)
    for start, place, size in draw.integers(0, [100, 100, 4000], (300, 3)).tolist():
        target, expected = np.zeros((2, 5000), np.uint8)
        expected[place : place + size] = source[start : start + size]
        copy(np.array([[source.ctypes.data + start, target.ctypes.data + place, size]]))
        assert np.array_equal(target, expected)
