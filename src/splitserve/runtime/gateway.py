"""A router alone: instances that others started announce themselves, and come and go."""

import asyncio
import logging
import time

from splitserve.core.recent import Recent
from splitserve.runtime.discovery.base import JoinUrl
from splitserve.runtime.discovery.boards import router_board
from splitserve.runtime.discovery.reach import RETRY_S, Patience
from splitserve.runtime.pairing import transports_in_use
from splitserve.runtime.router import Router
from splitserve.runtime.settings import length_limit
from splitserve.runtime.status import joined_status
from splitserve.spec.cluster import Announcement, Terms, seal, unseal
from splitserve.spec.config import EngineConfig
from splitserve.spec.errors import ConfigError, PeerError
from splitserve.spec.model import ModelSource
from splitserve.spec.network import Network
from splitserve.spec.peers import InstanceInfo
from splitserve.spec.status import InstanceStatus

logger = logging.getLogger("splitserve")

_REMEMBER_S = 60.0


class Gateway(Router):
    def __init__(
        self,
        config: EngineConfig,
        model: ModelSource,
        *,
        token: str,
        etcd: JoinUrl | None = None,
        join_timeout_s: float = 120.0,
    ) -> None:
        self._own_length_limit = length_limit(config, model)
        super().__init__(config, model, self._own_length_limit)
        self._token = token
        self._etcd = etcd
        self._join_timeout_s = join_timeout_s
        self._board = router_board(etcd) if etcd else None
        self._following: asyncio.Task[None] | None = None
        self._lost: dict[str, tuple[float, InstanceStatus]] = {}
        self._said: Recent[str, None] = Recent(_REMEMBER_S)

    def announce(self, notice: bytes) -> bytes:
        """Take an instance's notice, and return our terms. Raises `PeerError` for a bad notice."""
        info = unseal(self._token, notice, Announcement).instance
        if info and self._switchboard and not self._closing:
            self._consider(info)
        return self._sealed_terms()

    async def _start(self) -> None:
        self._connect(Network(token=self._token))
        if self._board and self._etcd:
            patience = Patience(self._etcd, self._join_timeout_s)
            while True:
                try:
                    await self._board.connect()
                    break
                except PeerError as error:
                    patience.failed(error)
                    await asyncio.sleep(RETRY_S)
            follow = self._board.follow(self._sealed_terms, self._on_notice)
            self._following = asyncio.create_task(follow)
        logger.info("waiting for instances to join")

    async def _stop(self) -> None:
        if self._following:
            self._following.cancel()
        if self._board:
            await self._board.close()

    def _instance_statuses(self) -> list[InstanceStatus]:
        statuses = [
            joined_status(each.info, "draining" if each.outlook.draining else "ready", each.load)
            for each in self._members.values()
            if each.load
        ]
        now = time.monotonic()
        self._lost = {name: lost for name, lost in self._lost.items() if lost[0] > now}
        return statuses + [status for _, status in self._lost.values()]

    def _terms(self) -> Terms:
        """An instance counts once it has answered, so a stale notice can't set the terms."""
        for member in self._members.values():
            if member.load:
                return Terms.of(member.info.fingerprint)
        # A CPU serves float16 as bfloat16, so that request pins nothing.
        dtype = None if self._config.dtype in ("auto", "float16") else self._config.dtype
        return Terms(model=self._model.digest, dtype=dtype, block_size=self._config.block_size)

    def _sealed_terms(self) -> bytes:
        return seal(self._token, self._terms())

    def _on_notice(self, notice: bytes) -> None:
        try:
            self.announce(notice)
        except PeerError as error:
            self._warn_once(f"ignoring an entry in {self._etcd}: {error}")

    def _consider(self, info: InstanceInfo) -> None:
        # If this is a new run at a known address, the old run's connection is about to be missed.
        if info.address in self._members:
            return
        if objection := self._terms().objection(info.fingerprint, "the cluster"):
            self._warn_once(f"refusing {info.id}: {objection}")
        else:
            self._add(info)

    def _on_usable(self, instance: InstanceInfo) -> None:
        # Those still being dialled were judged by the terms that held before this one answered.
        terms = Terms.of(instance.fingerprint)
        for member in list(self._members.values()):
            if objection := terms.objection(member.info.fingerprint, "the cluster"):
                self._remove(member.info, objection)
        self._lost.pop(instance.id, None)
        logger.info("%s has joined from %s (%s)", instance.id, instance.address, instance.layout)
        self._take_stock()

    def _on_unreachable(self, instance: InstanceInfo, cause: str) -> None:
        member = self._members.get(instance.address)
        if member and member.outlook.draining:
            logger.info("%s has left", instance.id)
        else:
            self._warn_once(cause)
            status = joined_status(instance, "failed", error=cause)
            self._lost[instance.id] = (time.monotonic() + _REMEMBER_S, status)
        self._remove(instance, cause)
        self._take_stock()

    def _take_stock(self) -> None:
        infos = [member.info for member in self._members.values() if member.load]
        self.max_model_len = min([self._own_length_limit, *(info.max_model_len for info in infos)])
        if self._config.mode != "colocated":
            try:
                self._handoffs.transport = transports_in_use(self._model.spec, infos)
            except ConfigError as error:
                self._warn_once(f"prompts will be computed twice: {error}")

    def _warn_once(self, text: str) -> None:
        """Notices come every second."""
        now = time.monotonic()
        self._said.forget_old(now)
        if text not in self._said:
            self._said.put(text, None, now)
            logger.warning("%s", text)
