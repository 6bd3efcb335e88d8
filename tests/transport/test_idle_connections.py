import contextlib

import psutil

from splitserve.config.network import Network
from splitserve.protocol.kv_pool import PoolShape
from splitserve.transport import streaming
from splitserve.transport.base import PageRange
from splitserve.transport.memory import HostPool
from splitserve.transport.tcp import TcpTransport
from testkit.server import wait_until


def test_peers_that_come_and_go_leave_no_pile_of_sockets(monkeypatch):
    monkeypatch.setattr(streaming, "_MAX_IDLE_CONNECTIONS", 3)
    pool, window = HostPool(PoolShape(1, 1, 1, 64), shareable=False), PageRange([0], (0, 1), (0, 1))

    def transport():
        return contextlib.closing(TcpTransport(pool, Network(token="secret")))

    with transport() as target:
        before = psutil.Process().num_fds()
        for _ in range(20):
            with transport() as source:
                target.pull(source.address, window, window, 30)
        wait_until(lambda: psutil.Process().num_fds() <= before + 3, "their sockets to close")
