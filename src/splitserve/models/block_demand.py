"""How many blocks a sequence holds in each cache group, and so how long one a pool can serve."""

import sys
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from splitserve.config.model import DType
from splitserve.config.scheduler import SchedulerConfig
from splitserve.models.cache_groups import Partitions, StateCacheSpec


class GroupRoom(NamedTuple):
    """What one stream takes in some of a partition's groups, in tokens of room."""

    share: float  # of the partition's groups
    least: int
    most: int


# For each partition. Empty if every group keeps every position.
StreamRoom = tuple[tuple[GroupRoom, ...], ...]


def room_taken(room: StreamRoom, streams: float, tokens: float) -> float:
    """By streams that have `tokens` between them, of a pool's `num_blocks * block_size`."""
    if not room:
        return tokens
    return max(
        sum(share * min(max(tokens, streams * least), streams * most) for share, least, most in own)
        for own in room
    )


class BlockDemand:
    def __init__(
        self, partitions: Partitions, block_size: int, dtype: DType, scheduler: SchedulerConfig
    ) -> None:
        self._partitions, self._block_size = partitions, block_size
        self._groups = groups = [spec for specs in partitions for spec in specs]
        # For each group; 0 unless it holds a recurrent state.
        self.state_blocks = [
            spec.blocks(block_size, dtype) if isinstance(spec, StateCacheSpec) else 0
            for spec in groups
        ]
        self.has_state = any(self.state_blocks)
        in_flight = scheduler.max_num_batched_tokens * scheduler.max_steps_in_flight
        # Beyond a prefix hit: a window, the steps in flight, and a block for each end of them.
        self.most_own_blocks = [
            self._blocks(spec.window + in_flight) + 2 if spec.window else sys.maxsize
            for spec in groups
        ]

    def usual(self, lengths: list[int]) -> list[int]:
        """What sequences of these lengths hold in each group."""
        needed = list(map(self._blocks, lengths))
        return [
            state * len(needed) or sum([min(each, most) for each in needed])
            for state, most in zip(self.state_blocks, self.most_own_blocks, strict=True)
        ]

    def num_blocks(self, length: int, states: int = 2) -> int:
        """The smallest pool in which a sequence of this length can always run.

        It may hold the window of a prefix hit beside its own, or a snapshot beside its state.
        """
        triples = zip(self._groups, self.state_blocks, self.most_own_blocks, strict=True)
        return self.pool_for(
            states * state or min(self._blocks(length), own + self._blocks(spec.window or 0) + 1)
            for spec, state, own in triples
        )

    def pool_for(self, counts: Iterable[int]) -> int:
        """The smallest pool that has so many blocks for each group."""
        left = iter(counts)
        return max(-(-sum(islice(left, len(specs))) // len(specs)) for specs in self._partitions)

    def longest(self, num_blocks: int, limit: int) -> int:
        """The length, up to `limit`, that a pool can serve. 0 if it can serve none."""
        return bisect_right(range(1, limit + 1), num_blocks, key=self.num_blocks)

    def pool_of(self, kv_cache_tokens: int) -> int:
        """The pool that the option asks for. It always serves a request of that length."""
        return (self.num_blocks if self.has_state else self._blocks)(kv_cache_tokens)

    def kv_cache_tokens(self, num_blocks: int) -> int:
        """The largest value of that option whose pool is no larger."""
        most = num_blocks * self._block_size * len(self._groups)
        return bisect_right(range(1, most + 1), num_blocks, key=self.pool_of)

    @property
    def stream_room(self) -> StreamRoom:
        if all(spec.keeps_every_position for spec in self._groups):
            return ()
        size = self._block_size
        bounds = (
            (state * size, state * size or (spec.window + size if spec.window else sys.maxsize))
            for spec, state in zip(self._groups, self.state_blocks, strict=True)
        )
        counts = [Counter(islice(bounds, len(specs))) for specs in self._partitions]
        return tuple(
            tuple(GroupRoom(count / own.total(), *kind) for kind, count in own.items())
            for own in counts
        )

    def _blocks(self, tokens: int) -> int:
        return -(-tokens // self._block_size)
