"""Joining one router directly, through its HTTP port.

The router keeps no notice: it drops an instance that stops answering.
"""

import asyncio
import os
import socket
import ssl

import httpx

from splitserve.errors import PeerError
from splitserve.protocol import membership
from splitserve.runtime.discovery.base import JoinUrl

_TIMEOUT_S = 5.0  # for each read or write; the whole exchange has twice that
_MEANINGS = {
    400: "it can't read our notice; install the same version of splitserve on both",
    404: "that is no `splitserve router`",
    503: "it is still starting",
}


async def post_notice(router: JoinUrl, notice: bytes) -> bytes:
    """Returns the router's sealed answer, or raises `PeerError`."""
    # The system's authorities, as SSL_CERT_FILE may name them. Plain HTTP need not load them.
    verify = router.scheme == "https" and ssl.create_default_context()
    url, headers = f"{router}{membership.JOIN_PATH}", {"Accept-Encoding": "identity"}
    try:
        async with (
            asyncio.timeout(2 * _TIMEOUT_S),
            # With `trust_env`, the notice would go through any proxy that the environment names.
            httpx.AsyncClient(verify=verify, timeout=_TIMEOUT_S, trust_env=False) as client,
            client.stream("POST", url, content=notice, headers=headers) as response,
        ):
            body = await anext(response.aiter_raw(membership.MAX_NOTICE_BYTES + 1), b"")
    except (TimeoutError, httpx.TimeoutException):
        raise PeerError("timed out") from None
    except (OSError, httpx.TransportError, httpx.InvalidURL) as error:
        raise PeerError(_explain(error)) from None
    # By code, since a proxy in between has its own reasons for any status.
    if b'"wrong_cluster_token"' in body:
        raise membership.WrongTokenError("the cluster token differs")
    if b'"takes_no_joiners"' in body:
        raise membership.NotARouterError(
            "that is `splitserve serve`, which takes no joiners; run `splitserve router`"
        )
    if b'"host_not_allowed"' in body:
        raise PeerError("it refuses that name; use its address, or give it --allowed-hosts")
    if (status := response.status_code) != 200:
        raise PeerError(_MEANINGS.get(status, f"it answered with status {status}"))
    return body


def _explain(error: Exception) -> str:
    """In the system's words, which httpx wraps in several layers of its own."""
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, ssl.SSLError | socket.gaierror):
            return cause.strerror or str(cause)
        if isinstance(cause, OSError) and cause.errno:
            return os.strerror(cause.errno)
        if isinstance(cause, ExceptionGroup):  # one for each address of the name
            cause = cause.exceptions[-1]
        else:
            cause = cause.__cause__ or cause.__context__
    if isinstance(error, httpx.ProtocolError) and "disconnected" not in str(error):
        return "it does not speak HTTP; for etcd, write etcd://"
    return str(error) or "the connection closed"
