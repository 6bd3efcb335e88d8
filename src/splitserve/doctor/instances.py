"""A cluster's running instances: whether this machine reaches them, and they each other's KV."""

import contextlib
import secrets
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from splitserve.core.router.kv_handshakes import may_hand_off
from splitserve.doctor.findings import Finding, cause_of, count, fail, ok, refusal, skip
from splitserve.protocol.instance_info import InstanceInfo
from splitserve.protocol.messages import HandshakeResult, StartHandshake
from splitserve.transport.net.sockets import PeerConnection

_THREADS = 32
_MOST_SOURCES = 16  # for each reader
# Past an instance's own deadline for a pull, so that its account of a failure comes first.
_VERDICTS_S = 40.0
_OPEN_PORTS = (
    "every machine must reach the others' --node-ip on all of --port-range; an instance that "
    "advertises loopback serves only its own machine"
)


def check_instances(
    instances: list[InstanceInfo], token: str, timeout_s: float
) -> Iterator[Finding]:
    def dial(instance: InstanceInfo) -> PeerConnection:
        return PeerConnection.dial(instance.address, token, time.monotonic() + timeout_s)

    def greet(instance: InstanceInfo) -> str | None:
        try:
            dial(instance).close()
        except OSError as error:
            return f"can't reach {instance.id} at {instance.address}: {cause_of(error)}"
        return None

    def prove(reader: InstanceInfo, sources: list[InstanceInfo]) -> list[str]:
        try:
            with contextlib.closing(dial(reader)) as connection:
                return _failed_proofs(connection, sources)
        except OSError as error:
            return [f"{reader.id} gave no verdict on its KV paths: {cause_of(error)}"]

    with ThreadPoolExecutor(_THREADS) as threads:
        reached = []
        for instance, trouble in zip(instances, threads.map(greet, instances), strict=True):
            if trouble:
                yield refusal("instance addresses", trouble, _OPEN_PORTS)
            else:
                reached.append(instance)
        if reached:
            where = ", ".join(f"{each.id} at {each.address}" for each in reached)
            yield ok("instance addresses", f"reached from here, with this token: {where}")

        sources = [_sources(reader, turn, instances) for turn, reader in enumerate(reached)]
        readers = [reader for reader, its in zip(reached, sources, strict=True) if its]
        has_failed = False
        for errors in threads.map(prove, readers, filter(None, sources)):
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
    """Where there are too many, each reader takes the next few."""
    sources = [
        each
        for each in instances
        if each is not reader
        and each.fingerprint == reader.fingerprint
        and may_hand_off(each, reader, roles_change=True)
    ]
    first = turn * _MOST_SOURCES % max(len(sources), 1)
    return (sources[first:] + sources[:first])[:_MOST_SOURCES]


def _failed_proofs(reader: PeerConnection, sources: list[InstanceInfo]) -> list[str]:
    reader.deadline = time.monotonic() + _VERDICTS_S
    for source in sources:
        # Verdicts are remembered by incarnation. A new one makes bytes move now, and keeps this
        # verdict apart from the one that requests go by.
        reader.send_value(StartHandshake(replace(source, incarnation=secrets.randbits(62))))
    verdicts: list[HandshakeResult] = [reader.read_value(HandshakeResult) for _ in sources]
    return [verdict.error for verdict in verdicts if verdict.error]
