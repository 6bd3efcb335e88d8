"""One pool of KV blocks, for allocation and prefix caching alike.

A block is in use while it has references. After that it is free, and if it was published it stays
findable by its hash until the pool reuses it, least recently used first. Each cache group has its
own hashes.
"""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from splitserve.core.kv_cache.journal import CacheJournal
from splitserve.protocol.messages import CacheChanges


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._references: dict[int, int] = {}
        # Freed blocks go before never-used ones, since host memory is committed as it is written.
        self._blank: list[int] = []
        self._touched = 0
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._block_of: dict[tuple[int, bytes], int] = {}
        self._keys_of: dict[int, list[tuple[int, bytes]]] = {}
        self._announced: dict[int, bytes] = {}
        self._journal = CacheJournal(size)

    @property
    def in_use(self) -> int:
        return len(self._references)

    @property
    def free(self) -> int:
        return self.size - self.in_use

    def find(self, hashes: Iterable[bytes], group: int = 0) -> list[int]:
        """The blocks of these hashes, up to the first that is missing. Takes no reference."""
        blocks = []
        for digest in hashes:
            if (block := self._block_of.get((group, digest))) is None:
                break
            blocks.append(block)
        return blocks

    def allocate(
        self, count: int, *, reusing: Sequence[int] = (), spare: int = 0
    ) -> list[int] | None:
        """`count` new blocks, and a reference to `reusing`. None if that leaves under `spare`."""
        if count + sum(block in self._evictable for block in reusing) + spare > self.free:
            return None
        self.retain(reusing)
        return [self._take() for _ in range(count)]

    def retain(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if block not in self._references:
                del self._evictable[block]
            self._references[block] = self._references.get(block, 0) + 1

    def release(self, blocks: Sequence[int], *, keep_cached: bool = True) -> None:
        # The tail goes first, so it is evicted first: it is of no use without its head.
        for block in reversed(blocks):
            self._references[block] -= 1
            if self._references[block] == 0:
                del self._references[block]
                if keep_cached and block in self._keys_of:
                    self._evictable[block] = None
                else:
                    self._unpublish(block)
                    self._blank.append(block)

    def publish(self, block: int, digest: bytes, group: int = 0, *, announce: bool = False) -> None:
        """Make a block findable. Routers hear of it if `announce`."""
        if (group, digest) not in self._block_of:
            assert block in self._references
            self._block_of[group, digest] = block
            self._keys_of.setdefault(block, []).append((group, digest))
            if announce:
                assert block not in self._announced
                self._announced[block] = digest
                self._journal.record(digest, cached=True)

    def cache_changes(self, since: int) -> CacheChanges | None:
        return self._journal.since(since, self._announced.values())

    def _take(self) -> int:
        if self._blank:
            block = self._blank.pop()
        elif self._touched < self.size:
            block = self._touched
            self._touched += 1
        else:  # evict the least recently used
            block, _ = self._evictable.popitem(last=False)
            self._unpublish(block)
        self._references[block] = 1
        return block

    def _unpublish(self, block: int) -> None:
        for key in self._keys_of.pop(block, ()):
            del self._block_of[key]
        if digest := self._announced.pop(block, None):
            self._journal.record(digest, cached=False)
