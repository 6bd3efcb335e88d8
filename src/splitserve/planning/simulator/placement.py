"""From `serve`'s options to a simulated cluster, sized and placed by the engine's own rules."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from splitserve.backends.base import ModelSetup
from splitserve.config.device import BackendName, TransportName
from splitserve.config.engine import EngineConfig
from splitserve.config.model import DTYPE_BYTES
from splitserve.config.parallel import Role
from splitserve.errors import ConfigError
from splitserve.models.sharding import check_layout, shard_of
from splitserve.models.spec import ModelSource
from splitserve.planning.costs.base import Costs
from splitserve.planning.simulator.cluster import InstancePlacement, RankPlacement, SimulatedCluster
from splitserve.protocol.launch import InstanceConfig, RankId
from splitserve.runtime.launchers.ray import reservations
from splitserve.runtime.resolve_config import fewest_pool_tokens, resolve_for_device
from splitserve.runtime.resources.cgroups import MemoryLimits
from splitserve.runtime.resources.cpu_placement import Cores, place_on_cores
from splitserve.runtime.resources.gpus import place_on_gpus, with_default_instances
from splitserve.runtime.resources.memory import HostRank, Machine, fit_memory
from splitserve.worker.kv import sizing


@dataclass(frozen=True)
class SimulationEnv:
    """A model on some hardware."""

    model: ModelSource
    costs: Costs
    node_bytes_per_s: float = math.inf

    @property
    def is_cpu(self) -> bool:
        return self.costs.hardware.device == "cpu"

    @property
    def devices_per_node(self) -> int:
        return self.costs.hardware.devices_per_node

    def check_cores(self, devices: int | None) -> None:
        if devices and devices > self.devices_per_node:
            raise ConfigError(
                f"a device is a core here, and the profile's CPU has {self.devices_per_node}; "
                f"use --devices {self.devices_per_node} or fewer"
            )


def build_cluster(
    env: SimulationEnv, config: EngineConfig, devices: int | None = None
) -> SimulatedCluster:
    """By default, on a GPU for each rank or on all of the CPU. Refuses what `serve` would."""
    if devices and not env.is_cpu:
        config = with_default_instances(config, devices)
    instances = _resolve(env, config, config.instance_roles())
    if env.is_cpu:
        placements = _place_on_cores(env, config, instances, devices)
    else:
        placements = _place_on_gpus(env, instances, devices)
    on_device = Counter(rank for ranks in placements for rank in ranks)
    placed = (
        InstancePlacement(each, _pool_blocks(env, each, [on_device[r] for r in ranks]), ranks)
        for each, ranks in zip(instances, placements, strict=True)
    )
    cores = (devices or env.devices_per_node) if env.is_cpu else 1
    return SimulatedCluster(config, env.costs, tuple(placed), env.node_bytes_per_s, cores)


def place_alone(
    env: SimulationEnv, config: EngineConfig, role: Role, threads: int
) -> InstancePlacement:
    """One instance of a role, on devices of its own."""
    [instance] = _resolve(env, config, {role: role})
    size, node = instance.layout.size, env.devices_per_node
    if env.is_cpu:
        placements = (RankPlacement(0, 0, threads),) * size
    else:
        placements = tuple(RankPlacement(*divmod(rank, node)) for rank in range(size))
    return InstancePlacement(instance, _pool_blocks(env, instance, [1] * size), placements)


def _resolve(
    env: SimulationEnv, config: EngineConfig, roles: dict[str, Role]
) -> list[InstanceConfig]:
    hardware = env.costs.hardware
    for layout in {config.layout(role) for role in roles.values()}:
        check_layout(env.model.spec, layout)
        env.costs.stages(layout)
    backend: BackendName = "native" if env.is_cpu else "triton"
    transport: TransportName = "tcp" if config.transport == "auto" else config.transport
    transports = () if config.mode == "colocated" else (transport,)
    instances = resolve_for_device(config, env.model, roles, hardware.device, backend, transports)
    return _fit_host(env, config, instances) if env.is_cpu else instances


def _place_on_cores(
    env: SimulationEnv,
    config: EngineConfig,
    instances: Sequence[InstanceConfig],
    devices: int | None,
) -> list[tuple[RankPlacement, ...]]:
    env.check_cores(devices)
    cores = devices or env.devices_per_node
    ranks = sum(each.layout.size for each in instances)
    machine = Cores(tuple((core,) for core in range(cores)))
    assigned = iter(place_on_cores(ranks, machine, config.threads))
    return [
        tuple(RankPlacement(0, 0, next(assigned).threads) for _ in range(each.layout.size))
        for each in instances
    ]


def _place_on_gpus(
    env: SimulationEnv, instances: Sequence[InstanceConfig], devices: int | None
) -> list[tuple[RankPlacement, ...]]:
    sizes = [each.layout.size for each in instances]
    devices = devices or sum(sizes)
    if max(sizes) > devices:
        raise ConfigError(
            f"an instance needs {max(sizes)} GPUs, one for each rank, and --devices is {devices}; "
            "lower the parallel sizes"
        )
    if devices > env.devices_per_node:
        return _place_on_nodes(instances, devices, env.devices_per_node)
    assigned = iter(place_on_gpus(sizes, devices))
    return [tuple(RankPlacement(0, next(assigned).gpu) for _ in range(size)) for size in sizes]


def _place_on_nodes(
    instances: Sequence[InstanceConfig], devices: int, each_node: int
) -> list[tuple[RankPlacement, ...]]:
    """As the Ray launcher does."""
    counts = [min(each_node, devices - first) for first in range(0, devices, each_node)]
    nodes = [
        reservations.Node(str(n), f"node {n}", {"GPU": count}, {"GPU": count})
        for n, count in enumerate(counts)
    ]
    demand = reservations.gpu_demand(instances, nodes)
    reservations.check_cluster(sum(each.layout.size for each in instances), demand, nodes)
    hosts = reservations.place(instances, demand, nodes)
    assert hosts is not None
    taken: Counter[int] = Counter()
    placements = []
    for instance in instances:
        ranks = []
        for rank in range(instance.layout.size):
            node = int(hosts[RankId(instance.id, rank)].id)
            ranks.append(RankPlacement(node, taken[node] % counts[node]))
            taken[node] += 1
        if any(each.node != ranks[r - r % instance.layout.tp].node for r, each in enumerate(ranks)):
            raise ConfigError(
                f"a tensor parallel group of {instance.id} would span nodes of {each_node} GPUs, "
                "which is not modelled; use a size that divides a node, or a pipeline"
            )
        placements.append(tuple(ranks))
    _check_reach(instances, placements)
    return placements


def _check_reach(
    instances: Sequence[InstanceConfig], placements: list[tuple[RankPlacement, ...]]
) -> None:
    if instances[0].transports not in (("cuda-ipc",), ("shm",)):
        return
    stage_nodes = {
        tuple(rank.node for rank in ranks[:: each.layout.tp])
        for each, ranks in zip(instances, placements, strict=True)
    }
    if len(stage_nodes) > 1 and len({rank.node for ranks in placements for rank in ranks}) > 1:
        raise ConfigError(
            f"--transport {instances[0].transports[0]} stays within a node, and these instances "
            "neither fit on one nor have matching stages that do; use --transport auto"
        )


def _pool_blocks(env: SimulationEnv, instance: InstanceConfig, on_device: Sequence[int]) -> int:
    """The KV blocks of an instance: those of its smallest rank's pool."""
    if env.is_cpu:
        assert instance.cache.num_blocks is not None
        return instance.cache.num_blocks
    blocks = []
    for rank, count in enumerate(on_device):
        setup = ModelSetup(
            model=env.model.spec,
            shard=shard_of(env.model.spec, instance.layout, rank),
            dtype=instance.dtype,
            block_size=instance.cache.block_size,
            max_model_len=instance.max_model_len,
            scheduler=instance.scheduler,
        )
        share = sizing.GpuMemoryBudget(
            env.costs.hardware.memory_bytes, instance.cache.gpu_memory_utilization, count
        )
        blocks.append(
            sizing.pool_blocks(setup, share, _working_bytes(setup), instance.cache.num_blocks)
        )
    return min(blocks)


def _working_bytes(setup: ModelSetup) -> int:
    """An estimate of what a rank measures as it starts: the largest step's rows, and its logits."""
    model = setup.model
    row = 6 * model.hidden_size + 3 * len(setup.shard.mlp)
    rows_bytes = setup.scheduler.max_num_batched_tokens * row * DTYPE_BYTES[setup.dtype]
    return rows_bytes + 3 * 4 * setup.scheduler.max_logit_rows * model.vocab_size


def _fit_host(
    env: SimulationEnv, config: EngineConfig, instances: list[InstanceConfig]
) -> list[InstanceConfig]:
    size_bytes = env.costs.hardware.memory_bytes
    memory = MemoryLimits(machine_bytes=size_bytes, limit_bytes=size_bytes, free_bytes=size_bytes)
    ranks = [HostRank(each, rank) for each in instances for rank in range(each.layout.size)]
    machine = Machine("the profile's machine", memory, ranks, has_front_end=True)
    return fit_memory(instances, [machine], fewest_pool_tokens(config)).instances
