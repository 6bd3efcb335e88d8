"""Rank 0's second job: drive the instance's core, and fan its commands out to every rank."""

import asyncio
import time
from collections import deque
from collections.abc import Callable

from splitserve.config.network import Address
from splitserve.core.commands import PeerLink, Prove, Pull, Restart, RunStep, Send, Warn
from splitserve.core.factory import make_instance
from splitserve.errors import WorkerError
from splitserve.protocol.launch import InstanceConfig
from splitserve.protocol.messages import Message
from splitserve.protocol.rank_messages import (
    CompileDone,
    HandshakeDone,
    ProofOrder,
    PullDone,
    PullOrder,
    PullStuck,
    RankResult,
    StepDone,
    StepOrder,
)
from splitserve.protocol.step import CompileGrammar, ReleaseGrammar
from splitserve.runtime.rank.executor import Executor
from splitserve.runtime.rpc.connection_pool import ConnectionPool


class Leader:
    def __init__(
        self,
        settings: InstanceConfig,
        num_blocks: int,
        incarnation: int,
        followers: list[Address],
        executor: Executor,
        connections: ConnectionPool,
        warn: Callable[[str], None],
        crash: Callable[[Exception], None],
    ) -> None:
        self._core = make_instance(settings, num_blocks, incarnation)
        self._followers = followers
        sampler = settings.layout.size - settings.layout.tp  # the last stage's first rank
        self._sampler = followers[sampler - 1] if sampler else None
        self._executor = executor
        self._connections = connections
        self._warn = warn
        self._crash = crash
        self._steps_done: list[deque[StepDone]] = [deque() for _ in range(settings.layout.size)]
        self._pulls_done: dict[int, list[PullDone]] = {}
        self._proofs_done: dict[int, list[HandshakeDone]] = {}
        self._flush_is_due = False
        self._steps_began: deque[float] = deque()

    @property
    def step_s(self) -> float:
        """How long the oldest step has waited for a rank, even one that never heard of it."""
        return time.monotonic() - self._steps_began[0] if self._steps_began else 0.0

    @property
    def requests(self) -> int:
        return self._core.requests

    def drain(self) -> None:
        self._core.draining = True

    def receive(self, sender: PeerLink, message: Message) -> None:
        self._core.receive(sender, message, time.monotonic())
        # Once all that has arrived is read, so that requests sent together start together.
        if not self._flush_is_due:
            self._flush_is_due = True
            asyncio.get_running_loop().call_soon(self._flush)

    def rank_done(self, done: RankResult) -> None:
        """A step, a pull or a proof is over when every rank has finished its share."""
        if isinstance(done, CompileDone):
            self._core.compile_done(done.sequence, done.error, time.monotonic())
        elif isinstance(done, StepDone):
            self._steps_done[done.rank].append(done)
            if not all(self._steps_done):
                return
            self._steps_began.popleft()
            sampled = [token for rank in self._steps_done for token in rank.popleft().sampled]
            self._core.step_done(sampled, time.monotonic())
        elif isinstance(done, PullStuck):
            self._core.pull_stuck(done.id, done.error, time.monotonic())
        elif isinstance(done, HandshakeDone):
            proofs = self._proofs_done.setdefault(done.source, [])
            proofs.append(done)
            if len(proofs) <= len(self._followers):
                return
            del self._proofs_done[done.source]
            error = next((proof.error for proof in proofs if proof.error), None)
            self._core.proof_done(done.source, error, time.monotonic())
        else:
            shares = self._pulls_done.setdefault(done.id, [])
            shares.append(done)
            self._core.transports.update(done.transports)
            if len(shares) <= len(self._followers):
                return
            del self._pulls_done[done.id]
            error = next((share.error for share in shares if share.error), None)
            size_bytes = sum(share.size_bytes for share in shares)
            self._core.pull_done(done.id, size_bytes, error, time.monotonic())
        self._flush()

    def link_lost(self, link: PeerLink, cause: str) -> None:
        self._core.link_lost(link, cause, time.monotonic())
        self._flush()

    def tick(self) -> None:
        self._core.tick(time.monotonic())
        self._flush()

    def _flush(self) -> None:
        self._flush_is_due = False
        for command in self._core.commands(time.monotonic()):
            match command:
                case Send(link, message):
                    self._connections.send(link, message)
                case RunStep(plan):
                    self._steps_began.append(time.monotonic())
                    self._tell_followers(StepOrder(plan))
                    self._executor.step(plan, self.rank_done)
                case Pull(id, source, source_blocks, target_blocks):
                    order = PullOrder(id, source, source_blocks, target_blocks)
                    self._tell_followers(order)
                    self._executor.pull(order, self.rank_done)
                case CompileGrammar() | ReleaseGrammar() if self._sampler:
                    self._connections.send(self._sampler, command)
                case CompileGrammar() | ReleaseGrammar():
                    self._executor.grammar(command, self.rank_done)
                case Prove(source):
                    self._tell_followers(ProofOrder(source))
                    self._executor.prove(ProofOrder(source), self.rank_done)
                case Restart(cause):
                    self._crash(WorkerError(cause))
                case Warn(text):
                    self._warn(text)

    def _tell_followers(self, order: StepOrder | PullOrder | ProofOrder) -> None:
        for address in self._followers:
            self._connections.send(address, order)
