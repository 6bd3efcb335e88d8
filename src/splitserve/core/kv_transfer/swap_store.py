"""The host pool, as a `KVStore` for preempted sequences.

Its copies go with the steps, in order, so that the blocks it frees can be counted on. What the RAM
tier has written already is only put on lease.
"""

import math
from itertools import chain

from splitserve.core.kv_cache.manager import blocks_in
from splitserve.core.kv_transfer.leases import Lease, Leases
from splitserve.core.kv_transfer.loader import KVLoader, Load
from splitserve.core.scheduler.scheduler import Scheduler
from splitserve.core.sequence import Sequence
from splitserve.protocol.messages import Offer
from splitserve.protocol.step import NULL_BLOCK, BlockTables, StepPlan


class SwapStore:
    def __init__(self, scheduler: Scheduler, loader: KVLoader, leases: Leases) -> None:
        self._scheduler, self._kv = scheduler, scheduler.kv
        self._loader, self._leases = loader, leases
        self._copies: list[tuple[int, int]] = []  # each with the number of its step

    def save(self, sequence: Sequence, tokens: int) -> bool:
        """Put its first `tokens` on lease, sharing blocks that are here. False: no room."""
        swap, cache, config = self._kv.host, self._kv.cache, self._kv.config
        if not (config.swap_blocks or config.ram_blocks):
            return False
        keys = cache.keys(sequence, cache.hashes(sequence, tokens))
        shared: list[int] = []
        new: list[dict[int, bytes]] = []  # for each group, the others by their place in its table
        for group, first in enumerate(cache.first_blocks(tokens)):
            names = keys if group in cache.paged else list(cache.snapshots.keys(keys[-1], group))
            wanted = dict(enumerate(names[first:], first))
            found = {i: swap.find([key], group, sequence.dp_rank) for i, key in wanted.items()}
            shared += chain(*found.values())
            new.append({index: key for index, key in wanted.items() if not found[index]})
        if (blocks := swap.allocate(list(map(len, new)), sequence.dp_rank, reusing=shared)) is None:
            return False
        for group, table in enumerate(sequence.block_tables):
            for (index, key), block in zip(new[group].items(), blocks[group], strict=True):
                is_first = group == 0 and group in cache.paged and "ram" in config.tiers
                announce = is_first and index < tokens // config.block_size
                swap.publish(block, key, group, announce=announce)
                self._scheduler.swap_out.append((table[index], block))
        swap.retain(blocks_in(blocks))  # until they are written, even if the sequence ends
        self._kv.swapping_out.update(blocks_in(blocks))
        held = shared + blocks_in(blocks)
        self._leases.hold(Lease(sequence, swap, math.inf, sequence.attempt, held))
        self._loader.open(sequence, self, tokens)
        return True

    def lookup(self, load: Load, now: float) -> Offer:
        swap, cache, dp_rank = self._kv.host, self._kv.cache, load.sequence.dp_rank
        keys = cache.keys(load.sequence, load.hashes)
        tables = cache.find(swap, keys, load.tokens, dp_rank)
        length = 0
        if state := cache.snapshots.find(keys[-1], dp_rank, swap):
            length = cache.length(tables, len(keys))
            tables = [table + own for table, own in zip(tables, state, strict=True)]
        return Offer(load.sequence.attempt, 0, tables, length, is_complete=True, token=None)

    def load(self, load: Load, copy: int, theirs: BlockTables, ours: BlockTables) -> None:
        for tables in zip(theirs, ours, strict=True):
            pairs = zip(*tables, strict=False)
            self._scheduler.swap_in += (pair for pair in pairs if pair[1] != NULL_BLOCK)
        self._copies.append((copy, self._scheduler.next_step))

    def release(self, load: Load, error: str | None, now: float) -> None:
        self._leases.close(load.sequence.attempt, "released", now)
        self._loader.end(load, is_loaded=error is None)

    def step_done(self, plan: StepPlan, now: float) -> None:
        if written := [block for _, block in plan.swap_out]:
            self._kv.swapping_out.difference_update(written)
            self._kv.host.release(written)
        while self._copies and self._copies[0][1] < self._scheduler.steps_done:
            self._loader.copy_done(self._copies.pop(0)[0], None, now)
