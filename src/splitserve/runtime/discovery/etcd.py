"""A registry in etcd. Each process keeps one entry under a lease, and watches the other side's.

    connect -> log in -> list -> watch -> take a lease -> put and renew, at each `post`

Any failure drops the whole session, and a new one begins, with each member in turn. So an expired
login needs no case of its own, and nothing depends on what etcd remembers: it may come back with
its data, with older data or empty.
"""

import asyncio
import contextlib
import logging
import secrets
from collections import deque
from collections.abc import Callable
from typing import Literal

from splitserve.config.network import Address
from splitserve.errors import PeerError
from splitserve.runtime.discovery.base import AccessError, JoinUrl
from splitserve.runtime.discovery.etcd_session import EtcdSession, MemberDownError

logger = logging.getLogger("splitserve")

Side = Literal["instances", "routers"]

LEASE_S = 10
_REVOKE_TIMEOUT_S = 1.0
_MAX_KEY_BYTES = 1024


class EtcdRegistry:
    """Carries sealed notices between instances and routers, and need not be trusted.

    `keep` judges each of the other side's entries once, so junk costs no memory.
    """

    def __init__(
        self, url: JoinUrl, side: Side, keep: Callable[[bytes], bool], on_change: Callable[[], None]
    ) -> None:
        self._members = deque(url.addresses)  # the first is in use, or is tried next
        self._access = url.access
        root = f"{url.path}/splitserve"
        other_side = "routers" if side == "instances" else "instances"
        self._key = f"{root}/{side}/{secrets.token_hex(8)}".encode(errors="surrogateescape")
        self._prefix = f"{root}/{other_side}/".encode(errors="surrogateescape")
        self._keep = keep
        self._on_change = on_change
        self._entries: dict[bytes, bytes] = {}
        self._session: EtcdSession | None = None
        self._last_used: Address | None = None
        self._lease: int | None = None

    @property
    def notices(self) -> list[bytes]:
        """The other side's, as last seen."""
        return list(dict.fromkeys(self._entries.values()))

    async def post(self, notice: bytes | None) -> list[bytes]:
        """Put up or renew our notice, if any, and return the other side's. Call it each second."""
        if self._session and self._session.is_watching:
            try:
                await self._put(self._session, notice)
                return self.notices
            except MemberDownError:
                self._members.rotate(-1)
            except PeerError:
                pass  # such as an expired login, which a new session with this member mends
        errors: dict[Address, PeerError] = {}
        for member in list(self._members):
            await self._disconnect()
            try:
                await self._put(await self._connect(member), notice)
            except PeerError as error:
                errors[member] = error
                self._members.rotate(-1)
                continue
            if self._last_used not in (None, member):
                logger.info("etcd at %s failed; now using %s", self._last_used, member)
            self._last_used = member
            return self.notices
        await self._disconnect()
        raise _summary(errors)

    async def close(self) -> None:
        lease, self._lease = self._lease, None
        if self._session and lease is not None:
            with contextlib.suppress(PeerError, TimeoutError):
                await asyncio.wait_for(self._session.revoke_lease(lease), _REVOKE_TIMEOUT_S)
        await self._disconnect()

    async def _connect(self, member: Address) -> EtcdSession:
        self._session = session = EtcdSession(member, self._access)
        await session.log_in()
        entries, revision = await session.read_prefix(self._prefix, self._keeps)
        if entries != self._entries:
            self._entries = entries
            self._on_change()
        await session.watch(self._prefix, revision + 1, self._update)
        return session

    def _update(self, key: bytes, value: bytes | None) -> None:
        if value is not None and self._keeps(key, value):
            self._entries[key] = value
            self._on_change()
        else:
            self._entries.pop(key, None)

    def _keeps(self, key: bytes, value: bytes) -> bool:
        return len(key) <= len(self._prefix) + _MAX_KEY_BYTES and self._keep(value)

    async def _put(self, session: EtcdSession, notice: bytes | None) -> None:
        if notice is None:
            await session.get(self._key)  # a watch alone would not show that its member froze
            return
        if self._lease is None or not await session.renew_lease(self._lease):
            self._lease = await session.grant_lease(LEASE_S)
        lease = self._lease
        # Read back, since anyone may have deleted or overwritten it.
        if await session.get(self._key) != (notice, lease):
            await session.put(self._key, notice, lease)

    async def _disconnect(self) -> None:
        session, self._session = self._session, None
        if session:
            await session.close()


def _summary(errors: dict[Address, PeerError]) -> PeerError:
    """A refusal is final only if every member gives one: another may yet come back and accept."""
    first, *_ = causes = list(errors.values())
    if all(str(cause) == str(first) for cause in causes):
        return first
    kind = AccessError if all(isinstance(cause, AccessError) for cause in causes) else PeerError
    return kind(", and ".join(f"{member}: {error}" for member, error in sorted(errors.items())))
