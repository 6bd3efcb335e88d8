"""Whether KV can move between two instances, settled before any request depends on it."""

from splitserve.spec.errors import ConfigError
from splitserve.spec.geometry import reshard
from splitserve.spec.peers import InstanceInfo, check_compatible, transport_between
from splitserve.spec.ranks import InstanceSettings


def check_pair(prefill: InstanceInfo, decode: InstanceInfo, settings: InstanceSettings) -> str:
    """Returns the transports that their ranks will use, such as `shm` or `shm+tcp`."""
    check_compatible(prefill, decode)
    used = set()
    for rank, ours in enumerate(decode.endpoints):
        for overlap in reshard(settings.model.spec, prefill.layout, decode.layout, rank):
            theirs = prefill.endpoints[overlap.source_rank]
            name = transport_between(ours, theirs, settings.transports)
            if name is None:
                raise ConfigError(
                    f"--transport {settings.transports[0]} can't carry KV from {prefill.id} rank "
                    f"{overlap.source_rank} to {decode.id} rank {rank}, which is on another "
                    "machine; use --transport auto"
                )
            used.add(name)
    return "+".join(sorted(used))
