"""Instances on one CPU divide its cores between those of them that have work.

An allocation is only a thread count, which the instance uses from its next step on. Nothing is
held, so a death loses nothing, and a lost message costs speed only until the next tick repeats it.
"""

from collections.abc import Iterable

from splitserve.core.commands import Send
from splitserve.core.router.instances import InstanceView
from splitserve.protocol.messages import UseThreads


def core_pools(instances: Iterable[InstanceView]) -> list[list[InstanceView]]:
    pools: dict[str, list[InstanceView]] = {}
    for instance in instances:
        if instance.info.cores:
            pools.setdefault(instance.info.cores.pool, []).append(instance)
    return list(pools.values())


def allocate_cores(instances: Iterable[InstanceView], *, repeat: bool = False) -> list[Send]:
    sends = []
    for pool in core_pools(instances):
        busy = [each for each in pool if each.is_busy]
        for place, instance in enumerate(busy):
            assert instance.info.cores is not None
            threads = max(1, (instance.info.cores.threads + place) // len(busy))
            if repeat or threads != instance.threads:
                instance.threads = threads
                sends.append(Send(instance.info.address, UseThreads(threads)))
    return sends
