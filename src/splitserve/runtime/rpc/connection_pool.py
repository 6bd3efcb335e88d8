"""A process's control connections. It dials an address on first use, and answers callers."""

import asyncio
from collections.abc import Callable
from functools import partial

from splitserve.config.network import Address, Network
from splitserve.core.commands import PeerLink
from splitserve.protocol.handshake import HANDSHAKE_TIMEOUT_S
from splitserve.runtime.rpc.channel import AnyMessage, Channel
from splitserve.runtime.tasks import BackgroundTasks
from splitserve.transport.net.sockets import address_of, listen_tcp


class ConnectionPool:
    """`allow_forwarding` is for addresses that a user gave, which may lead through a proxy."""

    def __init__(
        self,
        network: Network,
        on_message: Callable[[PeerLink, AnyMessage], None],
        on_lost: Callable[[PeerLink, str], None],
        *,
        allow_forwarding: bool = False,
    ) -> None:
        self._allow_forwarding = allow_forwarding
        self._network = network
        self._on_message = on_message
        self._on_lost = on_lost
        self._channels: dict[PeerLink, Channel] = {}
        # If one of these fails, the handshake's deadline closes its channel.
        self._dialling = BackgroundTasks()
        self._listening: asyncio.Future[asyncio.Server] | None = None
        self._callers = 0
        self._closed = False

    def listen(self) -> Address:
        """The address takes callers at once, and they are answered when the loop next runs."""
        listener = listen_tcp(self._network)
        server = asyncio.get_running_loop().create_server(self._accept, sock=listener)
        self._listening = asyncio.ensure_future(server)
        return address_of(listener)

    def send(self, link: PeerLink, message: AnyMessage) -> None:
        """Never blocks or raises. A failure shows as `on_lost`."""
        channel = self._channels.get(link)
        if channel is None:
            if self._closed or isinstance(link, int):
                return
            channel = self._open(link)
            self._dialling.start(self._dial(link, channel), f"dialling {link}")
        channel.send(message)

    def disconnect(self, link: PeerLink) -> None:
        """No `on_lost` follows, and the link is free to be dialled afresh."""
        if channel := self._channels.pop(link, None):
            channel.close("hung up")

    async def close(self) -> None:
        self._closed = True
        await self._dialling.close()
        if self._listening:
            (await self._listening).close()
        for channel in list(self._channels.values()):
            channel.close("closing")

    def _accept(self) -> Channel:
        self._callers += 1
        return self._open(self._callers)

    def _open(self, link: PeerLink) -> Channel:
        channel: Channel = Channel(
            self._network.token,
            partial(self._on_message, link),
            lambda cause: self._lost(link, channel, cause),
            is_caller=not isinstance(link, int),
            listener_address=None if isinstance(link, int) or self._allow_forwarding else link,
        )
        self._channels[link] = channel
        return channel

    async def _dial(self, address: Address, channel: Channel) -> None:
        try:
            async with asyncio.timeout(HANDSHAKE_TIMEOUT_S):
                await asyncio.get_running_loop().create_connection(lambda: channel, *address)
        except OSError as error:
            channel.close(f"can't connect to {address}: {error.strerror or 'timed out'}")

    def _lost(self, link: PeerLink, channel: Channel, cause: str) -> None:
        if self._channels.get(link) is not channel:
            return
        del self._channels[link]
        is_unauthenticated = isinstance(link, int) and not channel.is_trusted
        if not (self._closed or is_unauthenticated):
            self._on_lost(link, cause)
