"""The shape of one rank's KV memory."""

import msgspec


class PoolShape(msgspec.Struct, frozen=True):
    """Bytes laid out as `[blocks][layers][heads][page_bytes]`, so that a block is contiguous.

    A page is one KV head's keys and values for one block of tokens, laid out by the back end.
    A pool is shaped for its first cache group, and the others divide a block in their own ways.
    """

    blocks: int
    layers: int
    heads: int
    page_bytes: int

    @property
    def block_bytes(self) -> int:
        return self.layers * self.heads * self.page_bytes

    @property
    def size_bytes(self) -> int:
        return self.blocks * self.block_bytes

    @property
    def dims(self) -> tuple[int, int, int, int]:
        return self.blocks, self.layers, self.heads, self.page_bytes


class MemoryHandle(msgspec.Struct, frozen=True):
    """What lets another process on this machine map some of a GPU's memory."""

    allocation: bytes
    offset: int
