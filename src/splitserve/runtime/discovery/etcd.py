"""Meeting in etcd. Each process keeps one entry under a lease, and watches the other side's.

    connect -> list -> watch -> take a lease -> put and renew, at each `post`

Any failure drops the whole session, and the next `post` begins a new one. So nothing depends on
what etcd remembers: it may come back with its data, with older data or empty.
"""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Callable
from typing import Literal

import aetcd
import aetcd.rpc
import aetcd.utils

from splitserve.runtime.discovery.base import JoinUrl
from splitserve.runtime.tasks import Chores
from splitserve.spec.errors import PeerError

Side = Literal["instances", "routers"]

LEASE_S = 10
_TIMEOUT_S = 5
_FAREWELL_S = 1.0
# etcd takes values of 1.5 MiB, so a listing comes in pages that any junk leaves readable.
_PAGE_ENTRIES = 32
_MAX_KEY_BYTES = 1024
_CHANNEL_OPTIONS = {
    "grpc.enable_http_proxy": 0,
    "grpc.max_receive_message_length": 64 << 20,
    "grpc.service_config_disable_resolution": 1,
    # Or a new session would inherit the back-off of the one that failed.
    "grpc.use_local_subchannel_pool": 1,
}
_FAILURES = (aetcd.ClientError, aetcd.rpc.RpcError, aetcd.rpc.BaseError, OSError)


class EtcdBoard:
    """`keep` judges each of the other side's entries once, so junk costs no memory."""

    def __init__(
        self, url: JoinUrl, side: Side, keep: Callable[[bytes], bool], on_change: Callable[[], None]
    ) -> None:
        self._address = url.address
        root = f"{url.path}/splitserve"
        other_side = "routers" if side == "instances" else "instances"
        self._key = f"{root}/{side}/{secrets.token_hex(8)}".encode(errors="surrogateescape")
        self._prefix = f"{root}/{other_side}/".encode(errors="surrogateescape")
        self._keep = keep
        self._on_change = on_change
        self._entries: dict[bytes, bytes] = {}
        self._client: aetcd.Client | None = None
        self._chores = Chores()  # after a failure, the next `post` connects afresh
        self._watching: asyncio.Task[None] | None = None
        self._lease: int | None = None

    @property
    def notices(self) -> list[bytes]:
        """The other side's, as last seen."""
        return list(dict.fromkeys(self._entries.values()))

    async def post(self, notice: bytes | None) -> list[bytes]:
        """With no notice, it only reads."""
        try:
            if self._watching and self._watching.done():
                await self._hang_up()
            client = self._client or await self._connect()
            if notice is not None:
                await self._put(client, notice)
        except _FAILURES as error:
            await self._hang_up()
            raise PeerError(_cause(error)) from None
        return self.notices

    async def close(self) -> None:
        lease, self._lease = self._lease, None
        if self._client and lease is not None:
            with contextlib.suppress(*_FAILURES):
                await asyncio.wait_for(self._client.revoke_lease(lease), _FAREWELL_S)
        await self._hang_up()

    async def _connect(self) -> aetcd.Client:
        # With no scheme, gRPC would take a host named `unix` for one.
        host, _, port = f"dns:///{self._address}".rpartition(":")
        client = aetcd.Client(host, int(port), timeout=_TIMEOUT_S, options=_CHANNEL_OPTIONS)
        self._client = client
        await client.connect()
        revision = await self._list(client)
        events = await client.watch_prefix(self._prefix, start_revision=revision + 1)
        self._watching = self._chores.start(self._watch(aiter(events)), "watching etcd")
        return client

    async def _list(self, client: aetcd.Client) -> int:
        """Returns the revision that was listed."""
        request = aetcd.rpc.RangeRequest(
            key=self._prefix,
            range_end=aetcd.utils.prefix_range_end(self._prefix),
            limit=_PAGE_ENTRIES,
        )
        entries: dict[bytes, bytes] = {}
        while True:
            page = await client.kvstub.Range(request, timeout=_TIMEOUT_S)
            request.revision = request.revision or page.header.revision
            entries |= {kv.key: kv.value for kv in page.kvs if self._keeps(kv.key, kv.value)}
            if not (page.more and page.kvs):
                break
            request.key = page.kvs[-1].key + b"\0"
        if entries != self._entries:
            self._entries = entries
            self._on_change()
        return int(request.revision)

    async def _watch(self, events: AsyncIterator[aetcd.Event]) -> None:
        with contextlib.suppress(*_FAILURES):
            async for event in events:
                key, value = event.kv.key, event.kv.value
                if event.kind == aetcd.EventKind.PUT and self._keeps(key, value):
                    self._entries[key] = value
                    self._on_change()
                else:
                    self._entries.pop(key, None)

    def _keeps(self, key: bytes, value: bytes) -> bool:
        return len(key) <= len(self._prefix) + _MAX_KEY_BYTES and self._keep(value)

    async def _put(self, client: aetcd.Client, notice: bytes) -> None:
        # Renewing a lease that has lapsed raises nothing.
        renewal = None if self._lease is None else await client.refresh_lease(self._lease)
        if renewal is None or renewal.TTL <= 0:
            self._lease = (await client.lease(LEASE_S)).id
        # Read back, since anyone may have deleted or overwritten it.
        entry = await client.get(self._key)
        if entry is None or (entry.value, entry.lease) != (notice, self._lease):
            await client.put(self._key, notice, lease=self._lease)

    async def _hang_up(self) -> None:
        client, watching = self._client, self._watching
        self._client = self._watching = None
        if watching:
            watching.cancel()
        if client:
            with contextlib.suppress(*_FAILURES):
                await asyncio.wait_for(client.close(), _FAREWELL_S)


def _cause(error: BaseException) -> str:
    """gRPC's own words run to several lines, and end with the system's."""
    text = (error.details() if isinstance(error, aetcd.rpc.AioRpcError) else str(error)) or ""
    if "resolving" in text or "DNS" in text:
        return "its name does not resolve"
    cause = text.partition("\n")[0].rpartition(": ")[2]
    if cause in ("", "Deadline Exceeded"):
        return "timed out"
    is_from_the_system = cause.startswith(("Connection refused", "Network is", "No route"))
    return cause if is_from_the_system else f"it does not answer as etcd does: {cause}"
