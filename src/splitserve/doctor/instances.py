"""A cluster's running instances: whether they can be reached, and can read each other's KV."""

import contextlib
import secrets
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from splitserve.core.router.kv_handshakes import may_hand_off
from splitserve.doctor.results import CheckResult, cause_of, count, fail, from_error, ok, skip
from splitserve.protocol.instance_info import InstanceInfo
from splitserve.protocol.messages import HandshakeResult, StartHandshake
from splitserve.transport.net.sockets import PeerConnection

_THREADS = 32
_MOST_SOURCES = 16  # for each reader
# Longer than an instance's own deadline for a pull, so that its more precise error comes first.
_HANDSHAKES_TIMEOUT_S = 40.0
_OPEN_PORTS = (
    "every machine must reach the others' --node-ip on all of --port-range; an instance that "
    "advertises loopback serves only its own machine"
)


def check_instances(
    instances: list[InstanceInfo], token: str, timeout_s: float
) -> Iterator[CheckResult]:
    def dial(instance: InstanceInfo) -> PeerConnection:
        return PeerConnection.dial(instance.address, token, time.monotonic() + timeout_s)

    def try_connect(instance: InstanceInfo) -> str | None:
        try:
            dial(instance).close()
        except OSError as error:
            return f"can't reach {instance.id} at {instance.address}: {cause_of(error)}"
        return None

    def handshake(reader: InstanceInfo, sources: list[InstanceInfo]) -> list[str]:
        try:
            with contextlib.closing(dial(reader)) as connection:
                return _failed_handshakes(connection, sources)
        except OSError as error:
            return [f"{reader.id} gave no answer about its KV paths: {cause_of(error)}"]

    with ThreadPoolExecutor(_THREADS) as threads:
        reached = []
        for instance, problem in zip(instances, threads.map(try_connect, instances), strict=True):
            if problem:
                yield from_error("instance addresses", problem, _OPEN_PORTS)
            else:
                reached.append(instance)
        if reached:
            where = ", ".join(f"{each.id} at {each.address}" for each in reached)
            yield ok("instance addresses", f"reached from here, with this token: {where}")

        sources = [_sources(reader, turn, instances) for turn, reader in enumerate(reached)]
        readers = [reader for reader, its in zip(reached, sources, strict=True) if its]
        has_failed = False
        for errors in threads.map(handshake, readers, filter(None, sources)):
            for error in errors:
                has_failed = True
                yield fail("kv path", error, f"give both the same --transport; {_OPEN_PORTS}")
    if not readers:
        yield skip("kv path", "of the instances reached, none takes KV from another")
    elif not has_failed:
        yield ok(
            "kv path",
            f"in {count(sum(map(len, sources)), 'pair')} of running instances, each decode rank "
            "has just read a known block from the prefill ranks that it needs, every byte right",
        )


def _sources(reader: InstanceInfo, turn: int, instances: list[InstanceInfo]) -> list[InstanceInfo]:
    """The instances that `reader` pulls KV from. With too many, each reader checks a few."""
    sources = [
        each
        for each in instances
        if each is not reader
        and each.fingerprint == reader.fingerprint
        and may_hand_off(each, reader, roles_change=True)
    ]
    first = turn * _MOST_SOURCES % max(len(sources), 1)
    return (sources[first:] + sources[:first])[:_MOST_SOURCES]


def _failed_handshakes(reader: PeerConnection, sources: list[InstanceInfo]) -> list[str]:
    reader.deadline = time.monotonic() + _HANDSHAKES_TIMEOUT_S
    for source in sources:
        # Handshakes are cached by incarnation. A new one forces a real transfer, and keeps this
        # result apart from the one that routing uses.
        reader.send_value(StartHandshake(replace(source, incarnation=secrets.randbits(62))))
    answers: list[HandshakeResult] = [reader.read_value(HandshakeResult) for _ in sources]
    return [answer.error for answer in answers if answer.error]
