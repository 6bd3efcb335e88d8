"""The part of a KV pool that timed steps range over, and their block tables."""

import itertools
from bisect import bisect_right

from splitserve.core.kv_cache.block_pool import BlockPool
from splitserve.models.footprint import cache_bytes, kv_token_bytes
from splitserve.models.sharding import shard_of
from splitserve.protocol.launch import InstanceConfig
from splitserve.protocol.step import BlockTables

MOST_POSITIONS = {"cpu": 2048, "cuda": 8192}  # of one sequence in a timed step
MOST_STREAMS = {"cpu": 96, "cuda": 256}
_MOST_KV_TOKENS = {"cpu": 24 << 10, "cuda": 512 << 10}
_CPU_POOL_BYTES = 512 << 20  # for KV, and as much again for recurrent states
_FEWEST_STATES = 8


def profiled_blocks(config: InstanceConfig) -> int:
    """The pool that the timed steps would like."""
    return config.block_demand.pool_for(_counts(config, *_wanted(config)))


class ProfiledPool:
    """Blocks are used round-robin, so that they are as cold as in a real server.

    Each stays in one cache group, where its bytes are numbers of the right type.
    """

    def __init__(self, config: InstanceConfig, num_blocks: int) -> None:
        demand, (blocks, states) = config.block_demand, _wanted(config)
        self._state_blocks = demand.state_blocks
        # A step can't give two chunks one state, so this is also the most chunks.
        self.states = max(1, min(states, states * num_blocks // profiled_blocks(config)))
        # Of each group that holds positions.
        self.blocks = bisect_right(
            range(1, blocks + 1),
            num_blocks,
            key=lambda count: demand.pool_for(_counts(config, count, self.states)),
        )
        pool = BlockPool(num_blocks, shard_of(config.model.spec, config.layout, 0).cache.partitions)
        counts = _counts(config, self.blocks, self.states)
        self.tables = [pool.take(group, count) for group, count in enumerate(counts)]
        self._next = list(map(itertools.cycle, self.tables))

    @property
    def most_chunks(self) -> int:
        return min(self.blocks, self.states) if any(self._state_blocks) else self.blocks

    def sequence(self, blocks: int) -> BlockTables:
        """For one whose positions fill so many."""
        return self.take([state or blocks for state in self._state_blocks])

    def take(self, counts: list[int]) -> BlockTables:
        return [list(itertools.islice(*each)) for each in zip(self._next, counts, strict=True)]


def _wanted(config: InstanceConfig) -> tuple[int, int]:
    """Blocks of positions, and recurrent states."""
    spec, dtype = config.model.spec, config.dtype
    tokens, states = _MOST_KV_TOKENS[config.device], MOST_STREAMS[config.device]
    if config.device == "cpu":
        affordable = _CPU_POOL_BYTES // kv_token_bytes(spec, dtype)
        tokens = min(tokens, max(affordable, 2 * MOST_POSITIONS["cpu"]))
        state_bytes = max(1, int(cache_bytes(spec, dtype, 0)))
        states = min(states, max(_CPU_POOL_BYTES // state_bytes, _FEWEST_STATES))
    return config.cache.blocks_for(tokens), states


def _counts(config: InstanceConfig, blocks: int, states: int) -> list[int]:
    return [state * states or blocks for state in config.block_demand.state_blocks]
