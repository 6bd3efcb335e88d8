"""Between machines: the bytes follow their frame on the same socket."""

from splitserve.spec.network import Network
from splitserve.spec.peers import Address
from splitserve.transport.base import Pool
from splitserve.transport.sockets import Connection, address_of, listen_tcp
from splitserve.transport.streaming import Line, StreamingTransport, Wire


class TcpTransport(StreamingTransport):
    def __init__(self, pool: Pool, network: Network) -> None:
        listener = listen_tcp(network)
        super().__init__(pool, network.token, listener, str(address_of(listener)))

    def _dial(self, address: str, deadline: float) -> Line:
        connection = Connection.dial(Address.parse(address), self._token, deadline)
        return Line(connection, connection)

    def _answer(self, connection: Connection) -> Wire:
        return connection
