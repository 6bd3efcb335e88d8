"""One instance by itself, kept announced to the routers of a cluster.

    find our address -> start the ranks, asking for the terms meanwhile -> announce, every second

Until a router has admitted it, a refusal or a long silence ends it. After that it outlasts both,
since the fault is then more likely the router's.
"""

import asyncio
import logging
import secrets

from splitserve.runtime.discovery.base import JoinUrl
from splitserve.runtime.discovery.boards import instance_board
from splitserve.runtime.discovery.reach import RETRY_S, Patience, address_that_reaches
from splitserve.runtime.launchers.choice import chosen_host, make_launcher, worker_network
from splitserve.runtime.settings import settle
from splitserve.runtime.supervised import Supervised
from splitserve.runtime.supervisor import Supervisor
from splitserve.spec.cluster import Announcement, Terms, WrongTokenError, seal, unseal
from splitserve.spec.config import EngineConfig
from splitserve.spec.errors import ConfigError, PeerError, WorkerError
from splitserve.spec.model import ModelSource
from splitserve.spec.network import TOKEN_VARIABLE
from splitserve.spec.status import Role

logger = logging.getLogger("splitserve")


class Joiner:
    def __init__(
        self,
        config: EngineConfig,
        model: ModelSource,
        *,
        role: Role,
        url: JoinUrl,
        token: str,
        join_timeout_s: float,
    ) -> None:
        self._config = config
        self._url = url
        self._token = token
        self._board = instance_board(url)
        self._patience = Patience(url, join_timeout_s)
        self._id = f"{'instance' if role == 'both' else role}-{secrets.token_hex(3)}"
        [self._settings] = settle(config, model, {self._id: role})
        self._launcher = make_launcher(config)
        self._supervisor = Supervisor(
            [self._settings], self._launcher, self._on_change, restarts=config.restart
        )
        self._changed = asyncio.Event()
        self._is_admitted = False
        self._trouble: str | None = None

    async def run(self) -> None:
        """Until it is cancelled or fails. Either way, `close` must follow."""
        parts = [asyncio.create_task(self._start()), asyncio.create_task(self._keep_announcing())]
        try:
            await asyncio.gather(*parts)
        finally:
            for part in parts:
                part.cancel()
            await asyncio.wait(parts)

    async def drain(self, timeout_s: float) -> None:
        logger.info("%s: draining, for at most %g s", self._id, timeout_s)
        if remaining := await self._supervisor.drain(timeout_s):
            logger.info("%s: leaving %d requests to the other instances", self._id, remaining)

    async def close(self) -> None:
        await asyncio.gather(self._supervisor.close(), self._board.close())

    async def _start(self) -> None:
        logger.info("starting %s for %s", self._id, self._settings.model.name)
        host = await self._launcher.connect()
        while self._config.launcher == "local" and not chosen_host(self._config):
            try:
                host = await address_that_reaches(self._url)
                break
            except PeerError as error:
                self._patience.failed(error)
                await asyncio.sleep(RETRY_S)
        network = worker_network(self._config, self._token, host)
        await self._supervisor.start(network, self._config.startup_timeout)

    async def _keep_announcing(self) -> None:
        while True:
            self._changed.clear()
            instance = self._supervisor.instances[self._id]
            if instance.state == "failed" and instance.info and not self._config.restart:
                raise WorkerError(instance.error)
            await self._announce(instance)
            try:
                await asyncio.wait_for(self._changed.wait(), RETRY_S)
            except TimeoutError:
                continue

    async def _announce(self, instance: Supervised) -> None:
        info = instance.info if instance.state == "ready" else None
        settings = self._settings
        ours = (
            info.fingerprint
            if info
            else Terms(
                model=settings.model.digest, dtype=settings.dtype, block_size=settings.block_size
            )
        )
        try:
            replies = await self._board.post(seal(self._token, Announcement(info)))
            terms = self._open(replies)
        except WrongTokenError:
            self._refused(f"its cluster token differs; set the same {TOKEN_VARIABLE} on both")
            return
        except PeerError as error:
            if not self._is_admitted:
                self._patience.failed(error)
            else:
                self._report(f"can't reach {self._url} ({error}); still trying")
            return
        objections = [each.objection(ours, "the cluster") for each in terms]
        if objections and all(objections):
            self._refused(str(objections[0]))
            return
        if self._trouble:
            self._trouble = None
            logger.info("%s: in touch with %s again", self._id, self._url)
        # Terms with no format are still open: another instance may yet settle them otherwise.
        if info and not self._is_admitted and Terms.of(info.fingerprint) in terms:
            self._is_admitted = True
            logger.info("%s has joined %s, from %s", self._id, self._url, info.address)

    def _open(self, replies: list[bytes]) -> list[Terms]:
        """The terms of the routers that we can read. Raises if there are routers, and none is."""
        terms, errors = [], []
        for reply in replies:
            try:
                terms.append(unseal(self._token, reply, Terms))
            except PeerError as error:
                errors.append(error)
        if errors and not terms:
            raise errors[0]
        return terms

    def _refused(self, objection: str) -> None:
        text = f"this instance can't join {self._url}: {objection}"
        if not self._is_admitted:
            raise ConfigError(text)
        self._report(text)

    def _report(self, trouble: str) -> None:
        if trouble != self._trouble:
            self._trouble = trouble
            logger.warning("%s: %s", self._id, trouble)

    def _on_change(self, _: Supervised) -> None:
        self._changed.set()
