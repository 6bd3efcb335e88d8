"""The interface that every transport implements."""

from collections.abc import Iterator
from concurrent.futures import Future
from typing import Protocol

import msgspec
from msgspec.structs import replace

from splitserve.errors import PeerError
from splitserve.protocol.kv_pool import PoolShape


class PageRange(msgspec.Struct, frozen=True, array_like=True):
    """The same rectangle of (layers x heads) in each of some blocks. Bounds are half-open."""

    blocks: list[int]
    layers: tuple[int, int]
    heads: tuple[int, int]
    # The layers, heads and page size into which a cache group divides a block. None: the pool's.
    view: tuple[int, int, int] | None = None

    @classmethod
    def whole(cls, pool: PoolShape, blocks: list[int] | None = None) -> "PageRange":
        blocks = list(range(pool.blocks)) if blocks is None else blocks
        return cls(blocks, (0, pool.layers), (0, pool.heads))

    def batches(self, size: int) -> Iterator["PageRange"]:
        for start in range(0, len(self.blocks), size):
            yield replace(self, blocks=self.blocks[start : start + size])

    @property
    def rectangle(self) -> tuple[slice, slice]:
        return slice(*self.layers), slice(*self.heads)

    def view_of(self, pool: PoolShape) -> PoolShape:
        return PoolShape(pool.blocks, *self.view) if self.view else pool

    def within(self, pool: PoolShape) -> PoolShape:
        """The shape of what it selects. Raises if any of that is outside the pool."""
        block_bytes, pool = pool.block_bytes, self.view_of(pool)
        if not (
            pool.block_bytes == block_bytes
            and 0 <= self.layers[0] < self.layers[1] <= pool.layers
            and 0 <= self.heads[0] < self.heads[1] <= pool.heads
            and all(0 <= block < pool.blocks for block in self.blocks)
        ):
            raise PeerError("the blocks asked for are outside the KV pool")
        layers, heads = self.layers[1] - self.layers[0], self.heads[1] - self.heads[0]
        return PoolShape(len(self.blocks), layers, heads, pool.page_bytes)


class Region(msgspec.Struct, frozen=True, array_like=True):
    address: int
    size_bytes: int
    gpu: int | None  # None: host memory


class UnsettledError(PeerError):
    """A pull has failed, and its library may write to the target until `settled` is done."""

    def __init__(self, message: str, settled: Future[None]) -> None:
        super().__init__(message)
        self.settled = settled


def check_same_shape(source: PoolShape, target: PoolShape) -> None:
    if source != target:
        raise PeerError(f"the source's KV is shaped {source.dims}, and ours {target.dims}")


class Pool(Protocol):
    """KV memory, wherever it is, as bytes in host memory: the range's pages, in order."""

    shape: PoolShape

    def read(self, pages: PageRange) -> Iterator[memoryview]:
        """Each piece is valid until the next is asked for."""

    def write(self, pages: PageRange) -> Iterator[memoryview]:
        """Pieces to fill. Each is in the pool by the time that the next is given."""


class Transport(Protocol):
    """Made as `Transport(pool, network)`. Serves reads of that pool, and reads into it."""

    @property
    def address(self) -> str | None:
        """What a peer gives to `pull`. None if this pool can't be read this way."""

    def pull(self, address: str, source: PageRange, target: PageRange, timeout_s: float) -> None:
        """Copy a peer's pages into ours, or raise `PeerError`. Safe to call from many threads.

        Once it has returned or raised, nothing more is written, but see `UnsettledError`.
        """

    def close(self) -> None: ...
