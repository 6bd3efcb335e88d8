"""From two page ranges to the contiguous pieces that must be copied."""

import ctypes
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from splitserve.protocol.kv_pool import PoolShape
from splitserve.transport.base import PageRange, check_same_shape

Pieces = NDArray[np.int64]  # each row is a source address, a target address and a size


class PageSpan(NamedTuple):
    """Some pages, in a pool that begins at `address`."""

    address: int
    pool: PoolShape
    pages: PageRange

    @classmethod
    def packed(cls, address: int, shape: PoolShape) -> "PageSpan":
        return cls(address, shape, PageRange.whole(shape))

    @property
    def run_bytes(self) -> int:
        """How many of one block's selected bytes are contiguous."""
        shape, pool = self.pages.within(self.pool), self.pages.view_of(self.pool)
        return shape.block_bytes // (1 if shape.heads == pool.heads else shape.layers)

    def starts(self, runs_per_block: int) -> NDArray[np.int64]:
        pool, pages = self.pages.view_of(self.pool), self.pages
        layers = pages.layers[0] + np.arange(runs_per_block, dtype=np.int64)
        rows = np.array(pages.blocks, np.int64)[:, None] * pool.layers + layers
        offsets: NDArray[np.int64] = rows.ravel() * pool.heads + pages.heads[0]
        return self.address + offsets * pool.page_bytes


def pieces_between(source: PageSpan, target: PageSpan) -> Pieces:
    """Runs that are neighbours at both ends are merged."""
    run_bytes = min(source.run_bytes, target.run_bytes)
    runs_per_block = source.pages.within(source.pool).block_bytes // run_bytes
    theirs, ours = source.starts(runs_per_block), target.starts(runs_per_block)
    is_first = np.ones(len(ours), bool)
    is_first[1:] = (np.diff(theirs) != run_bytes) | (np.diff(ours) != run_bytes)
    firsts = np.flatnonzero(is_first)
    sizes = np.diff(firsts, append=len(ours)) * run_bytes
    return np.stack([theirs[firsts], ours[firsts], sizes], axis=1)


def _copy_with_memmove(pieces: Pieces) -> None:
    for source, target, size_bytes in pieces.tolist():
        ctypes.memmove(target, source, size_bytes)


try:
    from splitserve.transport import _stream_copy

    copy_pieces = _stream_copy.copy_pieces
except ImportError:  # run from a source tree that has not been built
    copy_pieces = _copy_with_memmove


def copy(source: PageSpan, target: PageSpan) -> None:
    """Both are in this process's host memory, which the caller keeps mapped."""
    check_same_shape(source.pages.within(source.pool), target.pages.within(target.pool))
    copy_pieces(pieces_between(source, target))
