"""The decode instance's side of a hand-off. If it fails, the prompt is computed here."""

from dataclasses import dataclass, field

from splitserve.core.commands import InstanceCommand, Send, Warn
from splitserve.core.kv_cache.hashing import last_hash
from splitserve.core.kv_transfer.loader import KVLoader, Load
from splitserve.core.kv_transfer.transfer import Failure, Transfer
from splitserve.core.scheduler.scheduler import Scheduler
from splitserve.protocol import messages
from splitserve.protocol.instance_info import InstanceInfo


@dataclass(slots=True)
class TransferCounters:
    handoffs_completed: int = 0
    handoffs_failed: int = 0
    handoff_failures: dict[str, int] = field(default_factory=dict)
    handoff_bytes: int = 0


class HandOff(Transfer):
    def __init__(
        self,
        load: Load,
        source: InstanceInfo,
        now: float,
        scheduler: Scheduler,
        loader: KVLoader,
        counters: TransferCounters,
        commands: list[InstanceCommand],
    ) -> None:
        super().__init__(load.sequence.attempt, load, source, now)
        self._scheduler, self._loader = scheduler, loader
        self._counters, self._commands = counters, commands

    def claim(self, token_s: float, now: float) -> messages.Claim:
        producer = self.source.incarnation if self.sequence.is_from_producer else None
        return messages.Claim(self.attempt, last_hash(self.load.hashes), producer, token_s)

    def accept(self, offer: messages.Offer, now: float) -> None:
        if self.offer is None:
            self._scheduler.add(self.sequence)
        if offer.token and self.sequence.first_token_at is None:
            self.sequence.first_token_at = now

    def pull_began(self) -> None:
        self._tell_router(messages.PhaseReached(self.attempt, "transfer_began"))

    def end(self, failure: Failure | None, now: float) -> None:
        counters = self._counters
        self._loader.end(self.load, is_loaded=failure is None)
        if failure:
            counters.handoffs_failed += 1
            failures = counters.handoff_failures
            failures[failure.reason] = failures.get(failure.reason, 0) + 1
            text = f"recomputing a prompt from {self.source.id}: {failure.cause}"
            self._commands.append(Warn(text))
        else:
            counters.handoffs_completed += 1
            self._tell_router(messages.PhaseReached(self.attempt, "transfer_ended"))
        if self.offer and (token := self.offer.token):
            # Repeat the source's token, so that our own stream says what it continues from.
            self.sequence.append(token.token_id)
            self._tell_router(messages.Tokens([(self.attempt, token)]))

    def _tell_router(self, message: messages.Message) -> None:
        self._commands.append(Send(self.sequence.origin, message))
