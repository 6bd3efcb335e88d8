"""The address and the ports that workers started here would listen on."""

import asyncio
import contextlib
import ipaddress
from collections.abc import Iterator

from splitserve.config.engine import EngineConfig
from splitserve.config.network import Network
from splitserve.doctor.results import CheckResult, count, fail, from_error, ok, skip, warn
from splitserve.errors import ConfigError, PeerError
from splitserve.runtime.discovery.base import JoinUrl
from splitserve.runtime.discovery.reach import address_that_reaches
from splitserve.runtime.launchers.choice import chosen_host, worker_network
from splitserve.transport.net.sockets import address_of, listen_tcp

_LOOPBACK = "127.0.0.1"
_SET_NODE_IP = "set --node-ip to the address by which other machines reach this one"
# A default `serve`: the supervisor's, and for each of two ranks, one for control and one for KV.
_FEWEST_PORTS = 5
_MOST_PORTS_TRIED = 16


def check_addresses(config: EngineConfig, join: JoinUrl | None) -> Iterator[CheckResult]:
    name = "address"
    try:
        route = route_to(join) if join else _LOOPBACK
    except PeerError as error:
        yield skip(name, f"unknown, with no route to {join}: {error}")
        return
    network = worker_network(config, "", route)
    try:
        with listen_tcp(Network(token="", host=network.host)) as listener:
            bound = ipaddress.ip_address(address_of(listener).host)
    except ConfigError as error:
        source = "" if config.node_ip else ", which overrides VLLM_HOST_IP"
        yield from_error(name, f"{error}{source}", _SET_NODE_IP)
        return
    if chosen_host(config):
        origin = "from --node-ip" if config.node_ip else "from VLLM_HOST_IP"
    else:
        origin = f"which reaches {join}" if join else "which suits one machine"
    detail = f"workers would listen on and advertise {network.host}, {origin}"
    if bound.is_unspecified:
        yield warn(name, f"{detail}, and no other machine can dial that", _SET_NODE_IP)
    elif bound.is_loopback and not ipaddress.ip_address(route).is_loopback:
        yield warn(name, f"{detail}, but {join} is reached from {route}", _SET_NODE_IP)
    else:
        yield ok(name, detail)
    if network.port_range:
        yield _check_ports(network, network.port_range)


def _check_ports(network: Network, ports: tuple[int, int]) -> CheckResult:
    free = 0
    with contextlib.ExitStack() as held, contextlib.suppress(ConfigError):
        while free < _MOST_PORTS_TRIED:
            held.enter_context(listen_tcp(network))
            free += 1
    detail = f"{'at least ' if free == _MOST_PORTS_TRIED else ''}{count(free, 'port')} of "
    detail += f"{ports[0]}-{ports[1]} can be listened on at {network.host}"
    if free >= _FEWEST_PORTS:
        return ok("ports", detail)
    fix = "widen --port-range, and keep it above 1023"
    return fail("ports", f"{detail}, and a default `serve` takes {_FEWEST_PORTS}", fix)


def route_to(url: JoinUrl) -> str:
    """This machine's address on the way there. Raises `PeerError` if there is no route."""
    # Not `asyncio.run`, whose ending would wait for a look-up that has timed out.
    return asyncio.new_event_loop().run_until_complete(address_that_reaches(url))
