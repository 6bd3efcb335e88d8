"""From two windows to the contiguous pieces that must be copied."""

import ctypes
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from splitserve.protocol.kv_pool import PoolShape
from splitserve.transport.base import PageRange, check_same_shape

Pieces = NDArray[np.int64]  # each row is a source address, a target address and a size


class Place(NamedTuple):
    """A window, in a pool that begins at `address`."""

    address: int
    pool: PoolShape
    window: PageRange

    @classmethod
    def packed(cls, address: int, shape: PoolShape) -> "Place":
        return cls(address, shape, PageRange.whole(shape))

    @property
    def run_bytes(self) -> int:
        """How much of one block's share lies together."""
        shape = self.window.within(self.pool)
        return shape.block_bytes // (1 if shape.heads == self.pool.heads else shape.layers)

    def starts(self, runs_per_block: int) -> NDArray[np.int64]:
        pool, window = self.pool, self.window
        layers = window.layers[0] + np.arange(runs_per_block, dtype=np.int64)
        rows = np.array(window.blocks, np.int64)[:, None] * pool.layers + layers
        cells: NDArray[np.int64] = rows.ravel() * pool.heads + window.heads[0]
        return self.address + cells * pool.page_bytes


def pieces_between(source: Place, target: Place) -> Pieces:
    """Runs that are neighbours at both ends are merged."""
    run_bytes = min(source.run_bytes, target.run_bytes)
    runs_per_block = source.window.within(source.pool).block_bytes // run_bytes
    theirs, ours = source.starts(runs_per_block), target.starts(runs_per_block)
    is_first = np.ones(len(ours), bool)
    is_first[1:] = (np.diff(theirs) != run_bytes) | (np.diff(ours) != run_bytes)
    firsts = np.flatnonzero(is_first)
    sizes = np.diff(firsts, append=len(ours)) * run_bytes
    return np.stack([theirs[firsts], ours[firsts], sizes], axis=1)


def _copy_plainly(pieces: Pieces) -> None:
    for source, target, size_bytes in pieces.tolist():
        ctypes.memmove(target, source, size_bytes)


try:
    from splitserve.transport import _stream_copy

    copy_pieces = _stream_copy.copy_pieces
except ImportError:  # run from a source tree that has not been built
    copy_pieces = _copy_plainly


def copy(source: Place, target: Place) -> None:
    """Both are in this process's host memory, which the caller keeps mapped."""
    check_same_shape(source.window.within(source.pool), target.window.within(target.pool))
    copy_pieces(pieces_between(source, target))
