"""Which transports the instances of a cluster will use, known before a request depends on it."""

import logging
from itertools import product

from splitserve.core.router.kv_handshakes import may_hand_off
from splitserve.errors import ConfigError
from splitserve.models.sharding import reshard
from splitserve.models.spec import ModelSpec
from splitserve.protocol.instance_info import InstanceInfo, obstacle

logger = logging.getLogger("splitserve")


def transports_in_use(
    model: ModelSpec, instances: list[InstanceInfo], *, roles_change: bool = False
) -> str:
    """Such as `shm`, `shm+tcp` or `none`. Raises if some pair has no way to move KV."""
    # One of each layout and placement stands for the rest, which keeps the pairs few.
    kinds = {
        (
            each.role,
            each.layout,
            each.transports,
            *((e.machine, e.gpu) for e in each.endpoints),
        ): each
        for each in instances
    }.values()
    routes = set()
    for prefill, decode in product(kinds, kinds):
        if may_hand_off(prefill, decode, roles_change):
            routes |= _routes(model, prefill, decode)
    for name, why in sorted(route for route in routes if route[1]):
        logger.warning("KV is staged through host memory, over %s, because %s", name, why)
    return "+".join(sorted({name for name, _ in routes})) or "none"


def _routes(model: ModelSpec, prefill: InstanceInfo, decode: InstanceInfo) -> set[tuple[str, str]]:
    """Each transport, with the reason if it takes the place of `cuda-ipc`."""
    routes = set()
    for rank, ours in enumerate(decode.endpoints):
        for overlap in reshard(model, prefill.layout, decode.layout, rank):
            theirs = prefill.endpoints[overlap.source.shard.rank]
            obstacles = {name: obstacle(name, ours, theirs) for name in decode.transports}
            name = next((name for name, why in obstacles.items() if why is None), None)
            if name is None:
                why = next(reversed(obstacles.values()), "it takes none")
                raise ConfigError(
                    f"--transport {'/'.join(decode.transports)} can't carry KV from {prefill.id} "
                    f"rank {overlap.source.shard.rank} to {decode.id} rank {rank}: {why}; "
                    "use --transport auto on both"
                )
            why = obstacles.get("cuda-ipc")
            routes.add((name, f"cuda-ipc can't join the ranks: {why}" if why else ""))
    return routes
