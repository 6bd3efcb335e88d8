"""A KV transfer target in a child process, for `bench transfer` and `doctor`."""

import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Iterator

import msgspec

from splitserve.config.network import Address, Network
from splitserve.transport.net.sockets import address_of, listen_tcp
from splitserve.worker.kv.transport_bench import BenchEndpoint, serve_pools


@contextlib.contextmanager
def local_target(endpoint: BenchEndpoint) -> Iterator[Address]:
    """The child ends when its standard input closes, so it never outlives this process."""
    with listen_tcp(Network(token="", host=endpoint.network.host)) as listener:
        address = address_of(listener)
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(listener.fileno())],
            stdin=subprocess.PIPE,
            stdout=2,  # libraries log to standard output, where the report goes
            pass_fds=[listener.fileno()],
            start_new_session=True,  # Ctrl-C is the parent's to handle
        )
    with child:
        assert child.stdin is not None
        try:
            os.write(child.stdin.fileno(), msgspec.json.encode(endpoint) + b"\n")
            yield address
        finally:
            child.kill()


if __name__ == "__main__":
    inherited = socket.socket(fileno=int(sys.argv[1]))
    serve_pools(msgspec.json.decode(sys.stdin.buffer.readline(), type=BenchEndpoint), inherited)
    sys.stdin.buffer.read()
    os._exit(0)  # a library's own threads can hold up Python's shutdown
