"""Instances on one CPU divide its cores between those of them that have work.

A loan is only a thread count, which the borrower uses from its next step on. Nothing is held, so a
death loses nothing, and a message that goes astray costs speed until the next tick repeats it.
"""

from collections.abc import Iterable

from splitserve.core.commands import Send
from splitserve.core.router.instances import InstanceView
from splitserve.protocol.messages import UseThreads


def core_pools(members: Iterable[InstanceView]) -> list[list[InstanceView]]:
    pools: dict[str, list[InstanceView]] = {}
    for member in members:
        if member.info.cores:
            pools.setdefault(member.info.cores.pool, []).append(member)
    return list(pools.values())


def lend_cores(members: Iterable[InstanceView], *, repeat: bool = False) -> list[Send]:
    sends = []
    for pool in core_pools(members):
        busy = [member for member in pool if member.is_busy]
        for place, member in enumerate(busy):
            assert member.info.cores is not None
            threads = max(1, (member.info.cores.threads + place) // len(busy))
            if repeat or threads != member.threads:
                member.threads = threads
                sends.append(Send(member.info.address, UseThreads(threads)))
    return sends
