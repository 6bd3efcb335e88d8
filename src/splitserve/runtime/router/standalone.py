"""A router alone: instances that others started announce themselves, and come and go."""

import asyncio
import logging
import time
from functools import partial

from splitserve.config.engine import EngineConfig
from splitserve.config.network import Network
from splitserve.core.commands import PeerLink
from splitserve.core.ttl_cache import TTLCache
from splitserve.errors import ConfigError, ModelError, PeerError
from splitserve.models.loader.threads import in_background
from splitserve.models.loader.version import weights_version
from splitserve.models.spec import ModelSource
from splitserve.protocol.instance_info import InstanceInfo
from splitserve.protocol.membership import (
    Announcement,
    Answer,
    CompatibilityKey,
    MemberStatus,
    registration_id_of,
    seal,
    unseal,
)
from splitserve.protocol.messages import InstanceReport
from splitserve.protocol.status import InstanceStatus
from splitserve.runtime.discovery.base import JoinUrl, etcd_registry
from splitserve.runtime.discovery.reach import JoinDeadline, pause
from splitserve.runtime.resolve_config import length_limit
from splitserve.runtime.router.router import Router
from splitserve.runtime.router.status import joined_status, member_status
from splitserve.runtime.router.transport_check import transports_in_use
from splitserve.runtime.rpc.channel import AnyMessage

logger = logging.getLogger("splitserve")

_REMEMBER_S = 60.0
_MAX_STRANGERS = 256


class StandaloneRouter(Router):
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
        self._changed = asyncio.Event()
        self._board = (
            etcd_registry(etcd, "routers", self._is_worth_keeping, self._changed.set)
            if etcd
            else None
        )
        self._settled: CompatibilityKey | None = None
        self._lost: dict[str, tuple[float, InstanceStatus]] = {}
        self._strangers: dict[str, None] = {}  # tickets of notices that we can't read, oldest first
        # These three are by incarnation.
        self._joined: set[int] = set()
        self._troubles: TTLCache[int, str] = TTLCache(_REMEMBER_S)
        self._superseded: TTLCache[int, None] = TTLCache(_REMEMBER_S)
        self._said: TTLCache[str, None] = TTLCache(_REMEMBER_S)

    def announce(self, notice: bytes) -> bytes:
        """Take an instance's notice, and return our answer. Raises `PeerError` for a bad notice."""
        return self._answer([notice], {})

    async def _start(self) -> None:
        self._connect(Network(token=self._token))
        self._chores.start(self._find_weights_version(), "hashing the checkpoint")
        if self._etcd:
            patience = JoinDeadline(self._etcd, self._join_timeout_s)
            while error := await self._visit_board():
                patience.failed(error)
                await pause(self._changed)
            self._chores.start(self._follow_board(), f"following {self._etcd}")
        logger.info("waiting for instances to join")

    async def _stop(self) -> None:
        if self._board:
            await self._board.close()

    def _instance_statuses(self) -> list[InstanceStatus]:
        statuses = [member_status(each) for each in self._members.values() if each.load]
        now = time.monotonic()
        self._lost = {name: lost for name, lost in self._lost.items() if lost[0] > now}
        return statuses + [status for _, status in self._lost.values()]

    async def _find_weights_version(self) -> None:
        """Instances load meanwhile, and none is admitted until it is known."""
        hashing = in_background(partial(weights_version, self._model), "hash")
        try:
            self.weights_version = await asyncio.wrap_future(hashing)
        except ModelError as error:
            self._break_down(f"an error: {error}")
        self._changed.set()

    async def _follow_board(self) -> None:
        was_away = False
        while True:
            await pause(self._changed)
            error = await self._visit_board()
            if error and not was_away:
                logger.warning("can't reach %s (%s); serving on", self._etcd, error)
            elif was_away and not error:
                logger.info("in touch with %s again", self._etcd)
            was_away = error is not None

    async def _visit_board(self) -> PeerError | None:
        """While etcd is away, an instance that was given up can return by its last notice."""
        assert self._board is not None
        strangers = dict.fromkeys(self._strangers, MemberStatus())
        try:
            await self._board.post(self._answer(self._board.notices, strangers))
        except PeerError as error:
            return error
        return None

    def _is_worth_keeping(self, notice: bytes) -> bool:
        try:
            unseal(self._token, notice, Announcement)
        except PeerError as error:
            self._warn_once(f"ignoring an entry in {self._etcd}: {error}")
            if ticket := registration_id_of(notice):
                self._strangers[ticket] = None
                if len(self._strangers) > _MAX_STRANGERS:
                    del self._strangers[next(iter(self._strangers))]
                self._changed.set()
            return False
        return True

    def _answer(self, notices: list[bytes], standings: dict[str, MemberStatus]) -> bytes:
        for memory in (self._troubles, self._superseded):
            memory.forget_old(time.monotonic())
        terms = self._terms()
        members: tuple[InstanceInfo, ...] = ()
        for notice in notices:
            announcement = unseal(self._token, notice, Announcement)
            info, ticket = announcement.instance, announcement.registration_id
            standing = self._consider(info, terms) if info else MemberStatus()
            # An old notice with the same ticket may lie beside the present one.
            if standing.has_joined or ticket not in standings:
                standings[ticket] = standing
            if announcement.wants_members:
                members = tuple(member.info for member in self._members.values())
        return seal(self._token, Answer(terms, standings, members))

    def _terms(self) -> CompatibilityKey:
        """Only an instance that has answered settles them, so a stale notice can't.

        They outlast the last instance while a stream waits, which must resume on the same numbers.
        """
        if self._settled and (self._joined or self._dispatcher.in_flight):
            return self._settled
        # A CPU serves float16 as bfloat16, so that request pins nothing.
        dtype = None if self._config.dtype in ("auto", "float16") else self._config.dtype
        return CompatibilityKey(
            quantization=self._config.quantization,
            model=self._model.digest,
            weights_version=self.weights_version,
            dtype=dtype,
            block_size=self._config.block_size,
        )

    def _consider(self, info: InstanceInfo, terms: CompatibilityKey) -> MemberStatus:
        if info.incarnation in self._joined:
            return MemberStatus(has_joined=True)
        # If another run holds its address, that one's connection is about to be missed.
        is_due = info.address not in self._members and info.incarnation not in self._superseded
        if objection := terms.mismatch(info.fingerprint, "the cluster"):
            self._warn_once(f"refusing {info.id}: {objection}")
        elif is_due and terms.weights_version and self._connections and not self._closing:
            self._add(info)
        return MemberStatus(error=self._troubles.get(info.incarnation))

    def _on_message(self, link: PeerLink, message: AnyMessage) -> None:
        member = self._members.get(link) if isinstance(message, InstanceReport) else None
        if (
            member
            and isinstance(message, InstanceReport)
            and message.incarnation != member.info.incarnation
        ):
            # A stale notice must not keep the present owner of its address out.
            self._superseded.put(member.info.incarnation, None, time.monotonic())
            self._on_unreachable(
                member.info, f"another instance than {member.info.id} is at {link}"
            )
        else:
            super()._on_message(link, message)

    def _on_usable(self, instance: InstanceInfo) -> None:
        self._joined.add(instance.incarnation)
        # Those still being dialled were judged by the terms that held before this one answered.
        self._settled = terms = CompatibilityKey.of(instance.fingerprint)
        for member in list(self._members.values()):
            if objection := terms.mismatch(member.info.fingerprint, "the cluster"):
                self._remove(member.info, objection)
        self._lost.pop(instance.id, None)
        logger.info("%s has joined from %s (%s)", instance.id, instance.address, instance.layout)
        self._take_stock()

    def _on_unreachable(self, instance: InstanceInfo, cause: str) -> None:
        member, now = self._members.get(instance.address), time.monotonic()
        if instance.incarnation not in self._joined:
            if instance.id not in self._lost:
                self._warn_once(cause)
            self._troubles.put(instance.incarnation, cause, now)
        elif member and member.stats.draining:
            logger.info("%s has left", instance.id)
        else:
            logger.warning("%s", cause)
            status = joined_status(instance, "failed", error=cause)
            self._lost[instance.id] = (now + _REMEMBER_S, status)
        self._remove(instance, cause)
        if instance.incarnation in self._joined:
            self._joined.remove(instance.incarnation)
            self._take_stock()

    def _take_stock(self) -> None:
        self._changed.set()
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
