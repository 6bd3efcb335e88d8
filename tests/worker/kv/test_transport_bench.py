"""`splitserve bench transfer`."""

import json
import subprocess

import pytest

from splitserve.config.network import Network
from splitserve.errors import PeerError
from splitserve.transport.net.sockets import address_of, listen_tcp
from splitserve.transport.tcp import TcpTransport
from splitserve.worker.kv.transport_bench import BenchEndpoint, serve_pools, sweep
from testkit.server import COMMAND


def test_it_sweeps_the_sizes_and_prints_one_json_object():
    sizes = ("--piece-sizes", "100,64K", "--batch-sizes", "1,8", "--seconds", "0")
    command = [*COMMAND, "bench", "transfer", *sizes, "--json"]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, timeout=60).stdout)
    assert report["transport"] == "shm"
    swept = [(each["piece_bytes"], each["batch"]) for each in report["results"]]
    assert swept == [(100, 1), (100, 8), (65536, 1), (65536, 8)]
    for each in report["results"]:
        assert each["gb_per_s"] > 0
        assert each["latency_s"]["p50"] <= each["latency_s"]["p99"]


def test_bytes_that_did_not_arrive_are_noticed(monkeypatch):
    end = BenchEndpoint("tcp", "cpu", Network(token="secret"))
    listener = listen_tcp(end.network)
    server = serve_pools(end, listener)
    monkeypatch.setattr(TcpTransport, "pull", lambda *_: None)
    with pytest.raises(PeerError, match="arrived wrong"):
        list(sweep(end, address_of(listener), 4096, [4], 0))
    server.close()
