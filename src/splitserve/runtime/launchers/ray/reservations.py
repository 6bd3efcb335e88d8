"""Which node of a cluster each rank goes to, and what it reserves there."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from splitserve.errors import ConfigError
from splitserve.protocol.launch import InstanceConfig, RankId

_Amounts = Mapping[str, float]  # by Ray's names, such as CPU and GPU

_THREADS_PER_CPU = 4


@dataclass(frozen=True)
class Node:
    id: str
    host: str
    total: _Amounts
    free: _Amounts


@dataclass(frozen=True)
class ResourceDemand:
    """What one rank takes of the resource that it computes on."""

    resource: str
    reserved: float
    wanted: float  # so as to share it with no other rank


def cpu_demand(threads: int | None) -> ResourceDemand:
    wanted = threads or 1
    return ResourceDemand("CPU", wanted / _THREADS_PER_CPU, wanted)


def gpu_demand(instances: Sequence[InstanceConfig], nodes: Sequence[Node]) -> ResourceDemand:
    """A whole GPU, or an equal part of one if there are too few.

    Ray picks the GPU for a part, and might pick the same for two ranks of an instance. So only
    instances of one rank share.
    """
    gpus = sum(math.floor(node.total.get("GPU", 0)) for node in nodes)
    can_share = gpus and all(each.layout.size == 1 for each in instances)
    sharers = math.ceil(len(instances) / gpus) if can_share else 1
    part = 10_000 // sharers / 10_000
    return ResourceDemand("GPU", part, part)


def check_cluster(ranks: int, demand: ResourceDemand, nodes: Sequence[Node]) -> None:
    """Refuse what would not fit even if the cluster were idle."""
    amounts = [node.total.get(demand.resource, 0) for node in nodes]
    room = sum(_slots(amount, demand.reserved) for amount in amounts)
    if room < ranks:
        listed = ", ".join(f"{a:g} on {node.host}" for a, node in zip(amounts, nodes, strict=True))
        options = "the parallel sizes" + (" or --threads" if demand.resource == "CPU" else "")
        raise ConfigError(
            f"{describe_need(ranks, demand)}, but the Ray cluster has {sum(amounts):g} ({listed}), "
            f"which is room for {room}; add nodes, or lower {options}"
        )


def describe_need(ranks: int, demand: ResourceDemand) -> str:
    who = "1 rank needs" if ranks == 1 else f"{ranks} ranks need"
    return f"{who} {ranks * demand.reserved:g} {demand.resource} ({demand.reserved:g} each)"


def place(
    instances: Sequence[InstanceConfig], demand: ResourceDemand, nodes: Sequence[Node]
) -> dict[RankId, Node] | None:
    """None if too little is free. Of two equal nodes, the earlier is taken.

    A stage's ranks exchange rows in every layer, so they share a node's CPUs before a stage
    is split. Stages and instances talk seldom, so they take another node before they share.
    """
    free = [node.free.get(demand.resource, 0) for node in nodes]
    if nodes and any(each.transports in (("shm",), ("cuda-ipc",)) for each in instances):
        ranks = sum(each.layout.size for each in instances)
        if _slots(max(free), demand.reserved) >= ranks:
            nodes, free = [nodes[free.index(max(free))]], [max(free)]
        elif indices := _fill_by_stage(instances, [_slots(each, demand.wanted) for each in free]):
            return {rank: nodes[index] for rank, index in indices.items()}
    shares = (demand.wanted, max(demand.wanted / 2, demand.reserved), demand.reserved)
    for share, split_stages in (*((share, False) for share in shares), (demand.reserved, True)):
        room = [_slots(amount, share) for amount in free]
        if indices := _fill(instances, room, split_stages):
            return {rank: nodes[index] for rank, index in indices.items()}
    return None


def _fill(
    instances: Sequence[InstanceConfig], room: list[int], split_stages: bool
) -> dict[RankId, int] | None:
    """As many whole stages as fit go to the roomiest node, and so on, the widest first."""
    indices: dict[RankId, int] = {}
    for instance in sorted(instances, key=lambda each: -each.layout.stage_size):
        start, tp, stage = 0, instance.layout.tp, instance.layout.stage_size
        while start < instance.layout.size:
            if not any(room):
                return None
            index = room.index(max(room))
            stop = min(start + room[index], instance.layout.size)
            if stop - stop % stage > start:
                stop -= stop % stage
            elif not split_stages:
                return None
            elif stop - stop % tp > start:
                stop -= stop % tp
            indices |= {RankId(instance.id, rank): index for rank in range(start, stop)}
            room[index] -= stop - start
            start = stop
    return indices


def _fill_by_stage(
    instances: Sequence[InstanceConfig], room: list[int]
) -> dict[RankId, int] | None:
    """The same stage of every instance shares a node, so that KV never leaves it."""
    if len({each.layout.pp for each in instances}) > 1:
        return None
    indices: dict[RankId, int] = {}
    width = sum(each.layout.stage_size for each in instances)
    for stage in range(instances[0].layout.pp):
        index = next((index for index, slots in enumerate(room) if slots >= width), None)
        if index is None:
            return None
        room[index] -= width
        for each in instances:
            ranks = range(stage * each.layout.stage_size, (stage + 1) * each.layout.stage_size)
            indices |= {RankId(each.id, rank): index for rank in ranks}
    return indices


def _slots(amount: float, share: float) -> int:
    return math.floor(amount / share + 1e-6)  # Ray counts in ten-thousandths
