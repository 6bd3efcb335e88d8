"""A router's index of the prefixes that each instance has cached.

The index only guides routing, so a stale or mistaken entry costs speed and nothing else.
"""

from collections.abc import Iterable

from splitserve.core.kv_cache.hashing import hash_blocks, short_key
from splitserve.protocol.messages import CacheChanges

# How long a prompt that we have just sent somewhere is taken to be cached there, unconfirmed.
_ASSUMED_S = 2.0


def prefix_keys(token_ids: list[int], block_size: int, salt: bytes = b"") -> list[int]:
    """Of the blocks that a cache could supply. The last token is always computed."""
    return [short_key(digest) for digest in hash_blocks(salt, token_ids[:-1], block_size)]


class PrefixIndex:
    """Each instance is one bit of a mask, so one walk along a prompt serves them all."""

    def __init__(self) -> None:
        self._holders: dict[int, int] = {}
        self._assumed: dict[int, int] = {}
        self._assumed_before: dict[int, int] = {}
        self._rotated_at = 0.0

    def apply(self, bit: int, changes: CacheChanges) -> None:
        if changes.since is None:
            self.forget(bit)
        for key in changes.added:
            self._holders[key] = self._holders.get(key, 0) | bit
        _clear(self._holders, changes.removed, bit)

    def assume(self, bit: int, keys: list[int]) -> None:
        for key in keys:
            self._assumed[key] = self._assumed.get(key, 0) | bit

    def forget(self, bit: int) -> None:
        for table in (self._holders, self._assumed, self._assumed_before):
            _clear(table, [key for key, mask in table.items() if mask & bit], bit)

    def tick(self, now: float) -> None:
        if now - self._rotated_at >= _ASSUMED_S:
            self._assumed_before, self._assumed, self._rotated_at = self._assumed, {}, now

    def depths(self, keys: list[int]) -> dict[int, int]:
        """For each instance's bit, how many leading blocks it has. Those with none are left out."""
        tables = (self._holders.get, self._assumed.get, self._assumed_before.get)
        depths: dict[int, int] = {}
        holding = -1
        for depth, key in enumerate([*keys, -1]):
            holders = tables[0](key, 0) | tables[1](key, 0) | tables[2](key, 0)
            ended = holding & ~holders if depth else 0
            while ended:
                bit = ended & -ended
                depths[bit] = depth
                ended ^= bit
            if not (holding := holding & holders):
                break
        return depths


def _clear(table: dict[int, int], keys: Iterable[int], bit: int) -> None:
    for key in keys:
        if remaining := table.get(key, 0) & ~bit:
            table[key] = remaining
        else:
            table.pop(key, None)
