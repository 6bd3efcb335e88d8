"""Faults that only Mooncake and NIXL have."""

import contextlib
from pathlib import Path

import pytest

from splitserve.bench.local_target import local_target
from splitserve.config.network import LIBRARIES, Network, TransferEngineConfig
from splitserve.errors import ConfigError
from splitserve.protocol.kv_pool import PoolShape
from splitserve.transport.base import PageRange
from splitserve.transport.transfer_engines import requirements
from splitserve.worker.kv.handshake import pattern
from splitserve.worker.kv.transport_bench import BenchEndpoint, remote_pool
from testkit.netns import Namespace
from testkit.server import COMMAND, Program
from tests.runtime.discovery.parts import refusal
from tests.support.isolation import ISOLATED

pytestmark = ISOLATED

SIZES = ("--piece-sizes", "4K", "--batch-sizes", "1", "--seconds", "0")


@contextlib.contextmanager
def machine_that_lists_a_card(*, has_device_file):
    script = """
        mkdir -p /sys/class/infiniband/mlx5_0 /sys/class/infiniband_verbs/uverbs0 /dev/infiniband
        echo mlx5_0 > /sys/class/infiniband_verbs/uverbs0/ibdev
        mkdir /dev/shm
        touch /dev/null
    """
    with Namespace() as machine:
        machine.hide("/sys/class")
        machine.hide("/dev")
        machine.run("sh", "-ec", script + "touch /dev/infiniband/uverbs0" * has_device_file)
        yield machine


@pytest.mark.parametrize("has_device_file", [False, True])
@pytest.mark.parametrize("transport", LIBRARIES)
def test_rdma_on_a_card_that_cannot_be_opened_is_refused(transport, has_device_file):
    flags = ("--transport", transport, "--transfer-protocol", "rdma", *SIZES)
    with machine_that_lists_a_card(has_device_file=has_device_file) as machine:
        program = Program(*machine.command(*COMMAND, "bench", "transfer", *flags))
        assert "rdma" in refusal(program).lower()
    if not has_device_file:
        assert "mlx5_0 can't be opened (/dev/infiniband/uverbs0: No such file" in program.log


def test_one_card_that_opens_is_enough_unless_another_is_named(tmp_path, monkeypatch):
    for name in ("_RDMA_DEVICES", "_VERBS_DEVICES", "_DEVICE_FILES"):
        monkeypatch.setattr(requirements, name, tmp_path / name)
    for number in range(2):
        (tmp_path / f"_RDMA_DEVICES/mlx5_{number}").mkdir(parents=True)
        (verbs := tmp_path / f"_VERBS_DEVICES/uverbs{number}").mkdir(parents=True)
        (verbs / "ibdev").write_text(f"mlx5_{number}\n")
    (tmp_path / "_DEVICE_FILES").mkdir()
    (tmp_path / "_DEVICE_FILES/uverbs1").touch()
    for devices in ((), ("mlx5_1:1",)):
        requirements.check_library(
            "nixl", TransferEngineConfig(transfer_protocol="rdma", transfer_device=devices)
        )
    with pytest.raises(ConfigError, match="mlx5_0 can't be opened"):
        requirements.check_library(
            "nixl",
            TransferEngineConfig(transfer_protocol="rdma", transfer_device=("mlx5_1", "mlx5_0")),
        )


@pytest.mark.parametrize("name", LIBRARIES)
def test_a_peer_that_restarts_on_its_old_ports_is_reachable(name):
    # Or the old ports would be held for a minute. This namespace is the tests' own.
    Path("/proc/sys/net/ipv4/tcp_max_tw_buckets").write_text("0")
    shape = PoolShape(32, 1, 1, 1 << 16)
    blocks = list(range(shape.blocks))
    there, here = PageRange.whole(shape, blocks[::-1]), PageRange.whole(shape, blocks)
    expected = b"".join(pattern(block, shape.block_bytes) for block in there.blocks)
    theirs = BenchEndpoint(name, "cpu", Network(token="secret", port_range=(20000, 20005)))
    with BenchEndpoint(name, "cpu", Network(token="secret")).open(shape) as (pool, transport):
        for _ in range(7):  # more often than it has ports
            with local_target(theirs) as target, remote_pool(theirs, target, shape) as address:
                for size in (1, shape.blocks):
                    pool.array[:] = 0
                    for source, into in zip(there.batches(size), here.batches(size), strict=True):
                        transport.pull(address, source, into, 30)
                    assert pool.array.tobytes() == expected
