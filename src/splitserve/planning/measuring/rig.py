"""Real ranks, started as `serve` starts them. The profiler orders their steps itself."""

import asyncio
import secrets
import time

from splitserve.core.commands import Link
from splitserve.planning.costs.fitting import Sample
from splitserve.planning.measuring.probes import Plans, Probe, Span
from splitserve.runtime.channel import AnyMessage
from splitserve.runtime.launchers.choice import worker_network
from splitserve.runtime.launchers.local import LocalLauncher
from splitserve.runtime.supervised import Supervised
from splitserve.runtime.supervisor import Supervisor
from splitserve.runtime.switchboard import Switchboard
from splitserve.spec import ranks
from splitserve.spec.config import EngineConfig
from splitserve.spec.errors import WorkerError
from splitserve.spec.peers import Address
from splitserve.spec.plan import StepPlan
from splitserve.spec.steps import step_shape

Order = ranks.StepOrder | ranks.PullOrder | ranks.ProofOrder


class Rig:
    """Whether `start` returns or fails, `close` must follow."""

    def __init__(
        self, config: EngineConfig, settings: list[ranks.InstanceSettings], threads: int
    ) -> None:
        self._config = config
        self._launcher = LocalLauncher(threads)
        self._supervisor = Supervisor(settings, self._launcher, self._on_change, restarts=False)
        self._switchboard: Switchboard | None = None
        self._inboxes: dict[Link, asyncio.Queue[AnyMessage | WorkerError]] = {}

    async def start(self, kv_tokens: int) -> list["Remote"]:
        """Probes will range over `kv_tokens` of each pool, or all of a smaller one."""
        host = await self._launcher.connect()
        network = worker_network(self._config, secrets.token_hex(32), host)
        await self._supervisor.start(network, self._config.startup_timeout)
        # A rank that is lost is the supervisor's to explain.
        self._switchboard = Switchboard(network, self._on_message, lambda link, cause: None)
        remotes = [Remote(self, each, kv_tokens) for each in self._supervisor.instances.values()]
        self._inboxes = {address: asyncio.Queue() for each in remotes for address in each.addresses}
        for remote in remotes:
            await remote.fill_pool()
        return remotes

    async def close(self) -> None:
        await self._supervisor.close()
        if self._switchboard:
            await self._switchboard.close()

    def send(self, address: Address, order: Order) -> None:
        assert self._switchboard is not None
        self._switchboard.send(address, order)

    async def answer(self, address: Address) -> AnyMessage:
        timeout_s = self._config.step_timeout
        try:
            answer = await asyncio.wait_for(self._inboxes[address].get(), timeout_s)
        except TimeoutError:
            raise WorkerError(f"a step passed --step-timeout {timeout_s:g}") from None
        if isinstance(answer, WorkerError):
            raise answer
        return answer

    def _on_message(self, link: Link, message: AnyMessage) -> None:
        self._inboxes[link].put_nowait(message)

    def _on_change(self, instance: Supervised) -> None:
        if instance.error:
            for inbox in self._inboxes.values():
                inbox.put_nowait(WorkerError(instance.error))


class Remote:
    """One instance of a rig."""

    def __init__(self, rig: Rig, instance: Supervised, kv_tokens: int) -> None:
        assert instance.info is not None
        self._rig = rig
        self.info, self.settings = instance.info, instance.settings
        self.addresses = [rank.hello.contact.address for rank in instance.ranks if rank.hello]
        block_size = self.settings.block_size
        self.blocks = min(self.info.kv_tokens, kv_tokens) // block_size
        self.first_touch_s = 0.0  # for a token
        self._plans = Plans(self.blocks, block_size, self.settings.model.spec.vocab_size)

    async def fill_pool(self) -> None:
        """Pages that were never written are all one page of zeros, which stays in cache."""
        settings = self.settings
        length = min(settings.block_size, settings.max_step_tokens, settings.max_model_len)
        await self.time((Span(0, length),))
        copies = [(0, block) for block in range(1, self.blocks)]
        order = ranks.StepOrder(StepPlan([], [], [], copies))
        fresh_s, again_s = [_slowest(await self._ask(order)) for _ in range(2)]
        self.first_touch_s = max(0.0, fresh_s - again_s) / (self.blocks * settings.block_size)

    async def time(self, probe: Probe, threads: int = 0) -> Sample:
        """By the clock of the slowest rank. With a pipeline, that is a pass through all stages."""
        plan = self._plans.of(probe, threads)
        orders = [ranks.StepOrder(plan)]
        if self.settings.on_device:
            # The first of two compiles what is new. Without a pipeline, a GPU is kept a step ahead.
            orders.append(ranks.StepOrder(self._plans.of(probe)))
            if self.settings.layout.pp > 1:
                await self._ask(orders.pop())
        return Sample(step_shape(plan.chunks), _slowest(await self._ask(*orders)))

    async def meet(self, source: "Remote") -> None:
        """Settle which transport reaches it, as a router has instances do."""
        for answer in await self._ask(ranks.ProofOrder(source.info)):
            if isinstance(answer, ranks.ProofDone) and answer.error:
                raise WorkerError(answer.error)

    async def time_pull(self, source: "Remote", blocks: int) -> tuple[int, float]:
        """The bytes that the busiest rank pulled, and the seconds from the order to the answer."""
        there, here = source._plans.take_blocks(blocks), self._plans.take_blocks(blocks)
        began = time.monotonic()
        answers = await self._ask(ranks.PullOrder(0, source.info, there, here))
        seconds = time.monotonic() - began
        pulls = [each for each in answers if isinstance(each, ranks.PullDone)]
        if error := next((each.error for each in pulls if each.error), None):
            raise WorkerError(error)
        return max(each.size_bytes for each in pulls), seconds

    async def _ask(self, *orders: Order) -> list[AnyMessage]:
        """Every rank's answer to the last."""
        for order in orders:
            for address in self.addresses:
                self._rig.send(address, order)
        answers = [await self._rig.answer(address) for _ in orders for address in self.addresses]
        return answers[-len(self.addresses) :]


def _slowest(answers: list[AnyMessage]) -> float:
    return max(each.seconds for each in answers if isinstance(each, ranks.StepDone))
