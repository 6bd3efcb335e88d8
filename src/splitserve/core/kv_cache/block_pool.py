"""One pool of KV blocks, for allocation and prefix caching alike.

A block is in use while it has references. After that it is free, and if it was published it stays
findable by its hash until the pool reuses it, least recently used first.

A *stub* is a second kind of name, for only the beginning of a block. Its owner goes on writing the
rest, so whoever finds a stub takes a copy.
"""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from splitserve.core.kv_cache.journal import CacheJournal
from splitserve.protocol.messages import CacheChanges


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._references: dict[int, int] = {}
        # Blank blocks go before untouched ones, since host memory is committed as it is written.
        self._blank: list[int] = []
        self._touched = 0
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._block_of_stub: dict[bytes, int] = {}
        self._stub_of: dict[int, bytes] = {}
        self._journal = CacheJournal(size)

    @property
    def in_use(self) -> int:
        return len(self._references)

    @property
    def free(self) -> int:
        return self.size - self.in_use

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """The blocks that hold the longest cached prefix. Takes no reference."""
        blocks = []
        for digest in hashes:
            if (block := self._block_of.get(digest)) is None:
                break
            blocks.append(block)
        return blocks

    def find_stub(self, digest: bytes) -> int | None:
        return self._block_of_stub.get(digest)

    def allocate(
        self, count: int, *, reusing: Sequence[int] = (), spare: int = 0
    ) -> list[int] | None:
        """`count` blocks that begin with `reusing`, or None if fewer than `spare` would be left."""
        fresh = count - len(reusing)
        if fresh + sum(block in self._evictable for block in reusing) + spare > self.free:
            return None
        self.retain(reusing)
        return [*reusing, *(self._take() for _ in range(fresh))]

    def retain(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if block not in self._references:
                del self._evictable[block]
            self._references[block] = self._references.get(block, 0) + 1

    def release(self, blocks: Sequence[int]) -> None:
        # The tail goes first, so it is evicted first: it is of no use without its head.
        for block in reversed(blocks):
            self._references[block] -= 1
            if self._references[block] == 0:
                del self._references[block]
                if block in self._hash_of or block in self._stub_of:
                    self._evictable[block] = None
                else:
                    self._blank.append(block)

    def publish(self, block: int, digest: bytes) -> None:
        """Make a full, finished block findable."""
        if digest not in self._block_of:
            assert block in self._references
            assert block not in self._hash_of
            self._block_of[digest] = block
            self._hash_of[block] = digest
            self._journal.record(digest, cached=True)

    def publish_stub(self, block: int, digest: bytes) -> None:
        if digest not in self._block_of_stub and block not in self._stub_of:
            self._block_of_stub[digest] = block
            self._stub_of[block] = digest

    def cache_changes(self, since: int) -> CacheChanges | None:
        return self._journal.since(since, self._block_of)

    def _take(self) -> int:
        if self._blank:
            block = self._blank.pop()
        elif self._touched < self.size:
            block = self._touched
            self._touched += 1
        else:
            block, _ = self._evictable.popitem(last=False)
            if digest := self._hash_of.pop(block, None):
                del self._block_of[digest]
                self._journal.record(digest, cached=False)
            if digest := self._stub_of.pop(block, None):
                del self._block_of_stub[digest]
        self._references[block] = 1
        return block
