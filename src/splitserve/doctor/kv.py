"""Moving KV between two processes by the real transports, as `bench transfer` does."""

import secrets
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from splitserve.config.engine import EngineConfig
from splitserve.config.network import Address, Network
from splitserve.doctor.addresses import network_towards
from splitserve.doctor.gpus import gpus_are_usable
from splitserve.doctor.results import CheckResult, cause_of, fail, from_error, ok, skip
from splitserve.errors import ConfigError, PeerError, SplitserveError
from splitserve.runtime.discovery.base import JoinUrl
from splitserve.runtime.rpc.token_file import shared_token
from splitserve.transport.net.sockets import PeerConnection

if TYPE_CHECKING:
    from splitserve.worker.kv.transport_bench import BenchEndpoint

OTHER_TRANSPORT = "use another --transport; `splitserve bench transfer` shows this one's own log"

_BLOCK_BYTES = 64 << 10
_BLOCKS = 16  # in a scattered batch; the pool has twice as many


def check_local_path(config: EngineConfig, transport: str) -> Iterator[CheckResult]:
    from splitserve.bench.local_target import local_target
    from splitserve.worker.kv.transport_bench import BenchEndpoint

    name, is_named = f"kv {transport}", config.transport == transport
    device = "cuda" if gpus_are_usable(config) else "cpu"
    if transport == "cuda-ipc" and device != "cuda":
        if is_named:
            yield fail(name, "it needs a GPU that can be used", "use --transport auto")
        return
    # On loopback and any port, so that this fails for no reason that `addresses.py` reports.
    network = Network(token=secrets.token_hex(32), transfer_engine=config.transfer_engine())
    end = BenchEndpoint(transport, device, network)
    try:
        with local_target(end) as target:
            verified = _pull(end, target)
    except (SplitserveError, OSError) as error:
        # `auto` passes over cuda-ipc where that fails.
        yield from_error(
            name, error, OTHER_TRANSPORT, is_needed=is_named or transport != "cuda-ipc"
        )
    else:
        place = "GPU 0" if device == "cuda" else "this machine"
        yield ok(name, f"between two processes on {place}, {verified}")


def check_remote_path(
    config: EngineConfig, target: Address, timeout_s: float
) -> Iterator[CheckResult]:
    from splitserve.worker.kv.transport_bench import BenchEndpoint

    name, transport = "kv target", "tcp" if config.transport == "auto" else config.transport
    if config.device == "cuda" and not gpus_are_usable(config):
        yield skip(name, "--device cuda has no GPU to use")
        return
    try:
        token = shared_token()
        network = network_towards(config, JoinUrl("tcp", target, ""), token)
        PeerConnection.dial(
            target, token, time.monotonic() + timeout_s, allow_forwarding=True
        ).close()
    except (ConfigError, OSError) as error:
        cause = cause_of(error) if isinstance(error, OSError) else error
        fix = f"run `splitserve bench transfer --listen {target}` there, and open that port"
        yield from_error(name, f"can't reach {target}: {cause}", fix)
        return
    end = BenchEndpoint(transport, "cuda" if config.device == "cuda" else "cpu", network)
    try:
        yield ok(name, f"from {target} to {network.host} over {transport}, {_pull(end, target)}")
    except (ConfigError, PeerError) as error:
        yield from_error(name, error, "give the target a --port-range that this machine may reach")


def _pull(end: "BenchEndpoint", target: Address) -> str:
    """Returns a description of what was verified."""
    from splitserve.worker.kv.transport_bench import sweep

    [_] = sweep(end, target, _BLOCK_BYTES, [_BLOCKS], seconds=0)
    size_mib = 2 * _BLOCKS * _BLOCK_BYTES >> 20
    return f"a pool of {size_mib} MiB was read whole and in scattered blocks; every byte was right"
