"""Rank 0's second job: drive the instance's core, and fan its commands out to every rank."""

import asyncio
import time
from collections import deque
from collections.abc import Callable

from splitserve.config.network import Address
from splitserve.core.commands import PeerLink, Restart, Send, Warn
from splitserve.core.factory import make_instance
from splitserve.errors import WorkerError
from splitserve.protocol.expert_load import ExpertLoad
from splitserve.protocol.launch import InstanceConfig
from splitserve.protocol.messages import Message
from splitserve.protocol.rank_messages import (
    CompileDone,
    HandshakeDone,
    PullDone,
    PullStuck,
    RankResult,
    StepDone,
)
from splitserve.protocol.step import CompileGrammar, ReleaseGrammar, StepPlan
from splitserve.runtime.rank.executor import Executor
from splitserve.runtime.rpc.connection_pool import ConnectionPool


class Leader:
    def __init__(
        self,
        config: InstanceConfig,
        num_blocks: int,
        incarnation: int,
        followers: list[Address],
        executor: Executor,
        connections: ConnectionPool,
        warn: Callable[[str], None],
        crash: Callable[[Exception], None],
    ) -> None:
        self._core = make_instance(config, num_blocks, incarnation)
        self._followers = followers
        sampler = config.layout.size - config.layout.tp  # the last stage's first rank
        self._sampler = followers[sampler - 1] if sampler else None
        self._executor = executor
        self._connections = connections
        self._warn = warn
        self._crash = crash
        self._steps_done: list[deque[StepDone]] = [deque() for _ in range(config.layout.size)]
        self._pulls_done: dict[int, list[PullDone]] = {}
        self._handshakes_done: dict[int, list[HandshakeDone]] = {}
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
        """A step, a pull or a handshake is over when every rank has finished its share."""
        if isinstance(done, CompileDone):
            self._core.compile_done(done.sequence, done.error, time.monotonic())
        elif isinstance(done, StepDone):
            self._steps_done[done.rank].append(done)
            if done.experts:
                loads = self._core.expert_load or [ExpertLoad()] * len(self._steps_done)
                loads[done.rank], self._core.expert_load = done.experts, loads
            if not all(self._steps_done):
                return
            self._steps_began.popleft()
            sampled = [token for rank in self._steps_done for token in rank.popleft().sampled]
            self._core.step_done(sampled, time.monotonic())
        elif isinstance(done, PullStuck):
            self._core.pull_stuck(done.id, done.error, time.monotonic())
        elif isinstance(done, HandshakeDone):
            results = self._handshakes_done.setdefault(done.source, [])
            results.append(done)
            if len(results) <= len(self._followers):
                return
            del self._handshakes_done[done.source]
            error = next((each.error for each in results if each.error), None)
            self._core.handshake_done(done.source, error, time.monotonic())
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
                case Restart(cause):
                    self._crash(WorkerError(cause))
                case Warn(text):
                    self._warn(text)
                case CompileGrammar() | ReleaseGrammar() if self._sampler:
                    self._connections.send(self._sampler, command)
                case CompileGrammar() | ReleaseGrammar():
                    self._executor.submit(command, self.rank_done)
                case _:
                    if isinstance(command, StepPlan):
                        self._steps_began.append(time.monotonic())
                    for address in self._followers:
                        self._connections.send(address, command)
                    self._executor.submit(command, self.rank_done)
