"""Allocation, prefix lookup and release for all of a model's cache groups, out of one pool.

    allocate -> (load what is missing) -> mark_computed and grow, step by step -> take_blocks

A sequence has a block table for each group. Admission gives it room for all its known tokens, so
only decoding can run out of blocks. A group with a sliding window needs less: it releases the
blocks that leave the window, and a long prompt replaces each with a new one as it goes.

All of a sequence's blocks are in one data-parallel group, and only that group's cache serves it.
"""

from itertools import repeat, zip_longest

from splitserve.config.cache import CacheConfig
from splitserve.config.scheduler import SchedulerConfig
from splitserve.core.kv_cache.block_pool import BlockPool
from splitserve.core.kv_cache.hashing import hash_blocks, last_hash
from splitserve.core.sequence import Sequence
from splitserve.models.cache_groups import Partitions
from splitserve.protocol.step import NULL_BLOCK, BlockTables, StepPlan


def blocks_in(tables: BlockTables) -> list[int]:
    """By position, so that releasing them evicts the tails of all groups before any head."""
    columns = zip_longest(*tables, fillvalue=NULL_BLOCK)
    return [block for column in columns for block in column if block != NULL_BLOCK]


class KVCacheManager:
    def __init__(
        self, config: CacheConfig, partitions: Partitions, scheduler: SchedulerConfig
    ) -> None:
        assert config.num_blocks is not None
        self.config, self.groups = config, [spec for specs in partitions for spec in specs]
        self.dp = scheduler.data_parallel_size
        self.pool = BlockPool(config.num_blocks, partitions, self.dp)
        self.swap = BlockPool(config.swap_blocks, partitions, self.dp, keeps_cached=False)
        self._block_size = config.block_size
        in_flight = scheduler.max_num_batched_tokens * scheduler.max_steps_in_flight
        # A window, the steps in flight, and a block for each end that is not on a boundary.
        self._most_own_blocks = [
            config.blocks_for(spec.window + in_flight) + 2 if spec.window else config.num_blocks
            for spec in self.groups
        ]

    def blocks_for(self, lengths: list[int]) -> int:
        """The most that sequences of these lengths hold, in all groups together."""
        needed = [-(-length // self._block_size) for length in lengths]
        return self.pool.total(sum(map(min, needed, repeat(n))) for n in self._most_own_blocks)

    def can_ever_hold(self, tokens: int) -> bool:
        return self.config.blocks_for(tokens) * len(self.groups) <= self.pool.size // self.dp

    def cached_tokens(self, sequence: Sequence, dp_rank: int | None = None) -> int:
        """That the prefix cache could supply now, by default in the best data-parallel group."""
        groups = range(self.dp) if dp_rank is None else [dp_rank]
        hits = [self._lookup(sequence, len(sequence.tokens) - 1, each)[0] for each in groups]
        return max(map(len, hits)) * self._block_size

    def allocate(
        self, sequence: Sequence, length: int, streams: int, dp_rank: int = 0
    ) -> int | None:
        """Give it blocks for `length` tokens, and return how many tokens the cache supplied.

        None if that would not leave `streams` other sequences room to grow by a block.
        """
        # The last token is computed for its logits, and so is any that has yet to be scored.
        reusable = len(sequence.prompt_logprobs) if sequence.is_scoring else length - 1
        cached = self._lookup(sequence, reusable, dp_rank)
        tokens = len(cached[0]) * self._block_size
        partial = self._find_partial_blocks(sequence, tokens, reusable, dp_rank)
        if partial and self._assign(sequence, length, streams, dp_rank, cached, partial):
            return len(sequence.request.prompt) - 1
        return tokens if self._assign(sequence, length, streams, dp_rank, cached, []) else None

    def grow(self, sequence: Sequence) -> bool:
        """Room for one more block of tokens. False if the pool has none."""
        if (blocks := self.pool.allocate([1] * len(self.groups), sequence.dp_rank)) is None:
            return False
        tables = zip(sequence.block_tables, blocks, strict=True)
        self._set_tables(sequence, [table + new for table, new in tables])
        return True

    def mark_computed(self, sequence: Sequence) -> None:
        """Publish the blocks that it has filled, and release those that have left a window."""
        prompt_length = len(sequence.request.prompt)
        if not sequence.is_prompt_computed and sequence.computed >= prompt_length:
            sequence.is_prompt_computed = True
            if digest := self._partial_key(sequence):
                for group, table in enumerate(sequence.block_tables):
                    if (last := table[(prompt_length - 1) // self._block_size]) != NULL_BLOCK:
                        self.pool.publish(last, digest, group)
        keys = self._shared_keys(sequence, sequence.computed - sequence.computed % self._block_size)
        firsts, tables = self.first_blocks(sequence.computed - 1), []
        for group, (table, first) in enumerate(zip(sequence.block_tables, firsts, strict=True)):
            announce = group == 0 and self.config.enable_prefix_caching
            # A block that it must replace is not shared yet, or releasing it would free nothing.
            is_short = len(table) * self._block_size < len(sequence.tokens)
            end = min(first, len(keys)) if is_short else len(keys)
            for index in range(sequence.published[group], end):
                self.pool.publish(table[index], keys[index], group, announce=announce)
            sequence.published[group] = max(sequence.published[group], end)
            tables.append(self._slide(sequence, group, first))
        self._set_tables(sequence, tables)

    def take_blocks(self, sequence: Sequence) -> list[int]:
        """Take all that it holds. Release the result once no step can touch it."""
        blocks = blocks_in(sequence.block_tables)
        sequence.block_tables, sequence.capacity = [], 0
        return blocks

    def copy_partial_blocks(self, sequence: Sequence, plan: StepPlan) -> list[int]:
        """Add the copies that a newly admitted sequence needs. Release the result after them."""
        partial, sequence.partial_blocks = sequence.partial_blocks, []
        for block, table in zip(partial, sequence.block_tables, strict=False):
            plan.copies.append((block, table[sequence.cached_blocks]))
        return partial

    def hashes(self, sequence: Sequence, tokens: int) -> list[bytes]:
        """Of the blocks of its first `tokens`, with a partial last one. Every instance agrees."""
        size, known, salt = self._block_size, sequence.block_hashes, sequence.request.cache_salt
        full, rest = divmod(tokens, size)
        unhashed = sequence.tokens[len(known) * size : tokens]
        known += hash_blocks(last_hash(known) or salt, unhashed, size)
        hashes, tail = known[:full], sequence.tokens[tokens - rest : tokens]
        return hashes + hash_blocks(last_hash(hashes) or salt, tail, rest) if rest else hashes

    def keys(self, sequence: Sequence, hashes: list[bytes]) -> list[bytes]:
        """In a pool. With prefix caching off, only the choices of one prompt share any."""
        if self.config.enable_prefix_caching:
            return hashes
        parent_id = sequence.request.parent_id
        owner = f"sequence {sequence.id}" if parent_id is None else f"choices {parent_id}"
        return [digest + owner.encode() for digest in hashes]

    def first_blocks(self, position: int) -> list[int]:
        """For each group, the first that any token of `position`'s block attends to."""
        size = self._block_size  # hits begin at blocks
        return [spec.first_visible(position - position % size) // size for spec in self.groups]

    def find(self, pool: BlockPool, keys: list[bytes], position: int, dp_rank: int) -> BlockTables:
        """What a token at `position` would read of them, up to the first that a group lacks."""
        firsts = enumerate(self.first_blocks(position))
        return [
            [NULL_BLOCK] * first + pool.find(keys[first:], group, dp_rank)
            for group, first in firsts
        ]

    def _lookup(self, sequence: Sequence, tokens: int, dp_rank: int) -> BlockTables:
        """The longest cached prefix of its first `tokens` that every group can go on from."""
        keys = self._shared_keys(sequence, tokens - tokens % self._block_size)
        while True:
            tables = self.find(self.pool, keys, len(keys) * self._block_size, dp_rank)
            if (end := min(map(len, tables))) == len(keys):
                return tables
            keys = keys[:end]  # any longer prefix needs the block that is missing

    def _find_partial_blocks(
        self, sequence: Sequence, cached: int, reusable: int, dp_rank: int
    ) -> list[int]:
        """The prompt's last block in each group, if another of its choices has computed it.

        That choice goes on writing the rest of the block, so this one takes a copy.
        """
        end = len(sequence.request.prompt) - 1
        if (
            not cached < end <= min(reusable, cached + self._block_size - 1)
            or sequence.loads_kv
            or not (digest := self._partial_key(sequence))
        ):
            return []
        found = [self.pool.find([digest], group, dp_rank) for group in range(len(self.groups))]
        return blocks_in(found) if all(found) else []

    def _assign(
        self,
        sequence: Sequence,
        length: int,
        streams: int,
        dp_rank: int,
        cached: BlockTables,
        partial: list[int],
    ) -> bool:
        hit = len(cached[0])
        resumes_at = len(sequence.tokens) - 1 if sequence.needs_remote_kv else sequence.computed
        tables, counts = [], []
        for group, first in enumerate(self.first_blocks(resumes_at)):
            tables.append([NULL_BLOCK] * first + cached[group][first:])
            counts.append(self._table_length(group, len(tables[-1]), length) - len(tables[-1]))
        reusing = blocks_in(tables) + partial
        if (blocks := self.pool.allocate(counts, dp_rank, reusing=reusing, spare=streams)) is None:
            return False
        sequence.dp_rank, sequence.cached_blocks, sequence.partial_blocks = dp_rank, hit, partial
        sequence.published = [len(table) for table in tables]
        self._set_tables(sequence, [old + new for old, new in zip(tables, blocks, strict=True)])
        return True

    def _slide(self, sequence: Sequence, group: int, first: int) -> list[int]:
        """Release the blocks before index `first`, and take as many as the prompt now needs."""
        table = sequence.block_tables[group]
        if not first or table[first - 1] == NULL_BLOCK:
            return table
        # The oldest is evicted first, since a hit needs only the window before it.
        self.pool.release(table[table.count(NULL_BLOCK) : first][::-1])
        # No more than it has just freed.
        count = self._table_length(group, first, len(sequence.tokens)) - len(table)
        return [NULL_BLOCK] * first + table[first:] + self.pool.take(group, count, sequence.dp_rank)

    def _table_length(self, group: int, start: int, length: int) -> int:
        """For a sequence of `length` tokens whose own blocks begin at index `start`."""
        return min(self.config.blocks_for(length), start + self._most_own_blocks[group])

    def _set_tables(self, sequence: Sequence, tables: BlockTables) -> None:
        """Tables are replaced and never changed, since plans in flight share them."""
        sequence.block_tables = tables
        sequence.capacity = min(map(len, tables)) * self._block_size

    def _shared_keys(self, sequence: Sequence, tokens: int) -> list[bytes]:
        """None at all if no other sequence could use its blocks."""
        is_shared = self.config.enable_prefix_caching or sequence.request.parent_id is not None
        return self.keys(sequence, self.hashes(sequence, tokens)) if is_shared else []

    def _partial_key(self, sequence: Sequence) -> bytes | None:
        """Of the prompt's tokens past its full blocks, leaving out the last, as any hit does."""
        tokens = len(sequence.request.prompt) - 1
        is_needed = sequence.request.parent_id is not None and tokens % self._block_size
        return self._shared_keys(sequence, tokens)[-1] if is_needed else None
