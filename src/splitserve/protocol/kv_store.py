"""How an instance's core has its ranks move KV between tiers, beside the steps.

    pool  <- CopyKV ->  host pool  <- WriteKV, ReadKV ->  a store

A store never touches the pool, so a stuck one holds only blocks of the host pool. Every rank gets
each command and answers it exactly once, however late, when it will touch those blocks no more.
"""

import msgspec

from splitserve.config.kv_store import StoreName


class StoreEntry(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One kind of cache, for the block of tokens that `hash` names.

    Each cache group with that `CacheSpec` has one block here, and the other groups none. A
    recurrent state has all the blocks of its snapshot at the end of those tokens.
    """

    hash: bytes  # covers every token so far, and the tenant's salt
    blocks: list[list[int]]  # of the host pool, for each cache group


class CopyKV(msgspec.Struct, frozen=True, tag=True, array_like=True):
    """Between the pool and the host pool. It waits for no store and no step.

    A step may overwrite a block on its way to the host. The core then discards the copy.
    """

    id: int
    to_host: bool
    pairs: list[tuple[int, int]]  # (from block, to block)


class LookupKV(msgspec.Struct, frozen=True, tag=True, array_like=True):
    """Ask what a store has of one prefix. That counts as a use, of the first block last."""

    id: int
    store: StoreName
    hashes: list[bytes]


class ReadKV(msgspec.Struct, frozen=True, tag=True, array_like=True):
    """It fails as a whole if any entry is missing or damaged. A damaged one is deleted."""

    id: int
    store: StoreName
    entries: list[StoreEntry]


class WriteKV(msgspec.Struct, frozen=True, tag=True, array_like=True):
    """What the store has already is not written again."""

    id: int
    store: StoreName
    entries: list[StoreEntry]


class StoreDone(msgspec.Struct, frozen=True, tag=True, array_like=True):
    """A rank's answer to any of those commands."""

    id: int
    size_bytes: int = 0  # that it moved
    error: str | None = None
    # Of a lookup: for each cache group of the instance, a byte for each hash. It is 0 if the store
    # lacks any page that this rank needs, and so 1 throughout for another rank's group.
    found: list[bytes] = []
    used_bytes: int | None = None  # of the whole store, if it knows


StoreCommand = CopyKV | LookupKV | ReadKV | WriteKV


def merge_answers(shares: list[StoreDone]) -> StoreDone:
    """The instance's answer, from every rank's. A block is whole only if each rank's part is."""
    error = next((share.error for share in shares if share.error is not None), None)
    groups = zip(*(share.found for share in shares), strict=True) if error is None else ()
    found = [bytes(map(all, zip(*group, strict=True))) for group in groups]
    used = [share.used_bytes for share in shares if share.used_bytes is not None]
    size_bytes = sum(share.size_bytes for share in shares)
    return StoreDone(shares[0].id, size_bytes, error, found, max(used, default=None))
