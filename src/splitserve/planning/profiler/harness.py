"""Real ranks, started as `serve` starts them. The profiler orders their steps itself."""

import asyncio
import secrets
import time

from splitserve.config.engine import EngineConfig
from splitserve.config.network import Address
from splitserve.core.commands import PeerLink
from splitserve.errors import WorkerError
from splitserve.planning.costs.fitting import Sample
from splitserve.planning.profiler.step_cases import Plans, Probe, Span
from splitserve.protocol import rank_messages
from splitserve.protocol.launch import InstanceConfig
from splitserve.protocol.step import BlockCopies, PullKV, RankCommand, StepPlan, VerifyPeer
from splitserve.protocol.step_shape import step_shape
from splitserve.runtime.launchers.choice import worker_network
from splitserve.runtime.launchers.local import LocalLauncher
from splitserve.runtime.rpc.channel import AnyMessage
from splitserve.runtime.rpc.connection_pool import ConnectionPool
from splitserve.runtime.supervisor.instance_state import SupervisedInstance
from splitserve.runtime.supervisor.supervisor import Supervisor


class Harness:
    """Whether `start` returns or fails, `close` must follow."""

    def __init__(self, config: EngineConfig, settings: list[InstanceConfig], threads: int) -> None:
        self._config = config
        self._launcher = LocalLauncher(threads)
        self._supervisor = Supervisor(settings, self._launcher, self._on_change, restart=False)
        self._connections: ConnectionPool | None = None
        self._inboxes: dict[PeerLink, asyncio.Queue[AnyMessage | WorkerError]] = {}

    async def start(self, kv_tokens: int) -> list["Remote"]:
        """Probes will range over `kv_tokens` of each pool, or all of a smaller one."""
        host = await self._launcher.connect()
        network = worker_network(self._config, secrets.token_hex(32), host)
        await self._supervisor.start(network)
        # A rank that is lost is the supervisor's to explain.
        self._connections = ConnectionPool(network, self._on_message, lambda link, cause: None)
        remotes = [Remote(self, each, kv_tokens) for each in self._supervisor.instances.values()]
        self._inboxes = {address: asyncio.Queue() for each in remotes for address in each.addresses}
        for remote in remotes:
            await remote.fill_pool()
        return remotes

    async def close(self) -> None:
        await self._supervisor.close()
        if self._connections:
            await self._connections.close()

    def send(self, address: Address, order: RankCommand) -> None:
        assert self._connections is not None
        self._connections.send(address, order)

    async def answer(self, address: Address) -> AnyMessage:
        timeout_s = self._config.step_timeout
        try:
            answer = await asyncio.wait_for(self._inboxes[address].get(), timeout_s)
        except TimeoutError:
            raise WorkerError(f"a step passed --step-timeout {timeout_s:g}") from None
        if isinstance(answer, WorkerError):
            raise answer
        return answer

    def _on_message(self, link: PeerLink, message: AnyMessage) -> None:
        self._inboxes[link].put_nowait(message)

    def _on_change(self, instance: SupervisedInstance) -> None:
        if instance.error:
            for inbox in self._inboxes.values():
                inbox.put_nowait(WorkerError(instance.error))


class Remote:
    """One instance of a rig."""

    def __init__(self, rig: Harness, instance: SupervisedInstance, kv_tokens: int) -> None:
        assert instance.info is not None
        self._rig = rig
        self.info, self.settings = instance.info, instance.config
        self.addresses = [rank.hello.contact.address for rank in instance.ranks if rank.hello]
        block_size = self.settings.cache.block_size
        self.blocks = min(self.info.kv_tokens, kv_tokens) // block_size
        self.first_touch_s = 0.0  # for a token
        self._plans = Plans(self.blocks, block_size, self.settings.model.spec)

    async def fill_pool(self) -> None:
        """Pages that were never written are all one page of zeros, which stays in cache."""
        settings = self.settings
        length = min(
            settings.cache.block_size,
            settings.scheduler.max_num_batched_tokens,
            settings.max_model_len,
        )
        await self.time((Span(0, length),))
        copies = [
            (0, block) for block in range(1, self.blocks * len(settings.model.spec.cache_groups))
        ]
        order = StepPlan([], [], [], copies)
        fresh_s, again_s = [_slowest(await self._ask(order)) for _ in range(2)]
        self.first_touch_s = max(0.0, fresh_s - again_s) / (self.blocks * settings.cache.block_size)

    async def time(self, probe: Probe, threads: int = 0) -> Sample:
        """By the clock of the slowest rank. With a pipeline, that is a pass through all stages."""
        plan = self._plans.of(probe, threads)
        orders = [plan]
        if self.settings.on_device:
            # The first of two compiles what is new. Without a pipeline, a GPU is kept a step ahead.
            orders.append(self._plans.of(probe))
            if self.settings.layout.pp > 1:
                await self._ask(orders.pop())
        return Sample(step_shape(plan.chunks), _slowest(await self._ask(*orders)))

    async def meet(self, source: "Remote") -> None:
        """Settle which transport reaches it, as a router has instances do."""
        for answer in await self._ask(VerifyPeer(source.info)):
            if isinstance(answer, rank_messages.HandshakeDone) and answer.error:
                raise WorkerError(answer.error)

    async def time_pull(self, source: "Remote", blocks: int) -> tuple[int, float]:
        """The bytes that the busiest rank pulled, and the seconds from the order to the answer."""
        there, here = source._plans.take_tables(blocks), self._plans.take_tables(blocks)
        began = time.monotonic()
        answers = await self._ask(PullKV(0, source.info, list(map(BlockCopies, there, here))))
        seconds = time.monotonic() - began
        pulls = [each for each in answers if isinstance(each, rank_messages.PullDone)]
        if error := next((each.error for each in pulls if each.error), None):
            raise WorkerError(error)
        return max(each.size_bytes for each in pulls), seconds

    async def _ask(self, *orders: RankCommand) -> list[AnyMessage]:
        """Every rank's answer to the last."""
        for order in orders:
            for address in self.addresses:
                self._rig.send(address, order)
        answers = [await self._rig.answer(address) for _ in orders for address in self.addresses]
        return answers[-len(self.addresses) :]


def _slowest(answers: list[AnyMessage]) -> float:
    return max(each.seconds for each in answers if isinstance(each, rank_messages.StepDone))
