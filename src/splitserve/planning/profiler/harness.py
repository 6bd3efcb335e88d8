"""Real ranks, started as `serve` starts them. The profiler sends them steps directly."""

import asyncio
import secrets
import time

from splitserve.config.engine import EngineConfig
from splitserve.config.network import Address
from splitserve.core.commands import PeerLink
from splitserve.errors import WorkerError
from splitserve.planning.costs.fitting import TimedStep
from splitserve.planning.profiler.step_cases import ChunkSpec, StepCase, StepPlanBuilder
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

    def __init__(self, config: EngineConfig, instances: list[InstanceConfig], threads: int) -> None:
        self._config = config
        self._launcher = LocalLauncher(threads)
        self._supervisor = Supervisor(instances, self._launcher, self._on_change, restart=False)
        self._connections: ConnectionPool | None = None
        self._inboxes: dict[PeerLink, asyncio.Queue[AnyMessage | WorkerError]] = {}

    async def start(self, kv_tokens: int) -> list["ProfiledInstance"]:
        """The timed steps will range over `kv_tokens` of each pool, or all of a smaller one."""
        host = await self._launcher.connect()
        network = worker_network(self._config, secrets.token_hex(32), host)
        await self._supervisor.start(network)
        # The supervisor reports a lost rank, with the cause.
        self._connections = ConnectionPool(network, self._on_message, lambda link, cause: None)
        started = [
            ProfiledInstance(self, each, kv_tokens) for each in self._supervisor.instances.values()
        ]
        self._inboxes = {address: asyncio.Queue() for each in started for address in each.addresses}
        for instance in started:
            await instance.fill_pool()
        return started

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


class ProfiledInstance:
    """One instance of a harness."""

    def __init__(self, harness: Harness, instance: SupervisedInstance, kv_tokens: int) -> None:
        assert instance.info is not None
        self._harness = harness
        self.info, self.config = instance.info, instance.config
        self.addresses = [rank.hello.contact.address for rank in instance.ranks if rank.hello]
        block_size = self.config.cache.block_size
        self.blocks = min(self.info.kv_tokens, kv_tokens) // block_size
        self.first_touch_s = 0.0  # for a token
        spec = self.config.model.spec
        self._plans = StepPlanBuilder(
            self.blocks, block_size, spec.vocab_size, len(spec.cache_groups)
        )

    async def fill_pool(self) -> None:
        """Writes every block. Unwritten memory maps to one zero page, which is too fast to read."""
        config = self.config
        length = min(
            config.cache.block_size,
            config.scheduler.max_num_batched_tokens,
            config.max_model_len,
        )
        await self.time((ChunkSpec(0, length),))
        copies = [
            (0, block) for block in range(1, self.blocks * len(config.model.spec.cache_groups))
        ]
        order = StepPlan([], [], [], copies)
        fresh_s, again_s = [_slowest(await self._ask(order)) for _ in range(2)]
        self.first_touch_s = max(0.0, fresh_s - again_s) / (self.blocks * config.cache.block_size)

    async def time(self, case: StepCase, threads: int = 0) -> TimedStep:
        """By the clock of the slowest rank. With a pipeline, that is a pass through all stages."""
        plan = self._plans.of(case, threads)
        orders = [plan]
        if self.config.on_device:
            # The first of two compiles what is new. Without a pipeline, a GPU is kept a step ahead.
            orders.append(self._plans.of(case))
            if self.config.layout.pp > 1:
                await self._ask(orders.pop())
        return TimedStep(step_shape(plan.chunks), _slowest(await self._ask(*orders)))

    async def handshake(self, source: "ProfiledInstance") -> None:
        """Runs the KV handshake with `source`, which picks the transport."""
        for answer in await self._ask(VerifyPeer(source.info)):
            if isinstance(answer, rank_messages.HandshakeDone) and answer.error:
                raise WorkerError(answer.error)

    async def time_pull(self, source: "ProfiledInstance", blocks: int) -> tuple[int, float]:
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
        """Sends each to every rank, and returns the ranks' answers to the last one."""
        for order in orders:
            for address in self.addresses:
                self._harness.send(address, order)
        answers = [
            await self._harness.answer(address) for _ in orders for address in self.addresses
        ]
        return answers[-len(self.addresses) :]


def _slowest(answers: list[AnyMessage]) -> float:
    return max(each.seconds for each in answers if isinstance(each, rank_messages.StepDone))
