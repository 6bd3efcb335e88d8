"""Serving this instance's prefix cache to its peers, by hash.

    found -> claimed, and so pinned on a lease that nothing renews -> offered -> closed

A hash covers the cache salt and every token up to its end, and the reader works it out from its own
request. So a reader can get nothing but the KV of its own tokens, under its own salt.
"""

from splitserve.core.commands import InstanceCommand, PeerLink, Send
from splitserve.core.kv_cache.hashing import hash_blocks
from splitserve.core.kv_cache.manager import blocks_in
from splitserve.core.kv_transfer.leases import Lease, Leases
from splitserve.core.scheduler.scheduler import Scheduler
from splitserve.core.timeouts import Timeouts
from splitserve.protocol.messages import Claim, FindPrefix, Offer, PrefixFound
from splitserve.protocol.step import BlockTables


class PrefixExports:
    def __init__(
        self,
        scheduler: Scheduler,
        leases: Leases,
        timeouts: Timeouts,
        commands: list[InstanceCommand],
    ) -> None:
        self._scheduler, self._kv, self._leases = scheduler, scheduler.kv, leases
        self._lease_s, self._commands = timeouts.lease_s, commands
        self._unwritten: dict[int, tuple[int, Lease]] = {}  # by id, with the steps to wait for

    def find(self, sender: PeerLink, query: FindPrefix) -> None:
        tokens = max(self._longest(query, dp_rank) for dp_rank in range(self._kv.dp))
        self._commands.append(Send(sender, PrefixFound(query.attempt, tokens)))

    def claim(self, sender: PeerLink, claim: Claim, now: float) -> None:
        lease = self._leases.of(claim.attempt)
        if lease is None and not self._leases.has_closed(claim.attempt):
            lease = self._pin(sender, claim, now)
        if lease is None:
            self._leases.refuse(sender, claim.attempt)
        elif lease.id not in self._unwritten:
            self._offer(lease)

    def step_done(self) -> None:
        for steps, lease in list(self._unwritten.values()):
            if steps <= self._scheduler.steps_done:
                del self._unwritten[lease.id]
                if self._leases.is_open(lease):
                    self._offer(lease)

    def _longest(self, query: FindPrefix, dp_rank: int) -> int:
        cache, size, hashes = self._kv.cache, self._kv.config.block_size, query.hashes
        blocks = cache.longest(hashes, dp_rank).tokens // size
        if not self._kv.has_state:
            return blocks * size
        # The state that a finished answer leaves is most often inside a block.
        offset = blocks * size - query.tail_start
        tail = query.tail[offset : offset + size - 1] if blocks and offset >= 0 else []
        for rest in range(len(tail), 0, -1):
            partial = hash_blocks(hashes[blocks - 1], tail[:rest], rest)
            is_kept = cache.snapshots.find(partial[0], dp_rank)
            if is_kept and self._tables(hashes[:blocks] + partial, blocks * size + rest, dp_rank):
                return blocks * size + rest
        ends = (n for n in range(blocks, 0, -1) if cache.snapshots.find(hashes[n - 1], dp_rank))
        return next(ends, 0) * size

    def _tables(self, hashes: list[bytes], tokens: int, dp_rank: int) -> BlockTables | None:
        """None unless all is here that the token after `tokens` needs."""
        cache = self._kv.cache
        tables = cache.find(self._kv.pool, hashes, tokens, dp_rank)
        state = cache.snapshots.find(hashes[-1], dp_rank)
        if state is None or cache.length(tables, len(hashes)) < len(hashes):
            return None
        return [table + own for table, own in zip(tables, state, strict=True)]

    def _pin(self, sender: PeerLink, claim: Claim, now: float) -> Lease | None:
        """It leaves each of our streams room to grow, as admission does."""
        assert claim.prefix is not None
        scheduler, pool, (hashes, tokens) = self._scheduler, self._kv.pool, claim.prefix
        for dp_rank in range(self._kv.dp):
            if (tables := self._tables(hashes, tokens, dp_rank)) is None:
                continue
            blocks, nothing = blocks_in(tables), [0] * len(tables)
            streams = sum([each.dp_rank == dp_rank for each in scheduler.running])
            if pool.allocate(nothing, dp_rank, reusing=blocks, spare=streams) is None:
                continue
            lease = Lease(None, pool, now + self._lease_s, claim.attempt, blocks, tokens=tokens)
            lease.holder, lease.block_tables = sender, tables
            self._leases.hold(lease)
            if not scheduler.unwritten().isdisjoint(blocks):
                self._unwritten[lease.id] = scheduler.next_step, lease
            return lease
        return None

    def _offer(self, lease: Lease) -> None:
        assert lease.attempt is not None
        assert lease.block_tables is not None
        assert lease.holder is not None
        length = self._kv.config.blocks_for(lease.tokens)
        offer = Offer(lease.attempt, lease.id, lease.block_tables, length, True, None)
        self._commands.append(Send(lease.holder, offer))
