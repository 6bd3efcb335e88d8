"""The prefill side of a hand-off: a prompt's blocks, kept until the decode instance has them.

    open -> admitted -> offered chunk by chunk -> complete, with the first token -> closed

A lease holds its own references, so its blocks count against admission. That is the back-pressure.
It closes when it is released, when its request ends, or when nobody has renewed it for a while.
"""

from dataclasses import dataclass, field

from splitserve.core.commands import InstanceCommand, PeerLink, Send
from splitserve.core.kv_cache.block_pool import BlockPool
from splitserve.core.scheduler.sequence import Sequence
from splitserve.core.timeouts import Limits, Timeouts
from splitserve.core.ttl_cache import TTLCache
from splitserve.protocol.messages import Attempt, Closed, LeaseOutcome, Offer, Queued, Release
from splitserve.protocol.request import Token


@dataclass(slots=True)
class _Lease:
    id: int
    sequence: Sequence
    expires_at: float
    holder: PeerLink | None
    blocks: list[int] = field(default_factory=list)
    token: Token | None = None


class Leases:
    def __init__(
        self,
        pool: BlockPool,
        limits: Limits,
        timeouts: Timeouts,
        incarnation: int,
        commands: list[InstanceCommand],
    ) -> None:
        self._pool = pool
        self._limits = limits
        self._timeouts = timeouts
        self._commands = commands
        # Ids start at a random number, so no other run of this instance can confirm our leases.
        self._next_id = incarnation
        self._open: dict[Attempt, _Lease] = {}  # oldest first
        self._closed: TTLCache[Attempt, Closed] = TTLCache(timeouts.memory_s)
        self._early_claims: TTLCache[Attempt, PeerLink] = TTLCache(timeouts.lease_s)

    @property
    def complete(self) -> list[Sequence]:
        """Prompts that only wait to be fetched, oldest first."""
        return [lease.sequence for lease in self._open.values() if lease.token]

    def open(self, sequence: Sequence, now: float) -> None:
        self._next_id += 1
        holder = self._early_claims.get(sequence.attempt)
        expires_at = now + self._timeouts.lease_s
        self._open[sequence.attempt] = _Lease(self._next_id, sequence, expires_at, holder)

    def admitted(self, sequence: Sequence) -> None:
        lease = self._open[sequence.attempt]
        lease.blocks = sequence.blocks.copy()
        self._pool.retain(lease.blocks)
        self._offer(lease)

    def advanced(self, sequence: Sequence, token: Token | None) -> None:
        lease = self._open[sequence.attempt]
        lease.token = token
        self._offer(lease)

    def claim(self, sender: PeerLink, attempt: Attempt, now: float) -> None:
        if lease := self._open.get(attempt):
            lease.holder, lease.expires_at = sender, now + self._timeouts.lease_s
            self._offer(lease)
        elif closed := self._closed.get(attempt):
            self._commands.append(Send(sender, closed))
        else:
            # The claim and the request come by different ways.
            self._early_claims.put(attempt, sender, now)

    def release(self, sender: PeerLink, release: Release) -> bool:
        """Whether the lease is live, and should now close as released. Answers if it is not."""
        lease = self._open.get(release.attempt)
        if lease and lease.id == release.lease:
            lease.holder = sender
            return True
        unknown = Closed(release.attempt, release.lease, "revoked")
        self._commands.append(Send(sender, self._closed.get(release.attempt) or unknown))
        return False

    def close(self, attempt: Attempt, outcome: LeaseOutcome, now: float) -> None:
        lease = self._open.pop(attempt)
        self._pool.release(lease.blocks)
        closed = Closed(attempt, lease.id, outcome)
        self._closed.put(attempt, closed, now)
        if lease.holder is not None:
            self._commands.append(Send(lease.holder, closed))

    def expired(self, now: float) -> list[Sequence]:
        self._closed.forget_old(now)
        self._early_claims.forget_old(now)
        return [lease.sequence for lease in self._open.values() if lease.expires_at <= now]

    def _offer(self, lease: _Lease) -> None:
        if lease.holder is None:
            return
        attempt = lease.sequence.attempt
        if not lease.blocks:
            self._commands.append(Send(lease.holder, Queued(attempt)))
            return
        finished = lease.sequence.computed // self._limits.block_size
        blocks = lease.blocks if lease.token else lease.blocks[:finished]
        self._commands.append(Send(lease.holder, Offer(attempt, lease.id, blocks, lease.token)))
