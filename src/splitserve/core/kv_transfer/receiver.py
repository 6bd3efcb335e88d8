"""The decode side of a hand-off: fetch a prompt's KV, or else compute it here.

    claim, and keep renewing -> the source admits the prompt -> queue for room
    -> pull what our cache lacks, as it is offered -> ask whether the lease held -> run

Bytes are trusted only after that last answer, since the source reuses the blocks of a lease that
it has given up. A pull keeps its own references, so blocks that it may still write are not reused:
if it is stuck they are quarantined, while the prompt is computed in others.
"""

from dataclasses import dataclass, field

from splitserve.core.commands import InstanceCommand, PeerLink, Pull, Send, Warn
from splitserve.core.kv_cache.hashing import hash_prompt
from splitserve.core.kv_transfer.handshake import KVHandshakes
from splitserve.core.scheduler.scheduler import Scheduler
from splitserve.core.scheduler.sequence import Sequence, SequenceStatus
from splitserve.core.timeouts import Timeouts
from splitserve.protocol.instance_info import InstanceInfo
from splitserve.protocol.messages import (
    Abort,
    Attempt,
    Claim,
    Closed,
    Fetch,
    HandshakeResult,
    Offer,
    PhaseReached,
    Release,
    RequestPhase,
    Tokens,
)

_TOKENS_TO_TIME = 128  # a smaller pull shows the latency, and not the link's speed


@dataclass(slots=True)
class _Import:
    sequence: Sequence
    source: InstanceInfo
    heard_at: float
    asked_at: float
    unproven_since: float | None  # None once the path from the source is proven
    offer: Offer | None = None
    blocks_here: int = 0
    pulling_since: float | None = None
    has_pulled: bool = False
    release: Release | None = None  # set once every byte is here


@dataclass(slots=True)
class ImportCounters:
    handoffs_completed: int = 0
    handoffs_failed: int = 0
    handoff_failures: dict[str, int] = field(default_factory=dict)
    handoff_bytes: int = 0


class KVReceiver:
    def __init__(
        self,
        scheduler: Scheduler,
        paths: KVHandshakes,
        timeouts: Timeouts,
        commands: list[InstanceCommand],
    ) -> None:
        self.counters = ImportCounters()
        self._scheduler = scheduler
        self._paths = paths
        self._timeouts = timeouts
        self._commands = commands
        self._open: dict[Attempt, _Import] = {}
        self._pulls: dict[int, tuple[_Import, list[int]]] = {}
        self._stuck: set[int] = set()
        self._next_pull = 0
        self._transfer_token_s = 0.0

    def __len__(self) -> int:
        return len(self._open)

    @property
    def quarantined(self) -> int:
        return sum(len(self._pulls[pull][1]) for pull in self._stuck)

    @property
    def is_pulling(self) -> bool:
        return bool(self._pulls)

    def standing(self, attempt: Attempt) -> tuple[bool, int]:
        """Whether it waits for the source's prefill, and how many of its blocks are here."""
        entry = self._open[attempt]
        is_moving_kv = entry.release or (entry.pulling_since, entry.unproven_since) != (None, None)
        return not is_moving_kv, entry.blocks_here

    def open(self, sequence: Sequence, source: InstanceInfo, now: float) -> None:
        entry = self._open[sequence.attempt] = _Import(sequence, source, now, now, now)
        self._ask(entry, now)
        if verdict := self._paths.ask(source):
            self._judge(entry, verdict, now)

    def proof_done(self, verdict: HandshakeResult, now: float) -> None:
        for entry in list(self._open.values()):
            if entry.source.incarnation == verdict.source and entry.unproven_since is not None:
                self._judge(entry, verdict, now)

    def drop(self, attempt: Attempt) -> None:
        if entry := self._open.pop(attempt, None):
            self._commands.append(Send(entry.source.address, Abort(attempt)))

    def heard(self, attempt: Attempt, now: float) -> None:
        if entry := self._open.get(attempt):
            entry.heard_at = now

    def offered(self, offer: Offer, now: float) -> None:
        entry = self._open.get(offer.attempt)
        if entry is None:
            return
        entry.heard_at = now
        if entry.offer is None:
            self._scheduler.add(entry.sequence)
        elif entry.offer.lease != offer.lease:
            self._fail(entry, "revoked", "its lease was replaced")
            return
        elif entry.offer.is_whole or len(offer.blocks) < len(entry.offer.blocks):
            return
        entry.offer = offer
        if offer.token and entry.sequence.first_token_at is None:
            entry.sequence.first_token_at = now
        self._advance(entry, now)

    def admitted(self, sequence: Sequence, now: float) -> None:
        entry = self._open[sequence.attempt]
        entry.blocks_here = sequence.published
        self._advance(entry, now)

    def pull_stuck(self, pull: int, error: str) -> None:
        entry, _ = self._pulls[pull]
        self._stuck.add(pull)
        if self._open.get(entry.sequence.attempt) is entry:
            self._fail(entry, "transfer", error)

    def pull_done(self, pull: int, size_bytes: int, error: str | None, now: float) -> None:
        entry, blocks = self._pulls.pop(pull)
        self._stuck.discard(pull)
        self._scheduler.pool.release(blocks)
        self.counters.handoff_bytes += size_bytes
        if self._open.get(entry.sequence.attempt) is not entry:
            return
        if error is not None:
            self._fail(entry, "transfer", error)
            return
        assert entry.pulling_since is not None
        if (tokens := len(blocks) * self._scheduler.limits.block_size) >= _TOKENS_TO_TIME:
            self._transfer_token_s = (now - entry.pulling_since) / tokens
        entry.pulling_since = None
        entry.blocks_here += len(blocks)
        self._advance(entry, now)

    def closed(self, closed: Closed) -> bool:
        """Returns whether the request is over, so that its sequence should end."""
        entry = self._open.get(closed.attempt)
        if entry is None:
            return False
        if closed.outcome == "ended":
            del self._open[closed.attempt]
            return True
        if closed.outcome == "released" and entry.release and entry.release.lease == closed.lease:
            self._commit(entry)
        elif closed.outcome == "missing":
            self._fail(entry, "missing", "it never had this prompt, or its KV was taken or expired")
        else:
            self._fail(entry, "revoked", "it gave up the lease")
        return False

    def link_lost(self, link: PeerLink, cause: str) -> None:
        for entry in [entry for entry in self._open.values() if entry.source.address == link]:
            self._fail(entry, "unreachable", cause)

    def tick(self, now: float) -> None:
        timeouts = self._timeouts
        for entry in list(self._open.values()):
            since = entry.unproven_since if entry.pulling_since is None else entry.pulling_since
            if now - entry.heard_at >= timeouts.lease_s:
                self._fail(entry, "unreachable", f"it was silent for {timeouts.lease_s:g} s")
            elif since is not None and now - since >= timeouts.transfer_s:
                self._fail(entry, "transfer", f"the transfer took over {timeouts.transfer_s:g} s")
            elif now - entry.asked_at >= timeouts.renew_s:
                self._ask(entry, now)

    def _ask(self, entry: _Import, now: float) -> None:
        entry.asked_at = now
        attempt, request = entry.sequence.attempt, entry.sequence.request
        question = entry.release or (
            Fetch(attempt, hash_prompt(request), entry.source.incarnation)
            if entry.sequence.fetches
            else Claim(attempt, self._transfer_token_s)
        )
        self._commands.append(Send(entry.source.address, question))

    def _judge(self, entry: _Import, verdict: HandshakeResult, now: float) -> None:
        if verdict.error:
            self._fail(entry, "no_path", verdict.error)
        else:
            entry.unproven_since = None
            self._advance(entry, now)

    def _advance(self, entry: _Import, now: float) -> None:
        sequence, offer = entry.sequence, entry.offer
        if (
            offer is None
            or sequence.state is not SequenceStatus.IMPORTING
            or entry.pulling_since is not None
            or entry.unproven_since is not None
        ):
            return
        if source_blocks := offer.blocks[entry.blocks_here :]:
            target_blocks = sequence.blocks[entry.blocks_here : len(offer.blocks)]
            if not entry.has_pulled:
                self._report(sequence, "transfer_began")
            entry.pulling_since, entry.has_pulled = now, True
            self._scheduler.pool.retain(target_blocks)
            self._next_pull += 1
            self._pulls[self._next_pull] = (entry, target_blocks)
            self._commands.append(Pull(self._next_pull, entry.source, source_blocks, target_blocks))
        elif offer.is_whole:
            entry.release = Release(sequence.attempt, offer.lease)
            self._ask(entry, now)

    def _commit(self, entry: _Import) -> None:
        sequence = entry.sequence
        del self._open[sequence.attempt]
        self.counters.handoffs_completed += 1
        self._scheduler.finish_import(sequence, len(sequence.tokens) - (not sequence.awaits_token))
        self._report(sequence, "transfer_ended")
        self._adopt_token(entry)

    def _fail(self, entry: _Import, reason: str, cause: str) -> None:
        self.drop(entry.sequence.attempt)
        self.counters.handoffs_failed += 1
        failures = self.counters.handoff_failures
        failures[reason] = failures.get(reason, 0) + 1
        self._commands.append(Warn(f"recomputing a prompt from {entry.source.id}: {cause}"))
        self._scheduler.abandon_import(entry.sequence)
        self._adopt_token(entry)

    def _adopt_token(self, entry: _Import) -> None:
        """Repeat the source's token, so that our own stream says what it continues from."""
        if entry.offer and entry.offer.token:
            sequence = entry.sequence
            sequence.append(entry.offer.token.token_id)
            message = Tokens([(sequence.attempt, entry.offer.token)])
            self._commands.append(Send(sequence.origin, message))

    def _report(self, sequence: Sequence, phase: RequestPhase) -> None:
        self._commands.append(Send(sequence.origin, PhaseReached(sequence.attempt, phase)))
