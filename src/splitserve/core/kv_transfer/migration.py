"""Live migration: a hand-off whose source goes on decoding until the target has nearly caught up.

    claim -> offered block by block, and pulled -> asked to stop -> its steps in flight end
    -> the rest is offered, with any recurrent state -> released -> it decodes at the target

Only the release moves the stream. Until then it is the source's, and goes on there if the lease
closes for any other reason. The target has an attempt of its own, which names the lease.

The lease holds no references, since the stream does. So it closes if the stream is preempted, and a
block that leaves a window may be reused under a pull. The target drops the same blocks unread.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from splitserve.core.commands import InstanceCommand, PeerLink, Send, Warn
from splitserve.core.kv_cache.hashing import last_hash
from splitserve.core.kv_transfer.leases import Lease, Leases
from splitserve.core.kv_transfer.loader import KVLoader, Load
from splitserve.core.kv_transfer.transfer import Failure, Transfer
from splitserve.core.scheduler.scheduler import Scheduler
from splitserve.core.sequence import Sequence, SequenceStatus
from splitserve.core.timeouts import Timeouts
from splitserve.protocol.instance_info import InstanceInfo
from splitserve.protocol.messages import Attempt, Claim, Migrated, Offer, Release, StreamClaim
from splitserve.protocol.step import NULL_BLOCK

_MOST_LIVE_PULLS = 4  # a link that has not caught up by then never will


class IncomingMigration(Transfer):
    """As in a hand-off, its sequence has only the tokens whose KV comes, until that is here."""

    def __init__(
        self,
        load: Load,
        source: InstanceInfo,
        stream: Attempt,
        now: float,
        scheduler: Scheduler,
        loader: KVLoader,
        give_up: Callable[[Sequence, float], None],
        commands: list[InstanceCommand],
    ) -> None:
        super().__init__(load.sequence.attempt, load, source, now)
        self._scheduler, self._kv, self._loader = scheduler, scheduler.kv, loader
        self._give_up, self._commands = give_up, commands
        self._stream, self._tokens, self._last_hash = stream, load.tokens, last_hash(load.hashes)
        self._pulls = 0

    def claim(self, token_s: float, now: float) -> Claim:
        stream = StreamClaim(self._stream, self._tokens, self.sequence.is_stopped)
        return Claim(self.attempt, self._last_hash, stream=stream)

    def accept(self, offer: Offer, now: float) -> Failure | None:
        sequence, load = self.sequence, self.load
        sequence.tokens = sequence.request.prompt + offer.output[:-1]
        load.tokens = len(sequence.tokens)
        load.hashes = self._kv.cache.hashes(sequence, load.tokens)
        # A stream that runs elsewhere must not queue here, or take room from one that does.
        is_admitted = self.offer is not None or self._scheduler.admit_now(sequence)
        return None if is_admitted and self._kv.catch_up(sequence) else Failure("no_room", "")

    def to_pull(self) -> Offer | None:
        offer, load = self.offer, self.load
        if offer is None or offer.is_complete:
            return offer
        if self.sequence.is_stopped or load.copying_since is not None:
            return None
        start = max(load.blocks_asked, self.sequence.hit_tokens // self._kv.config.block_size)
        tables = self.sequence.block_tables
        lacking = (tables[group][start : offer.length] for group in self._kv.cache.paged)
        is_behind = any(len(each) > each.count(NULL_BLOCK) for each in lacking)
        if is_behind and self._pulls < _MOST_LIVE_PULLS:
            self._pulls += 1
            return offer
        self.sequence.is_stopped, self.asked_at = True, -math.inf
        return None

    def end(self, failure: Failure | None, now: float) -> None:
        if failure is None:
            assert self.offer is not None
            self.sequence.is_stopped = False
            self._loader.end(self.load, is_loaded=True)
            self.sequence.tokens.append(self.offer.output[-1])
            return
        if failure.reason not in ("no_room", "missing", "revoked"):  # those are no fault
            text = f"a stream could not migrate from {self.source.id}: {failure.cause}"
            self._commands.append(Warn(text))
        self._give_up(self.sequence, now)


@dataclass(slots=True)
class _Outgoing:
    sequence: Sequence
    lease: Lease
    holder: PeerLink
    offered: tuple[int, bool] | None = None  # the last offer's length, and whether it was complete


class OutgoingMigrations:
    def __init__(
        self,
        scheduler: Scheduler,
        leases: Leases,
        timeouts: Timeouts,
        commands: list[InstanceCommand],
    ) -> None:
        self._scheduler, self._kv, self._leases = scheduler, scheduler.kv, leases
        self._timeouts, self._commands = timeouts, commands
        self._open: dict[Attempt, _Outgoing] = {}  # by the target's attempt

    def __contains__(self, attempt: Attempt) -> bool:
        return attempt in self._open

    def claim(self, sender: PeerLink, claim: Claim, sequence: Sequence | None, now: float) -> None:
        """`sequence` is the stream that it names, if that is here."""
        assert claim.stream is not None
        self._close_stale(now)
        attempt = claim.attempt
        is_new = attempt not in self._open and not self._leases.has_closed(attempt)
        if is_new and sequence and self._may_leave(sequence, claim.stream.tokens, claim.last_hash):
            lease = Lease(sequence, self._kv.pool, now, attempt, holder=sender)
            self._leases.hold(lease)
            self._open[attempt] = _Outgoing(sequence, lease, sender)
            sequence.is_migrating = True
        if (entry := self._open.get(attempt)) is None:
            self._leases.refuse(sender, attempt)
            return
        entry.offered = None
        if not entry.sequence.is_stopped:  # a client waits from then on, so nothing renews it
            entry.sequence.is_stopped = claim.stream.stop
            lasts_s = self._timeouts.pause_s if claim.stream.stop else self._timeouts.lease_s
            entry.lease.expires_at = now + lasts_s

    def release(self, sender: PeerLink, release: Release, now: float) -> Sequence | None:
        """The stream, if it is now the target's and must end here."""
        self._close_stale(now)
        if not self._leases.release(sender, release, now):
            return None
        sequence = self._open.pop(release.attempt).sequence
        self._commands.append(Send(sequence.origin, Migrated(sequence.attempt, release.attempt)))
        return sequence

    def update(self, now: float) -> None:
        """Before steps are planned: resume the streams that stay, and offer what is new."""
        if self._open:
            self._close_stale(now)
            for attempt, entry in self._open.items():
                self._offer(attempt, entry)

    def _may_leave(self, sequence: Sequence, tokens: int, digest: bytes) -> bool:
        is_decoding = (
            sequence.status is SequenceStatus.RUNNING
            and sequence.generated > 0
            and sequence not in self._scheduler.queue
            # Before its first step, the copies of a prefix hit may have yet to run.
            and sequence.hit_tokens < sequence.computed
            and sequence.computed + 1 + sequence.replayed >= len(sequence.tokens)
        )
        if not is_decoding or sequence.hands_off or sequence.is_migrating:
            return False
        is_known = tokens <= len(sequence.tokens)
        return is_known and last_hash(self._kv.cache.hashes(sequence, tokens)) == digest

    def _close_stale(self, now: float) -> None:
        for attempt, entry in list(self._open.items()):
            sequence = entry.sequence
            if not sequence.is_migrating:  # it has given up its blocks
                has_ended = sequence.status is SequenceStatus.ENDED
                self._leases.close(attempt, "ended" if has_ended else "revoked", now)
            if not self._leases.is_open(entry.lease):
                sequence.is_migrating = sequence.is_stopped = False
                del self._open[attempt]

    def _offer(self, attempt: Attempt, entry: _Outgoing) -> None:
        sequence, config = entry.sequence, self._kv.config
        is_still = sequence.last_step < self._scheduler.steps_done and not sequence.is_replaying
        is_complete = sequence.is_stopped and is_still
        tokens = sequence.computed
        length = config.blocks_for(tokens) if is_complete else tokens // config.block_size
        if entry.offered == (length, is_complete):
            return
        entry.offered = length, is_complete
        tables = [
            table[:length] if group in self._kv.cache.paged else table * is_complete
            for group, table in enumerate(sequence.block_tables)
        ]
        output = sequence.tokens[len(sequence.request.prompt) :]
        offer = Offer(attempt, entry.lease.id, tables, length, is_complete, None, output)
        self._commands.append(Send(entry.holder, offer))
