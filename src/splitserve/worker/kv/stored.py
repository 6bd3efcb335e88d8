"""One rank's share of each lookup, read and write between its host pool and a store."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress
from typing import NamedTuple, TypeVar

import numpy as np

from splitserve.backends.base import ModelSetup
from splitserve.config.parallel import Layout
from splitserve.models.cache_groups import StateCacheSpec
from splitserve.models.sharding import shard_of
from splitserve.protocol.kv_store import LookupKV, ReadKV, StoreDone, StoreEntry, WriteKV
from splitserve.transport.kv_store.base import Store, StoredObject
from splitserve.transport.memory import Bytes
from splitserve.worker.kv.stored_layouts import Piece, StoredLayouts

_T = TypeVar("_T")

_SCRATCH_BYTES = 1 << 23
# Damage seldom comes alone. For this long after some, a write checks what it would skip.
_CHECKING_S = 60.0


class _Block(NamedTuple):
    hash: bytes
    part: int  # of a recurrent state; else 0
    slot: int  # in the rank's host pool


class StoredKV:
    """Safe to call from many threads."""

    def __init__(
        self,
        setup: ModelSetup,
        store: Store,
        namespace: bytes,
        host_block: Callable[[int], Bytes],
        neighbours: Sequence[int],  # the ranks of its TP group on its machine, itself among them
    ) -> None:
        self._setup, self._store, self._host_block = setup, store, host_block
        self._cache = setup.shard.cache
        self._layouts = StoredLayouts(setup, namespace)
        self._checks_until = 0.0
        # Ranks that hold the same pages take turns to write them. Each machine has its own disk.
        caches = {n: shard_of(setup.model, setup.shard.layout, n).cache for n in neighbours}
        self._writers = [
            [rank for rank, cache in caches.items() if cache.groups[number] == group]
            for number, group in enumerate(self._cache.groups)
        ]

    def run(self, command: LookupKV | ReadKV | WriteKV) -> StoreDone:
        size_bytes, found = 0, []
        try:
            match command:
                case LookupKV():
                    found = self._lookup(command.hashes)
                case ReadKV():
                    size_bytes = self._read(command.entries)
                case WriteKV():
                    size_bytes = self._write(command.entries)
            return StoreDone(command.id, size_bytes, None, found, self._store.used_bytes())
        except OSError as error:
            return StoreDone(command.id, error=error.strerror or str(error))

    def _lookup(self, hashes: list[bytes]) -> list[bytes]:
        cache, layouts = self._cache, self._layouts.in_store(self._store)
        found = [b"\1" * len(hashes)] * sum(map(len, cache.partitions))
        first = sum(map(len, cache.partitions[: cache.partition]))
        for number, group in enumerate(cache.groups):
            has = self._find(number, [_Block(each, 0, 0) for each in hashes], layouts)
            if isinstance(group.spec, StateCacheSpec):
                parts = range(group.spec.blocks(self._setup.block_size, self._setup.dtype))
                for place in compress(range(len(hashes)), has):
                    state = [_Block(hashes[place], part, 0) for part in parts]
                    has[place] = all(self._find(number, state, layouts))
            found[first + number] = bytes(has)
        return found

    def _read(self, entries: list[StoreEntry]) -> int:
        size_bytes = lost = 0
        for group, blocks in enumerate(self._own_blocks(entries)):
            size_bytes += len(blocks) * self._own_piece(group).size_bytes
            if blocks := _without(blocks, self._store.get(self._objects(group, blocks))):
                for layout in self._layouts.in_store(self._store)[1:]:
                    blocks = _without(blocks, self._assemble(group, blocks, layout))
            lost += len(blocks)
        if lost:
            self._checks_until = time.monotonic() + _CHECKING_S
            raise OSError(f"{lost} stored block{'s were' if lost > 1 else ' was'} gone or damaged")
        return size_bytes

    def _write(self, entries: list[StoreEntry]) -> int:
        rank, objects = self._setup.shard.rank, []
        if not any(own := self._own_blocks(entries)):
            return 0
        layouts = self._layouts.in_store(self._store, announce=True)
        for group, (blocks, writers) in enumerate(zip(own, self._writers, strict=True)):
            blocks = [each for each in blocks if writers[each.hash[0] % len(writers)] == rank]
            if time.monotonic() < self._checks_until:
                self._delete_damaged(group, blocks, layouts)
            objects += self._objects(group, _without(blocks, self._find(group, blocks, layouts)))
        if objects:
            self._store.put(objects)
        return sum(each.data.nbytes for each in objects)

    def _own_blocks(self, entries: list[StoreEntry]) -> list[list[_Block]]:
        groups: list[list[_Block]] = [[] for _ in self._cache.groups]
        for entry in entries:
            if self._cache.holds(entry.blocks):
                for blocks, slots in zip(groups, self._cache.own_tables(entry.blocks), strict=True):
                    blocks += (_Block(entry.hash, *each) for each in enumerate(slots))
        return groups

    def _own_piece(self, group: int) -> Piece:
        [piece] = self._layouts.pieces(self._layouts.own, group)
        return piece

    def _objects(self, group: int, blocks: list[_Block]) -> list[StoredObject]:
        """In place, and without a block's padding."""
        piece = self._own_piece(group)
        return [
            StoredObject(piece.name(block_hash, part), self._host_block(slot)[: piece.size_bytes])
            for block_hash, part, slot in blocks
        ]

    def _find(self, group: int, blocks: list[_Block], layouts: list[Layout]) -> list[bool]:
        """Whether any one layout has stored all of our pages of each."""
        found = [False] * len(blocks)
        for layout in layouts:
            places = _without(range(len(blocks)), found)
            for piece in self._layouts.pieces(layout, group):
                if places:
                    names = [piece.name(blocks[n].hash, blocks[n].part) for n in places]
                    places = list(compress(places, self._store.contains(names, piece.size_bytes)))
            for place in places:
                found[place] = True
        return found

    def _assemble(self, group: int, blocks: list[_Block], layout: Layout) -> list[bool]:
        """Fill the blocks from another layout's objects."""
        targets = self._objects(group, blocks)
        dims, filled = self._own_piece(group).dims, [True] * len(blocks)
        for piece in self._layouts.pieces(layout, group):
            for place, data in enumerate(self._fetch(piece, blocks)):
                if data is None:
                    filled[place] = False
                else:
                    pages = data.reshape(piece.dims)[piece.theirs]
                    targets[place].data.reshape(dims)[piece.ours] = pages
        return filled

    def _delete_damaged(self, group: int, blocks: list[_Block], layouts: list[Layout]) -> None:
        for layout in layouts:
            for piece in self._layouts.pieces(layout, group):
                list(self._fetch(piece, blocks))

    def _fetch(self, piece: Piece, blocks: list[_Block]) -> Iterator[Bytes | None]:
        """Each block's object, if it is intact. That is valid until the next is asked for."""
        count = max(1, min(len(blocks), _SCRATCH_BYTES // piece.size_bytes))
        scratch = np.empty((count, piece.size_bytes), np.uint8)
        for start in range(0, len(blocks), count):
            names = (piece.name(each.hash, each.part) for each in blocks[start : start + count])
            objects = list(map(StoredObject, names, scratch))
            for each, is_intact in zip(objects, self._store.get(objects), strict=True):
                yield each.data if is_intact else None


def _without(items: Iterable[_T], marks: list[bool]) -> list[_T]:
    return [item for item, is_marked in zip(items, marks, strict=True) if not is_marked]
