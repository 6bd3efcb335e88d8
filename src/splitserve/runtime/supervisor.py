"""Starts instances through a launcher, and turns any rank's death or silence into a named error.

    starting -> ready -> failed or stopped

An instance is only as good as its every rank, so one failure ends them all.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from splitserve.core.commands import Link
from splitserve.runtime.channel import AnyMessage
from splitserve.runtime.launchers.base import Launcher
from splitserve.runtime.switchboard import Switchboard
from splitserve.spec import ranks
from splitserve.spec.errors import WorkerError
from splitserve.spec.network import Network
from splitserve.spec.peers import Fingerprint, InstanceInfo
from splitserve.spec.ranks import InstanceSettings, RankId, RankLaunch
from splitserve.spec.status import InstanceState

logger = logging.getLogger("splitserve")

_WATCH_S = 0.25
_PROGRESS_S = 5.0
_STARTING_GRACE_S = 20.0  # imports hold the interpreter, so a starting rank may beat less often
_ROOT_CAUSE_WAIT_S = 1.0


@dataclass
class _Rank:
    id: RankId
    link: Link | None = None
    hello: ranks.Hello | None = None
    loaded: ranks.Loaded | None = None
    silent_s: float = 0.0
    blames_peer: bool = False  # then its own exit is no news

    def __str__(self) -> str:
        return f"{self.id} (pid {self.hello.pid})" if self.hello else str(self.id)


@dataclass
class Supervised:
    settings: InstanceSettings
    state: InstanceState = "starting"
    info: InstanceInfo | None = None
    error: str | None = None
    ranks: list[_Rank] = field(default_factory=list)

    @property
    def pids(self) -> list[int]:
        return [rank.hello.pid for rank in self.ranks if rank.hello]


class Supervisor:
    def __init__(
        self,
        settings: list[InstanceSettings],
        launcher: Launcher,
        on_failure: Callable[[Supervised], None],
    ) -> None:
        self.instances = {each.id: Supervised(each) for each in settings}
        for name, instance in self.instances.items():
            instance.ranks = [_Rank(RankId(name, r)) for r in range(instance.settings.layout.size)]
        self._launcher = launcher
        self._on_failure = on_failure
        self._by_link: dict[Link, _Rank] = {}
        self._changed = asyncio.Event()
        self._switchboard: Switchboard | None = None
        self._watcher: asyncio.Task[None] | None = None

    async def start(self, network: Network, timeout_s: float) -> None:
        self._switchboard = Switchboard(network, self._on_message, self._on_lost)
        address = self._switchboard.listen()
        launches = [
            RankLaunch(
                instance=each.settings, rank=rank.id.rank, supervisor=address, network=network
            )
            for each in self.instances.values()
            for rank in each.ranks
        ]
        await self._launcher.launch(launches, self._on_exit)
        self._watcher = asyncio.create_task(self._watch())
        await self._wait_until_ready(timeout_s)

    def suspect(self, instance: str, cause: str) -> None:
        """Fail an instance for a symptom, unless the cause behind it is reported first."""
        loop = asyncio.get_running_loop()
        loop.call_later(_ROOT_CAUSE_WAIT_S, self._fail, self.instances[instance], cause)

    async def close(self) -> None:
        for instance in self.instances.values():
            if instance.state != "failed":
                instance.state = "stopped"
        self._changed.set()
        if self._watcher:
            self._watcher.cancel()
        await self._launcher.close()
        if self._switchboard:
            await self._switchboard.close()

    async def _wait_until_ready(self, timeout_s: float) -> None:
        began = time.monotonic()
        while True:
            self._changed.clear()
            for each in self.instances.values():
                if each.state in ("failed", "stopped"):
                    raise WorkerError(each.error or "the deployment was closed while it started")
            late = ", ".join(
                f"{rank.id} ({'loading weights' if rank.hello else 'starting'})"
                for each in self.instances.values()
                for rank in each.ranks
                if not rank.loaded
            )
            if not late:
                return
            waited_s = time.monotonic() - began
            if waited_s >= timeout_s:
                raise WorkerError(
                    f"not ready after {timeout_s:g} s: {late}; raise --startup-timeout"
                )
            try:
                await asyncio.wait_for(self._changed.wait(), min(_PROGRESS_S, timeout_s - waited_s))
            except TimeoutError:
                logger.info("waiting for %s", late)

    async def _watch(self) -> None:
        while True:
            # Silence is counted in our own wakings, so our being suspended convicts nobody.
            await asyncio.sleep(_WATCH_S)
            for instance in self.instances.values():
                for rank in instance.ranks:
                    rank.silent_s += _WATCH_S
                    grace_s = 0 if rank.loaded else _STARTING_GRACE_S
                    limit_s = instance.settings.worker_timeout_s + grace_s
                    if rank.silent_s > limit_s:
                        self._fail(instance, f"{rank} is frozen: it was silent for {limit_s:g} s")

    def _on_message(self, link: Link, message: AnyMessage) -> None:
        if isinstance(message, ranks.Hello):
            self._on_hello(link, message)
        rank = self._by_link.get(link)
        if rank is None:
            return
        rank.silent_s = 0.0
        instance = self.instances[rank.id.instance]
        match message:
            case ranks.Loaded():
                rank.loaded = message
                self._on_loaded(instance)
            case ranks.Beat(step_s) if step_s > instance.settings.step_timeout_s:
                limit_s = instance.settings.step_timeout_s
                self._fail(instance, f"{rank} is stuck: a step passed --step-timeout {limit_s:g}")
            case ranks.Notice(text):
                logger.warning("%s: %s", rank.id.instance, text)
            case ranks.Crashed(cause, blames_peer=True):
                rank.blames_peer = True
                self.suspect(rank.id.instance, f"{rank} failed: {cause}")
            case ranks.Crashed(cause):
                self._fail(instance, f"{rank} failed: {cause}")

    def _on_hello(self, link: Link, hello: ranks.Hello) -> None:
        instance = self.instances.get(hello.id.instance)
        rank = next((r for r in instance.ranks if r.id == hello.id), None) if instance else None
        if instance is None or rank is None or rank.hello:
            return
        rank.link, rank.hello = link, hello
        self._by_link[link] = rank
        contacts = [each.hello.contact for each in instance.ranks if each.hello]
        if len(contacts) == len(instance.ranks):
            logger.info("%s: loading weights (%s)", rank.id.instance, instance.settings.layout)
            for each in instance.ranks:
                assert self._switchboard is not None
                assert each.link is not None
                self._switchboard.send(each.link, ranks.Roster(contacts))

    def _on_loaded(self, instance: Supervised) -> None:
        loaded = [rank.loaded for rank in instance.ranks if rank.loaded]
        hello, settings = instance.ranks[0].hello, instance.settings
        if hello is None or len(loaded) < len(instance.ranks) or instance.state != "starting":
            return
        if len(formats := sorted({each.kv_format for each in loaded})) > 1:
            self._fail(instance, f"the ranks of {settings.id} keep KV in unlike formats: {formats}")
            return
        instance.state = "ready"
        instance.info = InstanceInfo(
            id=settings.id,
            address=hello.contact.address,
            layout=settings.layout,
            backend=loaded[0].backend,
            fingerprint=Fingerprint(
                model=settings.model.digest,
                dtype=settings.dtype,
                block_size=settings.block_size,
                kv_format=loaded[0].kv_format,
            ),
            kv_tokens=settings.num_blocks * settings.block_size,
            endpoints=[each.endpoint for each in loaded],
        )
        logger.info(
            "%s: ready on %s, with KV room for %s tokens",
            settings.id,
            instance.info.backend,
            f"{instance.info.kv_tokens:,}",
        )
        self._changed.set()

    def _on_lost(self, link: Link, cause: str) -> None:
        if rank := self._by_link.pop(link, None):
            self.suspect(rank.id.instance, f"{rank} is out of reach: {cause}")

    def _on_exit(self, rank_id: RankId, cause: str) -> None:
        instance = self.instances[rank_id.instance]
        rank = instance.ranks[rank_id.rank]
        if not rank.blames_peer:
            self._fail(instance, f"{rank} {cause}")

    def _fail(self, instance: Supervised, cause: str) -> None:
        if instance.state in ("failed", "stopped"):
            return
        instance.state, instance.error = "failed", cause
        self._launcher.kill(instance.settings.id)
        self._changed.set()
        self._on_failure(instance)
