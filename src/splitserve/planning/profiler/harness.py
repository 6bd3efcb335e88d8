"""Real ranks, started as `serve` starts them. The profiler sends them steps directly."""

import asyncio
import random
import secrets
import time
from functools import partial

from splitserve.config.engine import EngineConfig
from splitserve.config.network import Address
from splitserve.core.commands import PeerLink
from splitserve.errors import WorkerError
from splitserve.models.footprint import kv_token_bytes, weight_bytes
from splitserve.planning.costs.fitting import TimedStep
from splitserve.planning.profiler.pool import ProfiledPool, profiled_blocks
from splitserve.planning.profiler.step_cases import ChunkSpec, StepCase
from splitserve.protocol import rank_messages, step
from splitserve.protocol.launch import InstanceConfig
from splitserve.protocol.request import Sampling
from splitserve.protocol.step import RankCommand, StepPlan
from splitserve.protocol.step_shape import step_shape
from splitserve.runtime.launchers.choice import worker_network
from splitserve.runtime.launchers.local import LocalLauncher
from splitserve.runtime.rpc.channel import AnyMessage
from splitserve.runtime.rpc.connection_pool import ConnectionPool
from splitserve.runtime.supervisor.instance_state import SupervisedInstance
from splitserve.runtime.supervisor.supervisor import Supervisor


def host_bytes(config: InstanceConfig) -> int:
    spec, dtype = config.model.spec, config.dtype
    room = profiled_blocks(config) * config.cache.block_size
    return weight_bytes(spec, dtype) + room * kv_token_bytes(spec, dtype)


class Harness:
    """Whether `start` returns or fails, `close` must follow."""

    def __init__(self, config: EngineConfig, instances: list[InstanceConfig], threads: int) -> None:
        self.size_bytes = sum(map(host_bytes, instances))
        self.instances: list[ProfiledInstance] = []
        self._engine_config = config
        self._launcher = LocalLauncher(threads)
        self._supervisor = Supervisor(instances, self._launcher, self._on_change, restart=False)
        self._connections: ConnectionPool | None = None
        self._inboxes: dict[PeerLink, asyncio.Queue[AnyMessage | WorkerError]] = {}

    async def start(self) -> None:
        host = await self._launcher.connect()
        network = worker_network(self._engine_config, secrets.token_hex(32), host)
        await self._supervisor.start(network)
        # The supervisor reports a lost rank, with the cause.
        self._connections = ConnectionPool(network, self._on_message, lambda link, cause: None)
        for supervised in self._supervisor.instances.values():
            self.instances.append(instance := ProfiledInstance(self, supervised))
            self._inboxes |= {address: asyncio.Queue() for address in instance.addresses}
        for instance in self.instances:
            await instance.fill_pool()

    async def close(self) -> None:
        await self._supervisor.close()
        if self._connections:
            await self._connections.close()

    async def ask(self, addresses: list[Address], *orders: RankCommand) -> list[AnyMessage]:
        """Sends each order to each rank, and returns the ranks' answers to the last one."""
        assert self._connections is not None
        for order in orders:
            for address in addresses:
                self._connections.send(address, order)
        answers = [await self._answer(address) for _ in orders for address in addresses]
        return answers[-len(addresses) :]

    async def _answer(self, address: Address) -> AnyMessage:
        timeout_s = self._engine_config.step_timeout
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

    def __init__(self, harness: Harness, instance: SupervisedInstance) -> None:
        assert instance.info is not None
        self.info, self.config = instance.info, instance.config
        self.addresses = [rank.hello.contact.address for rank in instance.ranks if rank.hello]
        self._ask = partial(harness.ask, self.addresses)
        spec, block_size = self.config.model.spec, self.config.cache.block_size
        self.pool = ProfiledPool(self.config, self.info.kv_tokens // block_size)
        self.first_touch_s = 0.0  # for a token
        self._vocab = range(spec.vocab_size)
        self._rng = random.Random(0)

    async def fill_pool(self) -> None:
        """Writes every block. Unwritten memory maps to one zero page, which is too fast to read."""
        config, block_size = self.config, self.config.cache.block_size
        length = min(block_size, config.scheduler.max_num_batched_tokens, config.max_model_len)
        await self.time((ChunkSpec(0, length),))
        copies = [(table[0], block) for table in self.pool.tables for block in table[1:]]
        order = StepPlan([], [], [], copies)
        fresh_s, again_s = [_slowest(await self._ask(order)) for _ in range(2)]
        block_s = max(0.0, fresh_s - again_s) / max(1, len(copies))
        self.first_touch_s = block_s * config.block_demand.state_blocks.count(0) / block_size

    async def time(self, case: StepCase, threads: int = 0) -> TimedStep:
        """By the clock of the slowest rank. With a pipeline, that is a pass through all stages."""
        # Only the native back end can change its threads.
        plan = self._plan(case, threads if self.config.backend == "native" else 0)
        orders = [plan]
        if self.config.on_device:
            # The first of two compiles what is new. Without a pipeline, a GPU is kept a step ahead.
            orders.append(self._plan(case))
            if self.config.layout.pp > 1:
                await self._ask(orders.pop())
        return TimedStep(step_shape(plan.chunks), _slowest(await self._ask(*orders)))

    async def handshake(self, source: "ProfiledInstance") -> None:
        """Runs the KV handshake with `source`, which picks the transport."""
        for answer in await self._ask(step.VerifyPeer(source.info)):
            if isinstance(answer, rank_messages.HandshakeDone) and answer.error:
                raise WorkerError(answer.error)

    async def time_pull(self, source: "ProfiledInstance", blocks: int) -> tuple[int, float]:
        """The bytes that the busiest rank pulled, and the seconds from the order to the answer.

        Each cache group moves up to `blocks`, whatever it holds.
        """
        pairs = zip(source.pool.tables, self.pool.tables, strict=True)
        counts = [min(blocks, len(theirs), len(ours)) for theirs, ours in pairs]
        there, here = source.pool.take(counts), self.pool.take(counts)
        pull = step.PullKV(0, source.info, there, here)
        began = time.monotonic()
        answers = await self._ask(pull)
        seconds = time.monotonic() - began
        pulls = [each for each in answers if isinstance(each, rank_messages.PullDone)]
        if error := next((each.error for each in pulls if each.error), None):
            raise WorkerError(error)
        return max(each.size_bytes for each in pulls), seconds

    def _plan(self, case: StepCase, threads: int = 0) -> StepPlan:
        chunks = []
        for sequence, (start, length, samples) in enumerate(case):
            end = start + length
            token_ids = self._rng.choices(self._vocab, k=length)
            tables = self.pool.sequence(self.config.cache.blocks_for(end))
            rows = [step.SamplingMetadata(Sampling(), end, end, [])] if samples else []
            chunks.append(step.Chunk(sequence, start, token_ids, tables, rows, length > 1))
        return StepPlan([], [], chunks, threads=threads)


def _slowest(answers: list[AnyMessage]) -> float:
    return max(each.seconds for each in answers if isinstance(each, rank_messages.StepDone))
