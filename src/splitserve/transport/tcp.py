"""Between machines: the bytes follow their frame on the same socket, under TLS by default."""

from splitserve.config.network import Network
from splitserve.transport.base import Pool
from splitserve.transport.net.sockets import address_of, listen_tcp
from splitserve.transport.streaming import StreamingTransport


class TcpTransport(StreamingTransport):
    def __init__(self, pool: Pool, network: Network) -> None:
        listener = listen_tcp(network)
        super().__init__(pool, network, listener, str(address_of(listener)))
