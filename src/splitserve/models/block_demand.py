"""How many blocks a sequence holds in each cache group, and so how long one a pool can serve."""

import sys
from bisect import bisect_right
from itertools import islice

from splitserve.config.model import DType
from splitserve.config.scheduler import SchedulerConfig
from splitserve.models.cache_groups import Partitions, StateCacheSpec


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

    def num_blocks(self, length: int) -> int:
        """The smallest pool in which a sequence of this length can always run.

        It may hold the window of a prefix hit beside its own, or a snapshot beside its state.
        """
        triples = zip(self._groups, self.state_blocks, self.most_own_blocks, strict=True)
        most = (
            2 * state or min(self._blocks(length), own + self._blocks(spec.window or 0) + 1)
            for spec, state, own in triples
        )
        return max(-(-sum(islice(most, len(specs))) // len(specs)) for specs in self._partitions)

    def longest(self, num_blocks: int, limit: int) -> int:
        """The length, up to `limit`, that a pool can serve. 0 if it can serve none."""
        return bisect_right(range(1, limit + 1), num_blocks, key=self.num_blocks)

    def _blocks(self, tokens: int) -> int:
        return -(-tokens // self._block_size)
