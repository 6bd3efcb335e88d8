"""Other instances' pools, as a `KVStore`. A peer reads our pool in place, so saving copies nothing.

    claim by hash, and keep renewing -> the source admits the prompt -> queue for room
    -> pull, as it is offered -> ask whether the lease held -> run

Bytes are trusted only after that last answer, since the source reuses the blocks of a lease that
it has given up.
"""

import math
from dataclasses import dataclass, field

from splitserve.core.commands import InstanceCommand, PeerLink, Send, Warn
from splitserve.core.kv_cache.hashing import last_hash
from splitserve.core.kv_transfer.handshake import KVHandshakes
from splitserve.core.kv_transfer.leases import Leases
from splitserve.core.kv_transfer.loader import KVLoader, Load
from splitserve.core.scheduler.scheduler import Scheduler
from splitserve.core.sequence import Sequence
from splitserve.core.timeouts import Timeouts
from splitserve.protocol import messages
from splitserve.protocol.instance_info import InstanceInfo
from splitserve.protocol.messages import Attempt, Closed, HandshakeResult, Offer, Release
from splitserve.protocol.step import BlockTables, PullKV


@dataclass(slots=True)
class _Transfer:
    load: Load
    source: InstanceInfo
    heard_at: float
    unverified_since: float | None  # None once the KV handshake with the source has passed
    asked_at: float = -math.inf
    offer: Offer | None = None
    release: Release | None = None  # set once every byte is here

    @property
    def moving_since(self) -> float | None:
        """Of the pull or the handshake that it waits for."""
        return self.load.copying_since if self.unverified_since is None else self.unverified_since


@dataclass(slots=True)
class TransferCounters:
    handoffs_completed: int = 0
    handoffs_failed: int = 0
    handoff_failures: dict[str, int] = field(default_factory=dict)
    handoff_bytes: int = 0


class PeerStore:
    def __init__(
        self,
        scheduler: Scheduler,
        loader: KVLoader,
        leases: Leases,
        timeouts: Timeouts,
        commands: list[InstanceCommand],
    ) -> None:
        self.counters = TransferCounters()
        self.handshakes = KVHandshakes(timeouts, commands)
        self._scheduler, self._loader, self._leases = scheduler, loader, leases
        self._timeouts = timeouts
        self._commands = commands
        self._open: dict[Attempt, _Transfer] = {}

    def __len__(self) -> int:
        return len(self._open)

    def save(self, sequence: Sequence, tokens: int, expires_at: float = math.inf) -> bool:
        self._leases.open(sequence, tokens, expires_at)
        return True

    def lookup(self, load: Load, now: float) -> Offer | None:
        """The latest answer. It asks again whenever the lease is due to be renewed."""
        sequence = load.sequence
        transfer = self._open[sequence.attempt]
        if now - transfer.asked_at >= self._timeouts.renew_s:
            producer = transfer.source.incarnation if sequence.is_from_producer else None
            token_s = self._loader.token_s.get(self, 0.0)
            claim = messages.Claim(sequence.attempt, last_hash(load.hashes), producer, token_s)
            self._ask(transfer, transfer.release or claim, now)
        is_readable = transfer.unverified_since is None and not transfer.release
        return transfer.offer if is_readable else None

    def load(self, load: Load, copy: int, theirs: BlockTables, ours: BlockTables) -> None:
        if not load.has_begun:
            self._report(load.sequence, "transfer_began")
        self._commands.append(PullKV(copy, self._open[load.sequence.attempt].source, theirs, ours))

    def release(self, load: Load, error: str | None, now: float) -> None:
        transfer = self._open[load.sequence.attempt]
        if error is None and transfer.offer:
            transfer.release = Release(load.sequence.attempt, transfer.offer.lease)
            self._ask(transfer, transfer.release, now)
        else:
            self._fail(transfer, "transfer", str(error))

    def progress(self, attempt: Attempt) -> tuple[bool, int]:
        """Whether it waits for the source's prefill, and how many of its blocks it has pulled."""
        transfer = self._open[attempt]
        return not transfer.release and transfer.moving_since is None, transfer.load.blocks_asked

    def open(self, sequence: Sequence, source: InstanceInfo, now: float) -> None:
        tokens = self._scheduler.kv.tokens_to_send(sequence, is_kept=sequence.is_from_producer)
        load = self._loader.open(sequence, self, tokens)
        transfer = self._open[sequence.attempt] = _Transfer(load, source, now, now)
        self._loader.advance(load, now)
        if result := self.handshakes.ask(source):
            self._on_handshake(transfer, result, now)

    def handshake_done(self, result: HandshakeResult, now: float) -> None:
        self.handshakes.finish(result, now)
        for each in list(self._open.values()):
            if each.source.incarnation == result.source and each.unverified_since is not None:
                self._on_handshake(each, result, now)

    def drop(self, attempt: Attempt) -> None:
        if transfer := self._open.pop(attempt, None):
            self._commands.append(Send(transfer.source.address, messages.Abort(attempt)))

    def offered(self, offer: Offer, now: float) -> None:
        if (transfer := self._open.get(offer.attempt)) is None:
            return
        transfer.heard_at, sequence = now, transfer.load.sequence
        if not offer.block_tables:
            return
        if transfer.offer is None:
            self._scheduler.add(sequence)
        elif transfer.offer.lease != offer.lease:
            self._fail(transfer, "revoked", "its lease was replaced")
            return
        elif transfer.offer.is_complete or offer.length < transfer.offer.length:
            return
        transfer.offer = offer
        if offer.token and sequence.first_token_at is None:
            sequence.first_token_at = now
        self._loader.advance(transfer.load, now)

    def closed(self, closed: Closed) -> bool:
        """Returns whether the request is over, so that its sequence should end."""
        if (transfer := self._open.get(closed.attempt)) is None:
            return False
        if closed.outcome == "ended":
            del self._open[closed.attempt]
            return True
        release = transfer.release
        if closed.outcome == "released" and release and release.lease == closed.lease:
            del self._open[closed.attempt]
            self.counters.handoffs_completed += 1
            self._loader.end(transfer.load, is_loaded=True)
            self._report(transfer.load.sequence, "transfer_ended")
            self._adopt_token(transfer)
        elif closed.outcome == "missing":
            self._fail(
                transfer, "missing", "it never had this prompt, or its KV was taken or expired"
            )
        else:
            self._fail(transfer, "revoked", "it gave up the lease")
        return False

    def link_lost(self, link: PeerLink, cause: str) -> None:
        for transfer in [each for each in self._open.values() if each.source.address == link]:
            self._fail(transfer, "unreachable", cause)

    def tick(self, now: float) -> None:
        timeouts = self._timeouts
        for transfer in list(self._open.values()):
            since = transfer.moving_since
            if now - transfer.heard_at >= timeouts.lease_s:
                self._fail(transfer, "unreachable", f"it was silent for {timeouts.lease_s:g} s")
            elif since is not None and now - since >= timeouts.transfer_s:
                self._fail(
                    transfer, "transfer", f"the transfer took over {timeouts.transfer_s:g} s"
                )
            else:
                self._loader.advance(transfer.load, now)
        self.handshakes.tick(now)

    def _ask(self, transfer: _Transfer, question: messages.Claim | Release, now: float) -> None:
        transfer.asked_at = now
        self._commands.append(Send(transfer.source.address, question))

    def _on_handshake(self, transfer: _Transfer, result: HandshakeResult, now: float) -> None:
        if result.error:
            self._fail(transfer, "no_path", result.error)
        else:
            transfer.unverified_since = None
            self._loader.advance(transfer.load, now)

    def _fail(self, transfer: _Transfer, reason: str, cause: str) -> None:
        self.drop(transfer.load.sequence.attempt)
        self.counters.handoffs_failed += 1
        failures = self.counters.handoff_failures
        failures[reason] = failures.get(reason, 0) + 1
        self._commands.append(Warn(f"recomputing a prompt from {transfer.source.id}: {cause}"))
        self._loader.end(transfer.load, is_loaded=False)
        self._adopt_token(transfer)

    def _adopt_token(self, transfer: _Transfer) -> None:
        """Repeat the source's token, so that our own stream says what it continues from."""
        if transfer.offer and transfer.offer.token:
            sequence = transfer.load.sequence
            sequence.append(transfer.offer.token.token_id)
            message = messages.Tokens([(sequence.attempt, transfer.offer.token)])
            self._commands.append(Send(sequence.origin, message))

    def _report(self, sequence: Sequence, phase: messages.RequestPhase) -> None:
        self._commands.append(Send(sequence.origin, messages.PhaseReached(sequence.attempt, phase)))
