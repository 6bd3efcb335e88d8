"""The decode side of a hand-off: fetch a prompt's KV, or else compute it here.

    claim, and keep renewing -> the source admits the prompt -> queue for room
    -> pull what our cache lacks, as it is offered -> ask whether the lease held -> run

Bytes are trusted only after that last answer, since the source reuses the blocks of a lease that
it has given up. A pull keeps its own references, so blocks that it may still write are not reused:
if it is stuck they are quarantined, while the prompt is computed in others.
"""

from dataclasses import dataclass, field

from splitserve.core.commands import InstanceCommand, PeerLink, Send, Warn
from splitserve.core.kv_cache.hashing import hash_prompt
from splitserve.core.kv_cache.manager import blocks_in
from splitserve.core.kv_transfer.handshake import KVHandshakes
from splitserve.core.scheduler.scheduler import Scheduler
from splitserve.core.sequence import Sequence, SequenceStatus
from splitserve.core.timeouts import Timeouts
from splitserve.protocol.instance_info import InstanceInfo
from splitserve.protocol.messages import (
    Abort,
    Attempt,
    Claim,
    Closed,
    HandshakeResult,
    KeptPrompt,
    Offer,
    PhaseReached,
    Release,
    RequestPhase,
    Tokens,
)
from splitserve.protocol.step import PullKV

_TOKENS_TO_TIME = 128  # a smaller pull shows the latency, and not the link's speed


@dataclass(slots=True)
class _Transfer:
    sequence: Sequence
    source: InstanceInfo
    heard_at: float
    asked_at: float
    unverified_since: float | None  # None once the KV handshake with the source has passed
    offer: Offer | None = None
    blocks_here: int = 0  # of each table
    pulling_until: int = 0
    pulling_since: float | None = None
    has_pulled: bool = False
    release: Release | None = None  # set once every byte is here


@dataclass(slots=True)
class TransferCounters:
    handoffs_completed: int = 0
    handoffs_failed: int = 0
    handoff_failures: dict[str, int] = field(default_factory=dict)
    handoff_bytes: int = 0


class KVReceiver:
    def __init__(
        self,
        scheduler: Scheduler,
        handshakes: KVHandshakes,
        timeouts: Timeouts,
        commands: list[InstanceCommand],
    ) -> None:
        self.counters = TransferCounters()
        self._scheduler, self._kv = scheduler, scheduler.kv
        self._handshakes = handshakes
        self._timeouts = timeouts
        self._commands = commands
        self._open: dict[Attempt, _Transfer] = {}
        self._pulls: dict[int, tuple[_Transfer, list[int]]] = {}
        self._stuck: set[int] = set()
        self._next_pull = 0
        self._transfer_token_s = 0.0

    def __len__(self) -> int:
        return len(self._open)

    @property
    def quarantined(self) -> int:
        return self._kv.pool.count(block for pull in self._stuck for block in self._pulls[pull][1])

    @property
    def is_pulling(self) -> bool:
        return bool(self._pulls)

    def progress(self, attempt: Attempt) -> tuple[bool, int]:
        """Whether it waits for the source's prefill, and how many of its blocks are here."""
        transfer = self._open[attempt]
        is_moving_kv = transfer.release or (transfer.pulling_since, transfer.unverified_since) != (
            None,
            None,
        )
        return not is_moving_kv, transfer.blocks_here

    def open(self, sequence: Sequence, source: InstanceInfo, now: float) -> None:
        transfer = self._open[sequence.attempt] = _Transfer(sequence, source, now, now, now)
        self._ask(transfer, now)
        if result := self._handshakes.ask(source):
            self._on_handshake(transfer, result, now)

    def handshake_done(self, result: HandshakeResult, now: float) -> None:
        for transfer in list(self._open.values()):
            if (
                transfer.source.incarnation == result.source
                and transfer.unverified_since is not None
            ):
                self._on_handshake(transfer, result, now)

    def drop(self, attempt: Attempt) -> None:
        if transfer := self._open.pop(attempt, None):
            self._commands.append(Send(transfer.source.address, Abort(attempt)))

    def heard(self, attempt: Attempt, now: float) -> None:
        if transfer := self._open.get(attempt):
            transfer.heard_at = now

    def offered(self, offer: Offer, now: float) -> None:
        transfer = self._open.get(offer.attempt)
        if transfer is None:
            return
        transfer.heard_at = now
        if transfer.offer is None:
            self._scheduler.add(transfer.sequence)
        elif transfer.offer.lease != offer.lease:
            self._fail(transfer, "revoked", "its lease was replaced")
            return
        elif transfer.offer.is_complete or _length(offer) < _length(transfer.offer):
            return
        transfer.offer = offer
        if offer.token and transfer.sequence.first_token_at is None:
            transfer.sequence.first_token_at = now
        self._advance(transfer, now)

    def admitted(self, sequence: Sequence, now: float) -> None:
        transfer = self._open[sequence.attempt]
        transfer.blocks_here = sequence.cached_blocks
        self._advance(transfer, now)

    def pull_stuck(self, pull: int, error: str) -> None:
        transfer, _ = self._pulls[pull]
        self._stuck.add(pull)
        if self._open.get(transfer.sequence.attempt) is transfer:
            self._fail(transfer, "transfer", error)

    def pull_done(self, pull: int, size_bytes: int, error: str | None, now: float) -> None:
        transfer, blocks = self._pulls.pop(pull)
        self._stuck.discard(pull)
        self._kv.pool.release(blocks)
        self.counters.handoff_bytes += size_bytes
        if self._open.get(transfer.sequence.attempt) is not transfer:
            return
        if error is not None:
            self._fail(transfer, "transfer", error)
            return
        assert transfer.pulling_since is not None
        tokens = len(blocks) * self._kv.config.block_size / len(self._kv.groups)
        if tokens >= _TOKENS_TO_TIME:
            self._transfer_token_s = (now - transfer.pulling_since) / tokens
        transfer.pulling_since = None
        transfer.blocks_here = transfer.pulling_until
        self._advance(transfer, now)

    def closed(self, closed: Closed) -> bool:
        """Returns whether the request is over, so that its sequence should end."""
        transfer = self._open.get(closed.attempt)
        if transfer is None:
            return False
        if closed.outcome == "ended":
            del self._open[closed.attempt]
            return True
        if (
            closed.outcome == "released"
            and transfer.release
            and transfer.release.lease == closed.lease
        ):
            self._commit(transfer)
        elif closed.outcome == "missing":
            self._fail(
                transfer, "missing", "it never had this prompt, or its KV was taken or expired"
            )
        else:
            self._fail(transfer, "revoked", "it gave up the lease")
        return False

    def link_lost(self, link: PeerLink, cause: str) -> None:
        for transfer in [
            transfer for transfer in self._open.values() if transfer.source.address == link
        ]:
            self._fail(transfer, "unreachable", cause)

    def tick(self, now: float) -> None:
        timeouts = self._timeouts
        for transfer in list(self._open.values()):
            since = (
                transfer.unverified_since
                if transfer.pulling_since is None
                else transfer.pulling_since
            )
            if now - transfer.heard_at >= timeouts.lease_s:
                self._fail(transfer, "unreachable", f"it was silent for {timeouts.lease_s:g} s")
            elif since is not None and now - since >= timeouts.transfer_s:
                self._fail(
                    transfer, "transfer", f"the transfer took over {timeouts.transfer_s:g} s"
                )
            elif now - transfer.asked_at >= timeouts.renew_s:
                self._ask(transfer, now)

    def _ask(self, transfer: _Transfer, now: float) -> None:
        transfer.asked_at = now
        sequence, prompt = transfer.sequence, None
        if sequence.is_from_producer:
            prompt = KeptPrompt(hash_prompt(sequence.request), transfer.source.incarnation)
        question = transfer.release or Claim(sequence.attempt, self._transfer_token_s, prompt)
        self._commands.append(Send(transfer.source.address, question))

    def _on_handshake(self, transfer: _Transfer, result: HandshakeResult, now: float) -> None:
        if result.error:
            self._fail(transfer, "no_path", result.error)
        else:
            transfer.unverified_since = None
            self._advance(transfer, now)

    def _advance(self, transfer: _Transfer, now: float) -> None:
        sequence, offer = transfer.sequence, transfer.offer
        if (
            offer is None
            or sequence.status is not SequenceStatus.RECEIVING
            or transfer.pulling_since is not None
            or transfer.unverified_since is not None
        ):
            return
        theirs, ours = self._kv.missing(sequence, offer.block_tables, transfer.blocks_here)
        if target_blocks := blocks_in(ours):
            transfer.pulling_until = _length(offer)
            if not transfer.has_pulled:
                self._report(sequence, "transfer_began")
            transfer.pulling_since, transfer.has_pulled = now, True
            self._kv.pool.retain(target_blocks)
            self._next_pull += 1
            self._pulls[self._next_pull] = (transfer, target_blocks)
            self._commands.append(PullKV(self._next_pull, transfer.source, theirs, ours))
        elif offer.is_complete:
            transfer.release = Release(sequence.attempt, offer.lease)
            self._ask(transfer, now)

    def _commit(self, transfer: _Transfer) -> None:
        sequence = transfer.sequence
        del self._open[sequence.attempt]
        self.counters.handoffs_completed += 1
        self._scheduler.finish_receiving(
            sequence, len(sequence.tokens) - (not sequence.awaits_token)
        )
        self._report(sequence, "transfer_ended")
        self._adopt_token(transfer)

    def _fail(self, transfer: _Transfer, reason: str, cause: str) -> None:
        self.drop(transfer.sequence.attempt)
        self.counters.handoffs_failed += 1
        failures = self.counters.handoff_failures
        failures[reason] = failures.get(reason, 0) + 1
        self._commands.append(Warn(f"recomputing a prompt from {transfer.source.id}: {cause}"))
        self._scheduler.abandon_receiving(transfer.sequence)
        self._adopt_token(transfer)

    def _adopt_token(self, transfer: _Transfer) -> None:
        """Repeat the source's token, so that our own stream says what it continues from."""
        if transfer.offer and transfer.offer.token:
            sequence = transfer.sequence
            sequence.append(transfer.offer.token.token_id)
            message = Tokens([(sequence.attempt, transfer.offer.token)])
            self._commands.append(Send(sequence.origin, message))

    def _report(self, sequence: Sequence, phase: RequestPhase) -> None:
        self._commands.append(Send(sequence.origin, PhaseReached(sequence.attempt, phase)))


def _length(offer: Offer) -> int:
    return len(offer.block_tables[0])
