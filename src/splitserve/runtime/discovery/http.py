"""Joining one router directly, through its HTTP port."""

import asyncio
import contextlib
import http.client
import socket

from splitserve.errors import PeerError
from splitserve.protocol.membership import (
    JOIN_PATH,
    MAX_NOTICE_BYTES,
    NoJoinersError,
    WrongTokenError,
)
from splitserve.runtime.discovery.base import JoinUrl

_TIMEOUT_S = 5.0
_MEANINGS = {
    400: "it can't read our notice; install the same version of splitserve on both",
    404: "that is no `splitserve router`",
    503: "it is still starting",
}


class HttpRegistry:
    def __init__(self, url: JoinUrl) -> None:
        self._url = url

    async def post(self, notice: bytes) -> list[bytes]:
        # Not urllib, which would send this through any proxy that the environment names.
        secure = self._url.scheme == "https"
        kind = http.client.HTTPSConnection if secure else http.client.HTTPConnection
        connection = kind(*self._url.address, timeout=_TIMEOUT_S)
        try:
            async with asyncio.timeout(2 * _TIMEOUT_S):
                status, body = await asyncio.to_thread(self._exchange, connection, notice)
        except OSError as error:
            raise PeerError(error.strerror or str(error) or "timed out") from None
        except http.client.HTTPException:
            raise PeerError("it does not speak HTTP; for etcd, write etcd://") from None
        finally:
            if sock := connection.sock:
                with contextlib.suppress(OSError):
                    sock.shutdown(socket.SHUT_RDWR)
        # By code, since a proxy in between has its own reasons for any status.
        if b'"wrong_cluster_token"' in body:
            raise WrongTokenError("the cluster token differs")
        if b'"takes_no_joiners"' in body:
            raise NoJoinersError(
                "that is `splitserve serve`, which takes no joiners; run `splitserve router`"
            )
        if b'"host_not_allowed"' in body:
            raise PeerError("it refuses that name; use its address, or give it --allowed-hosts")
        if status != 200:
            raise PeerError(_MEANINGS.get(status, f"it answered with status {status}"))
        return [body]

    async def close(self) -> None:
        """The router keeps no notice: it drops an instance that stops answering."""

    def _exchange(self, connection: http.client.HTTPConnection, body: bytes) -> tuple[int, bytes]:
        with contextlib.closing(connection):
            connection.request("POST", self._url.path + JOIN_PATH, body)
            response = connection.getresponse()
            return response.status, response.read(MAX_NOTICE_BYTES + 1)
