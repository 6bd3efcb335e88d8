"""The one table of leases: blocks that are kept until they have been loaded.

    a hand-off:   open -> offered chunk by chunk -> complete, with the first token -> closed
    a producer:   complete at once -> claimed by hash alone -> closed
    a migration:  held while its stream decodes -> the stream stops -> closed
    a prefix:     cached blocks are pinned -> closed
    swap:         held -> closed

A complete lease holds its own references, so its blocks count against admission. That is the
back-pressure. It closes when it is released, when its request ends, or when nobody renews it.
"""

from dataclasses import dataclass, field

from splitserve.core.commands import InstanceCommand, PeerLink, Send, Warn
from splitserve.core.kv_cache.block_pool import BlockPool
from splitserve.core.kv_cache.hashing import last_hash
from splitserve.core.kv_cache.manager import blocks_in
from splitserve.core.scheduler.scheduler import Scheduler
from splitserve.core.sequence import Sequence
from splitserve.core.timeouts import Timeouts
from splitserve.core.ttl_cache import TTLCache
from splitserve.protocol.messages import Attempt, Claim, Closed, LeaseOutcome, Offer, Release
from splitserve.protocol.request import Token
from splitserve.protocol.step import BlockTables


@dataclass(slots=True)
class Lease:
    sequence: Sequence | None  # None for a cached prefix
    pool: BlockPool
    expires_at: float
    attempt: Attempt | None  # the reader's; a producer learns it from the first claim
    blocks: list[int] = field(default_factory=list)  # that it has references to
    last_hash: bytes | None = None  # that a peer must ask for
    id: int = 0
    tokens: int = 0  # that a peer gets
    is_kept: bool = False  # by a producer
    holder: PeerLink | None = None
    block_tables: BlockTables | None = None  # None until it is complete
    token: Token | None = None

    @property
    def handoff(self) -> Sequence | None:
        """The sequence that must end with it."""
        hands_off = self.sequence and self.sequence.hands_off and not self.is_kept
        return self.sequence if hands_off and self.last_hash is not None else None


class Leases:
    def __init__(
        self,
        scheduler: Scheduler,
        timeouts: Timeouts,
        incarnation: int,
        commands: list[InstanceCommand],
    ) -> None:
        self._scheduler, self._kv = scheduler, scheduler.kv
        self._lease_s = timeouts.lease_s
        self._commands = commands
        # Ids start at a random number, so no other run of this instance can confirm our leases.
        self._incarnation = self._last_id = incarnation
        self._open: dict[int, Lease] = {}  # oldest first
        self._by_attempt: dict[Attempt, Lease] = {}
        self._closed: TTLCache[Attempt, Closed] = TTLCache(timeouts.memory_s)
        self._early_claims: TTLCache[tuple[Attempt, bytes], PeerLink] = TTLCache(timeouts.lease_s)

    @property
    def num_complete(self) -> int:
        return sum(lease.block_tables is not None for lease in self._open.values())

    def complete_handoffs(self) -> list[Sequence]:
        """Oldest first."""
        return [lease.sequence for lease in self._open.values() if lease.token and lease.sequence]

    def of(self, attempt: Attempt) -> Lease | None:
        return self._by_attempt.get(attempt)

    def is_open(self, lease: Lease) -> bool:
        return lease.id in self._open

    def has_closed(self, attempt: Attempt) -> bool:
        return attempt in self._closed

    def refuse(self, sender: PeerLink, attempt: Attempt) -> None:
        """Answer a claim that has no lease."""
        closed = self._closed.get(attempt) or Closed(attempt, 0, "missing")
        self._commands.append(Send(sender, closed))

    def hold(self, lease: Lease) -> None:
        self._last_id += 1
        lease.id, self._open[self._last_id] = self._last_id, lease
        if lease.attempt:
            self._by_attempt[lease.attempt] = lease

    def open(self, sequence: Sequence, tokens: int, expires_at: float) -> None:
        """For a peer. A producer has computed the tokens already, and a hand-off has yet to."""
        is_kept = tokens <= sequence.computed
        if is_kept and self._kv.tables_to_send(sequence, tokens) is None:
            return
        digest = last_hash(self._kv.cache.hashes(sequence, tokens))
        lease = Lease(sequence, self._kv.pool, expires_at, None if is_kept else sequence.attempt)
        lease.last_hash, lease.is_kept, lease.tokens = digest, is_kept, tokens
        lease.holder = self._early_claims.get((sequence.attempt, digest))
        self.hold(lease)
        if is_kept:
            self._complete(lease)

    def advanced(self, sequence: Sequence, token: Token | None = None) -> None:
        """A hand-off's prompt has been admitted, or more of it computed. `token` completes it."""
        lease = self._by_attempt[sequence.attempt]
        if token:
            lease.token = token
            self._complete(lease)
        self._offer(lease)

    def claim(self, sender: PeerLink, claim: Claim, now: float) -> None:
        attempt = claim.attempt
        lease = self._by_attempt.get(attempt) or self._unclaimed(claim)
        if closed := self._closed.get(attempt):
            self._commands.append(Send(sender, closed))
        elif lease and lease.last_hash == claim.last_hash:
            self._by_attempt[attempt] = lease
            lease.attempt, lease.holder, lease.expires_at = attempt, sender, now + self._lease_s
            self._offer(lease)
        elif lease or claim.producer is not None:
            self._commands.append(Send(sender, Closed(attempt, 0, "missing")))
        else:
            # The claim and the request come by different ways.
            self._early_claims.put((attempt, claim.last_hash), sender, now)

    def release(self, sender: PeerLink, release: Release, now: float) -> bool:
        """Tells the reader whether the lease was live throughout, and returns the same."""
        lease = self._by_attempt.get(release.attempt)
        if lease and lease.id == release.lease:
            lease.holder = sender
            self._close(lease, "released", now)
            return True
        unknown = Closed(release.attempt, release.lease, "revoked")
        self._commands.append(Send(sender, self._closed.get(release.attempt) or unknown))
        return False

    def close(self, attempt: Attempt, outcome: LeaseOutcome, now: float) -> None:
        if lease := self._by_attempt.get(attempt):
            self._close(lease, "missing" if lease.is_kept else outcome, now)

    def link_lost(self, link: PeerLink, now: float) -> None:
        """A stream goes on, and a prefix is unpinned. A prompt waits for its reader to return."""
        for lease in list(self._open.values()):
            if lease.holder == link and not (lease.is_kept or lease.handoff):
                self._close(lease, "revoked", now)

    def drop_youngest_kept(self, now: float) -> None:
        if kept := [lease for lease in self._open.values() if lease.is_kept]:
            self._close(kept[-1], "missing", now)

    def expire(self, now: float) -> list[Sequence]:
        """Closes the leases that have expired, but returns the hand-offs, which must be revoked."""
        self._closed.forget_old(now)
        self._early_claims.forget_old(now)
        expired = [lease for lease in self._open.values() if lease.expires_at <= now]
        if kept := [lease for lease in expired if lease.is_kept]:
            text = f"dropping the KV of {len(kept)} prompts that no consumer took"
            self._commands.append(Warn(f"{text} in {self._lease_s:g} s"))
        for lease in expired:
            if not lease.handoff:
                self._close(lease, "missing" if lease.is_kept else "revoked", now)
        return [lease.handoff for lease in expired if lease.handoff]

    def _unclaimed(self, claim: Claim) -> Lease | None:
        leases = self._open.values() if claim.producer == self._incarnation else ()
        return next((e for e in leases if e.last_hash == claim.last_hash and not e.attempt), None)

    def _complete(self, lease: Lease) -> None:
        assert lease.sequence is not None
        lease.block_tables = self._kv.tables_to_send(lease.sequence, lease.tokens)
        assert lease.block_tables is not None
        lease.blocks = blocks_in(lease.block_tables)
        lease.pool.retain(lease.blocks)

    def _offer(self, lease: Lease) -> None:
        if lease.holder is None or lease.attempt is None or lease.sequence is None:
            return
        sequence, is_complete = lease.sequence, lease.block_tables is not None
        config, paged = self._kv.config, self._kv.cache.paged
        finished = min(sequence.computed, lease.tokens) // config.block_size
        if finished and not is_complete and (unwritten := self._scheduler.unwritten()):
            # Its prefix hit may have some. It makes another offer after its next step.
            hit = (block for group in paged for block in sequence.block_tables[group][:finished])
            finished *= unwritten.isdisjoint(hit)
        tables = lease.block_tables or [
            table[: finished * (group in paged)]
            for group, table in enumerate(sequence.block_tables)
        ]
        length = config.blocks_for(lease.tokens) if is_complete else finished
        offer = Offer(lease.attempt, lease.id, tables, length, is_complete, lease.token)
        self._commands.append(Send(lease.holder, offer))

    def _close(self, lease: Lease, outcome: LeaseOutcome, now: float) -> None:
        del self._open[lease.id]
        lease.pool.release(lease.blocks)
        if lease.attempt:
            del self._by_attempt[lease.attempt]
            closed = Closed(lease.attempt, lease.id, outcome)
            self._closed.put(lease.attempt, closed, now)
            if lease.holder is not None:
                self._commands.append(Send(lease.holder, closed))
