"""Waiting for a registry to answer, with progress lines and a deadline."""

import asyncio
import contextlib
import logging
import socket
import time

from splitserve.config.network import Address
from splitserve.errors import ConfigError, PeerError
from splitserve.runtime.discovery.base import AccessError, JoinUrl

logger = logging.getLogger("splitserve")

RETRY_S = 1.0
_SHORTEST_PAUSE_S = 0.1
_PROGRESS_S = 5.0
_LOOK_UP_TIMEOUT_S = 10.0


class JoinDeadline:
    """For first contact. After that, a registry may be away for as long as it likes."""

    def __init__(self, url: JoinUrl, timeout_s: float) -> None:
        self._url = url
        self._timeout_s = timeout_s
        self._deadline = time.monotonic() + timeout_s
        self._progress_at = 0.0

    def renew(self) -> None:
        self._deadline = time.monotonic() + self._timeout_s

    def failed(self, cause: object, fix: str = "check --join") -> None:
        if isinstance(cause, AccessError):
            raise ConfigError(f"can't join {self._url}: {cause}")
        now = time.monotonic()
        if now >= self._deadline:
            raise ConfigError(
                f"can't join {self._url} after {self._timeout_s:g} s: {cause}; {fix}, or "
                "raise --join-timeout"
            )
        if now >= self._progress_at:
            logger.info("waiting for %s: %s", self._url, cause)
            self._progress_at = now + _PROGRESS_S


async def pause(wake: asyncio.Event) -> None:
    """Until the next notice is due, or sooner if `wake` is set."""
    await asyncio.sleep(_SHORTEST_PAUSE_S)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(RETRY_S - _SHORTEST_PAUSE_S):
            await wake.wait()
    wake.clear()


async def address_that_reaches(url: JoinUrl) -> str:
    """This machine's own address on the way to the first of its hosts that has a route."""
    for address in url.addresses[:-1]:
        with contextlib.suppress(PeerError):
            return await _source_address(address)
    return await _source_address(url.addresses[-1])


async def _source_address(peer: Address) -> str:
    """Connecting a UDP socket sends nothing."""
    try:
        async with asyncio.timeout(_LOOK_UP_TIMEOUT_S):
            loop = asyncio.get_running_loop()
            found = await loop.getaddrinfo(*peer, type=socket.SOCK_DGRAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(address)
            return str(probe.getsockname()[0])
    except OSError as error:
        raise PeerError(error.strerror or "its name did not resolve in time") from None
