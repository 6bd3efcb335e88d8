"""One connection to one member of etcd.

aetcd's own client has no TLS, so this uses its generated stubs on a gRPC channel of ours.
"""

import asyncio
import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

# gRPC reads this as it loads. It would log each failed handshake, which we report once.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

import grpc
from aetcd import rpc
from aetcd.utils import prefix_range_end

from splitserve.config.network import Address
from splitserve.errors import PeerError
from splitserve.runtime.discovery.base import PASSWORD_VARIABLE, AccessError, EtcdAccess
from splitserve.runtime.tasks import BackgroundTasks

_TIMEOUT_S = 5
# etcd takes values of 1.5 MiB, so a listing comes in pages that any junk leaves readable.
_PAGE_ENTRIES = 32
_CHANNEL_OPTIONS = (
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", 64 << 20),
    ("grpc.service_config_disable_resolution", 1),
    # Or a new session would inherit the back-off of the one that failed.
    ("grpc.use_local_subchannel_pool", 1),
)
# A member that is cut off from the others then refuses at once, and ends its watches.
_REQUIRE_LEADER = ("hasleader", "true")
_REFUSALS = {
    "authentication failed": f"it refuses that user or password; check {PASSWORD_VARIABLE}",
    "authentication is not enabled": "it has no users; leave out --etcd-user",
    "user name is empty": f"it wants a user; give --etcd-user and set {PASSWORD_VARIABLE}",
    "permission denied": "it denies permission; grant readwrite on the prefix PATH/splitserve/",
    "certificate_verify_failed": "its certificate is not trusted; check --etcd-cacert",
    "hostname verification": "its certificate is for another name; put that one in --join",
    "is not in peer certificate": "its certificate is for another name; put that one in --join",
    "wrong_version_number": "it does not speak TLS; leave out --etcd-cacert and --etcd-cert",
}


class MemberDownError(PeerError):
    """It did not answer, or has no leader."""


class EtcdSession:
    """Each call has a deadline, and raises `PeerError` if it fails."""

    def __init__(self, member: Address, access: EtcdAccess) -> None:
        self._access = access
        self._metadata: tuple[tuple[str, str], ...] = (_REQUIRE_LEADER,)
        # With no scheme, gRPC would take a host named `unix` for one.
        target = f"dns:///{member}"
        self._channel = (
            grpc.aio.secure_channel(target, _credentials(access), _CHANNEL_OPTIONS)
            if access.uses_tls
            else grpc.aio.insecure_channel(target, _CHANNEL_OPTIONS)
        )
        self._kv, self._leases = rpc.KVStub(self._channel), rpc.LeaseStub(self._channel)
        self._watching: asyncio.Task[None] | None = None

    async def log_in(self) -> None:
        if user := self._access.user:
            request = rpc.AuthenticateRequest(name=user, password=self._access.password)
            reply = await self._call(rpc.AuthStub(self._channel).Authenticate, request)
            self._metadata += (("token", reply.token),)

    async def read_prefix(
        self, prefix: bytes, keep: Callable[[bytes, bytes], bool]
    ) -> tuple[dict[bytes, bytes], int]:
        """The entries under a prefix, and the one revision at which all were read."""
        entries: dict[bytes, bytes] = {}
        end = prefix_range_end(prefix)
        request = rpc.RangeRequest(key=prefix, range_end=end, limit=_PAGE_ENTRIES)
        while True:
            page = await self._call(self._kv.Range, request)
            request.revision = request.revision or page.header.revision
            entries |= {kv.key: kv.value for kv in page.kvs if keep(kv.key, kv.value)}
            if not (page.more and page.kvs):
                return entries, request.revision
            request.key = page.kvs[-1].key + b"\0"

    async def watch(
        self, prefix: bytes, revision: int, on_change: Callable[[bytes, bytes | None], None]
    ) -> None:
        """Begins to report keys as they change from `revision` on, with None for a deletion."""
        create = rpc.WatchCreateRequest(
            key=prefix, range_end=prefix_range_end(prefix), start_revision=revision
        )
        stream = rpc.WatchStub(self._channel).Watch(metadata=self._metadata)
        with self._explaining():
            async with asyncio.timeout(_TIMEOUT_S):
                await stream.write(rpc.WatchRequest(create_request=create))
                first = await stream.read()
        if first is grpc.aio.EOF or first.canceled:
            raise PeerError("it refused a watch")

        async def follow() -> None:
            with contextlib.suppress(PeerError), self._explaining():
                while (reply := await stream.read()) is not grpc.aio.EOF and not reply.canceled:
                    for event in reply.events:
                        is_put = event.type == rpc.Event.PUT
                        on_change(event.kv.key, event.kv.value if is_put else None)

        self._watching = BackgroundTasks().start(follow(), "watching etcd")

    @property
    def is_watching(self) -> bool:
        return self._watching is not None and not self._watching.done()

    async def get(self, key: bytes) -> tuple[bytes, int] | None:
        """Its value and its lease."""
        reply = await self._call(self._kv.Range, rpc.RangeRequest(key=key))
        return (reply.kvs[0].value, reply.kvs[0].lease) if reply.kvs else None

    async def put(self, key: bytes, value: bytes, lease: int) -> None:
        await self._call(self._kv.Put, rpc.PutRequest(key=key, value=value, lease=lease))

    async def grant_lease(self, ttl_s: int) -> int:
        return int((await self._call(self._leases.LeaseGrant, rpc.LeaseGrantRequest(TTL=ttl_s))).ID)

    async def renew_lease(self, lease: int) -> bool:
        """False if it has lapsed."""
        requests = [rpc.LeaseKeepAliveRequest(ID=lease)]
        stream = self._leases.LeaseKeepAlive(requests, timeout=_TIMEOUT_S, metadata=self._metadata)
        with self._explaining():
            return any([reply.TTL > 0 async for reply in stream])

    async def revoke_lease(self, lease: int) -> None:
        await self._call(self._leases.LeaseRevoke, rpc.LeaseRevokeRequest(ID=lease))

    async def close(self) -> None:
        if self._watching:
            self._watching.cancel()
        await self._channel.close()

    async def _call(self, method: Any, request: object) -> Any:
        with self._explaining():
            return await method(request, timeout=_TIMEOUT_S, metadata=self._metadata)

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except grpc.aio.AioRpcError as error:
            raise _explain(error.code(), error.details() or "", self._access) from None
        except (TimeoutError, asyncio.InvalidStateError, grpc.aio.BaseError):
            raise MemberDownError("timed out") from None


def _credentials(access: EtcdAccess) -> grpc.ChannelCredentials:
    """Read for each session, so that renewed files are picked up."""
    try:
        paths = (access.cacert, access.key, access.cert)
        return grpc.ssl_channel_credentials(*(Path(p).read_bytes() if p else None for p in paths))
    except OSError as error:
        raise AccessError(f"can't read {error.filename}: {error.strerror}") from None


def _explain(code: grpc.StatusCode, text: str, access: EtcdAccess) -> PeerError:
    """gRPC's own words run to several lines, and end with the system's."""
    for phrase, meaning in _REFUSALS.items():
        if phrase in text.lower():
            return AccessError(meaning)
    cause = text.partition("\n")[0].rpartition(": ")[2]
    if "resolving" in text or "DNS" in text:
        cause = "its name does not resolve"
    elif code == grpc.StatusCode.DEADLINE_EXCEEDED or not cause:
        cause = "timed out"
    elif "etcdserver: " in text:
        cause = f"it says: {cause}"
    elif not cause.startswith(("Connection refused", "Network is", "No route")):
        fix = "check --etcd-cert" if access.uses_tls else "give --etcd-cacert"
        what = "a client certificate" if access.uses_tls else "TLS"
        cause = f"it does not answer as etcd does: {cause} (if it wants {what}, {fix})"
    is_down = code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)
    return MemberDownError(cause) if is_down else PeerError(cause)
