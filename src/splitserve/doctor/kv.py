"""Moving KV between two processes by the real transports, as `bench transfer` does."""

import secrets
import time
from collections.abc import Iterator
from contextlib import nullcontext

from splitserve.config.engine import EngineConfig
from splitserve.config.network import Address, Network
from splitserve.doctor.addresses import route_to
from splitserve.doctor.gpus import gpus_are_usable
from splitserve.doctor.results import CheckResult, cause_of, fail, from_error, ok, skip
from splitserve.errors import ConfigError, SplitserveError
from splitserve.runtime.discovery.base import JoinUrl
from splitserve.runtime.launchers.choice import chosen_host, worker_network
from splitserve.runtime.rpc.token_file import shared_token
from splitserve.transport.net.sockets import PeerConnection

OTHER_TRANSPORT = "use another --transport; `splitserve bench transfer` shows this one's own log"
OPEN_PORTS = "give the target a --port-range that this machine may reach"

_BLOCK_BYTES = 64 << 10
_BLOCKS = 16  # in a scattered batch; the pool has twice as many


def check_local_path(config: EngineConfig, transport: str) -> Iterator[CheckResult]:
    name, device = f"kv {transport}", "cuda" if gpus_are_usable(config) else "cpu"
    if transport == "cuda-ipc" and device != "cuda":
        if config.transport == transport:
            yield fail(name, "it needs a GPU that can be used", "use --transport auto")
        return
    # On loopback and any port, so that this fails for no reason that `addresses.py` reports.
    network = Network(token=secrets.token_hex(32), transfer_engine=config.transfer_engine())
    place = "GPU 0" if device == "cuda" else "this machine"
    try:
        verified = _pull(transport, device, network, None)
    except (SplitserveError, OSError) as error:
        # `auto` passes over cuda-ipc where that fails.
        is_needed = transport != "cuda-ipc" or config.transport == transport
        yield from_error(name, error, OTHER_TRANSPORT, is_needed=is_needed)
    else:
        yield ok(name, f"between two processes on {place}, {verified}")


def check_remote_path(
    config: EngineConfig, target: Address, timeout_s: float
) -> Iterator[CheckResult]:
    name, transport = "kv target", "tcp" if config.transport == "auto" else config.transport
    if config.device == "cuda" and not gpus_are_usable(config):
        yield skip(name, "--device cuda has no GPU to use")
        return
    try:
        token = shared_token()
        host = chosen_host(config) or route_to(JoinUrl("tcp", target, ""))
        network = worker_network(config, token, host)
        deadline = time.monotonic() + timeout_s
        PeerConnection.dial(target, token, deadline, allow_forwarding=True).close()
    except (ConfigError, OSError) as error:
        cause = cause_of(error) if isinstance(error, OSError) else error
        fix = f"run `splitserve bench transfer --listen {target}` there, and open that port"
        yield from_error(name, f"can't reach {target}: {cause}", fix)
        return
    verified = _pull(transport, "cuda" if config.device == "cuda" else "cpu", network, target)
    yield ok(name, f"from {target} to {network.host} over {transport}, {verified}")


def _pull(transport: str, device: str, network: Network, target: Address | None) -> str:
    """With no target, reads from a child process. Returns a description of what was verified."""
    from splitserve.bench.local_target import local_target
    from splitserve.worker.kv.transport_bench import BenchEndpoint, sweep

    endpoint = BenchEndpoint(transport, device, network)
    with nullcontext(target) if target else local_target(endpoint) as address:
        [_] = sweep(endpoint, address, _BLOCK_BYTES, [_BLOCKS], seconds=0)
    size_mib = 2 * _BLOCKS * _BLOCK_BYTES >> 20
    return f"a pool of {size_mib} MiB was read whole and in scattered blocks; every byte was right"
