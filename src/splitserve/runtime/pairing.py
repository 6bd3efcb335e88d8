"""Which transports the instances of a cluster will use, known before a request depends on it."""

from itertools import product

from splitserve.spec.errors import ConfigError
from splitserve.spec.geometry import reshard
from splitserve.spec.model import ModelSpec
from splitserve.spec.peers import InstanceInfo, transport_between


def transports_in_use(model: ModelSpec, instances: list[InstanceInfo]) -> str:
    """Such as `shm`, `shm+tcp` or `none`. Raises if some pair has no way to move KV."""
    # Instances that are laid out and placed alike pair alike, and a cluster has few kinds.
    kinds = {
        (each.role, each.layout, each.transports, *(end.machine for end in each.endpoints)): each
        for each in instances
    }.values()
    used = set()
    for prefill, decode in product(kinds, kinds):
        if prefill.role != decode.role and prefill.role != "decode" and decode.role != "prefill":
            used |= _transports_between(model, prefill, decode)
    return "+".join(sorted(used)) or "none"


def _transports_between(model: ModelSpec, prefill: InstanceInfo, decode: InstanceInfo) -> set[str]:
    used = set()
    for rank, ours in enumerate(decode.endpoints):
        for overlap in reshard(model, prefill.layout, decode.layout, rank):
            name = transport_between(
                ours, prefill.endpoints[overlap.source_rank], decode.transports
            )
            if name is None:
                raise ConfigError(
                    f"--transport {'/'.join(decode.transports)} can't carry KV from {prefill.id} "
                    f"rank {overlap.source_rank} to {decode.id} rank {rank}, which is on another "
                    "machine or has another transport; use --transport auto on both"
                )
            used.add(name)
    return used
