"""Between machines: the bytes follow their frame on the same socket, under TLS by default."""

from splitserve.config.network import Address, Network
from splitserve.transport.base import Pool
from splitserve.transport.sockets import Connection, address_of, listen_tcp
from splitserve.transport.streaming import Line, StreamingTransport, Wire


class TcpTransport(StreamingTransport):
    def __init__(self, pool: Pool, network: Network) -> None:
        listener = listen_tcp(network)
        super().__init__(pool, network, listener, str(address_of(listener)))

    def _dial(self, address: str, deadline: float) -> Line:
        connection = Connection.dial(
            Address.parse(address),
            self._network.token,
            deadline,
            trust_network=self._network.trust_network,
        )
        return Line(connection, connection)

    def _answer(self, connection: Connection) -> Wire:
        return connection
