"""How KV that one layout stored maps onto a rank of another, and which layouts a store has.

A rank stores each of its blocks whole, as an object that is named after the tokens, layers and
heads in it. Stores can't list names, so a reader works them out from the writer's layout. Writers
leave that in the first free one of a few numbered objects.
"""

from hashlib import blake2b
from typing import NamedTuple

import msgspec
import numpy as np

from splitserve.backends.base import ModelSetup
from splitserve.config.parallel import Layout
from splitserve.models.cache_groups import CacheGroup
from splitserve.models.sharding import Rectangle, can_split, reshard
from splitserve.transport.kv_store.base import NAME_BYTES, Store, StoredObject
from splitserve.transport.memory import Bytes

_MAX_LAYOUTS = 16
_LAYOUT_BYTES = 8
_ANNOUNCE_TRIES = 3


class Piece(NamedTuple):
    """One kind of object that holds pages of one of our cache groups."""

    prefix: bytes  # of what is hashed for its name
    dims: tuple[int, int, int]  # layers, heads and page bytes
    theirs: tuple[slice, slice]  # our pages among its layers and heads
    ours: tuple[slice, slice]  # and where they go in our block

    @property
    def size_bytes(self) -> int:
        return self.dims[0] * self.dims[1] * self.dims[2]

    def name(self, block_hash: bytes, index: int) -> bytes:
        """`index` counts the blocks of a recurrent state."""
        return _name(self.prefix + index.to_bytes(4) + block_hash)


class StoredLayouts:
    def __init__(self, setup: ModelSetup, namespace: bytes) -> None:
        """`namespace` covers all but the tokens that the meaning of a page depends on."""
        self._setup, self._namespace = setup, _name(namespace)
        shard = setup.shard
        # Every data-parallel group divides KV alike.
        self.own = Layout(shard.layout.tp, shard.layout.pp)
        self._rank = shard.stage * shard.layout.tp + shard.tp.rank
        self._slots = [_name(self._namespace + b"layout %d" % n) for n in range(_MAX_LAYOUTS)]
        self._pieces: dict[Layout, list[list[Piece]]] = {}

    def pieces(self, layout: Layout, group: int) -> list[Piece]:
        """Those that fill a block of our group. In our own layout, one is all of it."""
        if layout not in self._pieces:
            pieces: list[list[Piece]] = [[] for _ in self._setup.cache_groups]
            for theirs, ours in reshard(self._setup.model, layout, self.own, self._rank):
                held = theirs.shard.cache.groups[theirs.group]
                pieces[ours.group].append(
                    Piece(self._prefix(held), self._dims(held), _slices(theirs), _slices(ours))
                )
            self._pieces[layout] = pieces
        return self._pieces[layout][group]

    def in_store(self, store: Store, *, announce: bool = False) -> list[Layout]:
        """Ours first, whether or not it is there. With `announce`, it is put there."""
        listed = self._read(store)
        # Two layouts may take one slot at once, so it is read back.
        for _ in range(_ANNOUNCE_TRIES if announce else 0):
            if self.own in listed or all(listed):
                break
            data = np.array([self.own.tp, self.own.pp], "<u4").view(np.uint8)
            store.put([StoredObject(self._slots[listed.index(None)], data)])
            listed = self._read(store)
        return list(dict.fromkeys([self.own, *filter(None, listed)]))

    def _read(self, store: Store) -> list[Layout | None]:
        taken = [n for n, found in enumerate(store.contains(self._slots, _LAYOUT_BYTES)) if found]
        rows: Bytes = np.zeros((_MAX_LAYOUTS, _LAYOUT_BYTES), np.uint8)
        intact = store.get([StoredObject(self._slots[n], rows[n]) for n in taken])
        listed: list[Layout | None] = [None] * _MAX_LAYOUTS
        for slot, is_intact in zip(taken, intact, strict=True):
            sizes = rows[slot].view("<u4").tolist()
            if is_intact and all(sizes) and can_split(self._setup.model, Layout(*sizes)):
                listed[slot] = Layout(*sizes)
        return listed

    def _prefix(self, group: CacheGroup) -> bytes:
        place = msgspec.json.encode([group.layers, group.heads.start, group.heads.stop])
        return _name(self._namespace + place)

    def _dims(self, group: CacheGroup) -> tuple[int, int, int]:
        page_bytes = self._setup.block_size * group.spec.token_bytes(self._setup.dtype)
        return len(group.layers), len(group.heads), page_bytes


def _name(text: bytes) -> bytes:
    return blake2b(text, digest_size=NAME_BYTES).digest()


def _slices(part: Rectangle) -> tuple[slice, slice]:
    return slice(part.layers.start, part.layers.stop), slice(part.heads.start, part.heads.stop)
