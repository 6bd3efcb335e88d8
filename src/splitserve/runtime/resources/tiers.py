"""How much host memory the KV tiers take, in blocks of an instance's host pool."""

from msgspec.structs import replace

from splitserve.protocol.launch import InstanceConfig
from splitserve.runtime.resources.cgroups import MemoryLimits

_STAGING_BYTES = 256 << 20
_STAGING_BLOCKS = range(16, 1025)
_STAGING_STATES = 4
_DEFAULT_SHARE = 1 / 2
_USUAL_GPUS = 8


def with_ram(instance: InstanceConfig, blocks: int, block_bytes: int) -> InstanceConfig:
    """A store needs room in the host pool for KV on its way. The RAM tier counts towards that."""
    staging, demand = 0, instance.block_demand
    if instance.cache.kv_store.stores:
        staging = min(max(_STAGING_BYTES // block_bytes, _STAGING_BLOCKS[0]), _STAGING_BLOCKS[-1])
        staging = max(staging, _STAGING_STATES * demand.pool_for(demand.state_blocks))
    cache = replace(instance.cache, ram_blocks=blocks, staging_blocks=max(0, staging - blocks))
    return replace(instance, cache=cache)


def default_ram_bytes(memory: MemoryLimits, spare_bytes: int, gpus: float) -> int:
    """For ranks that take the memory of so many GPUs.

    Other servers may have the rest of the machine's or the container's GPUs, and do the same. They
    all find the memory free, since a tier takes it only as it fills.
    """
    machine_gpus = memory.gpus or _USUAL_GPUS
    machine_share = memory.machine_bytes * min(1, gpus / machine_gpus)
    container_share = memory.limit_bytes * gpus / (memory.container_gpus or machine_gpus)
    return int(_DEFAULT_SHARE * min(spare_bytes, machine_share, container_share))
