"""Other instances' pools, as a `KVStore`. A peer reads our pool in place, so saving copies nothing.

    claim by hash, and keep renewing -> pull, as it is offered -> ask whether the lease held -> run

Bytes are trusted only after that last answer, since the source reuses the blocks of a lease that
it has given up. Hand-offs, migrations and prefix pulls are all this, each with its own `Transfer`.
"""

import math
from collections.abc import Callable

from splitserve.core.commands import InstanceCommand, PeerLink, Send
from splitserve.core.kv_transfer.handoff import HandOff, TransferCounters
from splitserve.core.kv_transfer.handshake import KVHandshakes
from splitserve.core.kv_transfer.leases import Leases
from splitserve.core.kv_transfer.loader import KVLoader, Load
from splitserve.core.kv_transfer.migration import IncomingMigration
from splitserve.core.kv_transfer.transfer import Failure, Transfer
from splitserve.core.scheduler.scheduler import Scheduler
from splitserve.core.sequence import Sequence
from splitserve.core.timeouts import Timeouts
from splitserve.protocol import messages
from splitserve.protocol.instance_info import InstanceInfo
from splitserve.protocol.messages import Attempt, Closed, HandshakeResult, Offer, Release
from splitserve.protocol.step import BlockTables, PullKV

_TIMED_FOR_S = 30.0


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
        self._open: dict[Attempt, Transfer] = {}
        self._of: dict[Sequence, Transfer] = {}
        self._handoff_pulls: set[int] = set()
        self._pulled_at = -math.inf

    def __len__(self) -> int:
        return len(self._open)

    def save(self, sequence: Sequence, tokens: int, expires_at: float = math.inf) -> bool:
        self._leases.open(sequence, tokens, expires_at)
        return True

    def lookup(self, load: Load, now: float) -> Offer | None:
        """The latest answer. It asks again whenever the lease is due to be renewed."""
        transfer = self._of[load.sequence]
        is_readable = transfer.unverified_since is None and not transfer.release
        offer = transfer.to_pull() if is_readable else None
        if now - transfer.asked_at >= self._timeouts.renew_s:
            token_s = self._loader.token_s.get(self, 0.0)
            if question := transfer.release or transfer.claim(token_s, now):
                self._ask(transfer, question, now)
        return offer

    def load(self, load: Load, copy: int, theirs: BlockTables, ours: BlockTables) -> None:
        transfer = self._of[load.sequence]
        if not load.has_begun:
            transfer.pull_began()
        if isinstance(transfer, HandOff):
            self._handoff_pulls.add(copy)
        self._commands.append(PullKV(copy, transfer.source, theirs, ours))

    def release(self, load: Load, error: str | None, now: float) -> None:
        transfer = self._of[load.sequence]
        if error is None and transfer.offer:
            transfer.release = Release(transfer.attempt, transfer.offer.lease)
            self._ask(transfer, transfer.release, now)
        else:
            self._fail(transfer, "transfer", str(error), now)

    def progress(self, sequence: Sequence) -> tuple[bool, int]:
        """Whether it waits for the source's prefill, and how many of its blocks it has pulled."""
        transfer = self._of[sequence]
        return not transfer.release and transfer.moving_since is None, transfer.load.blocks_asked

    def open_handoff(self, sequence: Sequence, source: InstanceInfo, now: float) -> None:
        scheduler, loader = self._scheduler, self._loader
        tokens = scheduler.kv.tokens_to_send(sequence, is_kept=sequence.is_from_producer)
        load = loader.open(sequence, self, tokens)
        transfer = HandOff(load, source, now, scheduler, loader, self.counters, self._commands)
        self.begin(transfer, now)

    def open_migration(
        self,
        sequence: Sequence,
        migration: messages.Migration,
        give_up: Callable[[Sequence, float], None],
        now: float,
    ) -> None:
        """If it fails, `give_up` must end the sequence."""
        scheduler, loader = self._scheduler, self._loader
        source, stream, since_first_token_s = migration
        sequence.needs_remote_kv, sequence.moves_snapshot, sequence.cached_tokens = True, False, 0
        sequence.first_token_at = now - since_first_token_s
        load = loader.open(sequence, self, len(sequence.tokens))
        transfer = IncomingMigration(
            load, source, stream, now, scheduler, loader, give_up, self._commands
        )
        self.begin(transfer, now)

    def begin(self, transfer: Transfer, now: float) -> None:
        self._open[transfer.attempt] = self._of[transfer.sequence] = transfer
        self._loader.advance(transfer.load, now)
        if result := self.handshakes.ask(transfer.source):
            self._on_handshake(transfer, result, now)

    def pull_done(self, pull: int, size_bytes: int, error: str | None, now: float) -> None:
        self.counters.handoff_bytes += size_bytes * (pull in self._handoff_pulls)
        self._handoff_pulls.discard(pull)
        self._pulled_at = now
        self._loader.copy_done(pull, error, now)

    def token_s(self, now: float) -> float:
        """0 unless it was timed lately, so that a link that was once slow is tried again."""
        return self._loader.token_s.get(self, 0.0) if now - self._pulled_at < _TIMED_FOR_S else 0.0

    def handshake_done(self, result: HandshakeResult, now: float) -> None:
        self.handshakes.finish(result, now)
        for each in list(self._open.values()):
            if each.source.incarnation == result.source and each.unverified_since is not None:
                self._on_handshake(each, result, now)

    def drop(self, sequence: Sequence) -> None:
        if transfer := self._of.get(sequence):
            self._forget(transfer)
            self._commands.append(Send(transfer.source.address, messages.Abort(transfer.attempt)))

    def offered(self, offer: Offer, now: float) -> None:
        if (transfer := self._open.get(offer.attempt)) is None:
            return
        transfer.heard_at, last = now, transfer.offer
        if not offer.block_tables:
            return
        if last and last.lease != offer.lease:
            self._fail(transfer, "revoked", "its lease was replaced", now)
        elif last and (last.is_complete or offer.position < last.position):
            return
        elif failure := transfer.accept(offer, now):
            self._fail(transfer, *failure, now)
        else:
            transfer.offer = offer
            self._loader.advance(transfer.load, now)

    def closed(self, closed: Closed, now: float) -> bool:
        """Returns whether the request is over, so that its sequence should end."""
        if (transfer := self._open.get(closed.attempt)) is None:
            return False
        if closed.outcome == "ended":
            self._forget(transfer)
            return True
        release = transfer.release
        if closed.outcome == "released" and release and release.lease == closed.lease:
            self._forget(transfer)
            transfer.end(None, now)
        elif closed.outcome == "missing":
            cause = "it never had this prompt, or its KV was taken or expired"
            self._fail(transfer, "missing", cause, now)
        else:
            self._fail(transfer, "revoked", "it gave up the lease", now)
        return False

    def link_lost(self, link: PeerLink, cause: str, now: float) -> None:
        for transfer in [each for each in self._open.values() if each.source.address == link]:
            self._fail(transfer, "unreachable", cause, now)

    def tick(self, now: float) -> None:
        for transfer in list(self._open.values()):
            if failure := transfer.overdue(self._timeouts, now):
                self._fail(transfer, *failure, now)
            else:
                self._loader.advance(transfer.load, now)
        self.handshakes.tick(now)

    def _forget(self, transfer: Transfer) -> None:
        del self._open[transfer.attempt], self._of[transfer.sequence]

    def _ask(self, transfer: Transfer, question: messages.Claim | Release, now: float) -> None:
        transfer.asked_at = now
        self._commands.append(Send(transfer.source.address, question))

    def _on_handshake(self, transfer: Transfer, result: HandshakeResult, now: float) -> None:
        if result.error:
            self._fail(transfer, "no_path", result.error, now)
        else:
            transfer.unverified_since = None
            self._loader.advance(transfer.load, now)

    def _fail(self, transfer: Transfer, reason: str, cause: str, now: float) -> None:
        self.drop(transfer.sequence)
        transfer.end(Failure(reason, cause), now)
