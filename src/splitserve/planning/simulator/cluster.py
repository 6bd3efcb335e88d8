"""A deployment as the simulator sees it: instances, their ranks' devices, and what things cost."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

from splitserve.config.engine import EngineConfig
from splitserve.models.sharding import reshard, shard_of
from splitserve.planning.costs.base import Contention, Costs
from splitserve.planning.simulator.clock import Demands, Resource
from splitserve.protocol.launch import InstanceConfig


class RankPlacement(NamedTuple):
    node: int
    device: int  # a GPU of that node; a CPU counts as one
    threads: int = 1


@dataclass(frozen=True)
class InstancePlacement:
    config: InstanceConfig
    num_blocks: int
    ranks: tuple[RankPlacement, ...]  # by rank
    is_instant: bool = False  # its steps and hand-offs take no time, to judge the others alone

    @cached_property
    def max_model_len(self) -> int:
        return self.config.longest_with(self.num_blocks)


@dataclass(frozen=True)
class SimulatedCluster:
    config: EngineConfig
    costs: Costs
    instances: tuple[InstancePlacement, ...]
    node_bytes_per_s: float  # what all of a node's ranks can send to others together, or receive
    cores: int = 1  # of a CPU, which its instances share

    @property
    def max_model_len(self) -> int:
        return min(each.max_model_len for each in self.instances)


class TransferPath(NamedTuple):
    """What it takes to move KV from one instance to another."""

    latency_s: float
    token_s: float  # with the links to itself
    token_bytes: int
    demands: Demands


class Devices:
    """A cluster's processors and links during one run, and who competes for them."""

    def __init__(self, cluster: SimulatedCluster) -> None:
        self.cluster = cluster
        self.path = cache(self._path)
        self._placements = {each.config.id: each for each in cluster.instances}
        self._sharing = cluster.costs.sharing
        self._is_cpu = cluster.costs.hardware.device == "cpu"
        self._processors: dict[object, Resource] = defaultdict(
            lambda: Resource(self._sharing.slowdown)
        )
        # A link is shared evenly, as a GPU is.
        self._links: dict[object, Resource] = defaultdict(lambda: Resource(Contention().slowdown))
        self._ranks_on = Counter(
            rank[:2] for each in cluster.instances if not each.is_instant for rank in each.ranks
        )

    def has_to_itself(self, instance: InstancePlacement) -> bool:
        """Whether it shares no device, so that nothing can change the pace of its steps."""
        return not self._is_cpu and all(self._ranks_on[rank[:2]] == 1 for rank in instance.ranks)

    def demands(self, ranks: Sequence[RankPlacement], threads: int) -> Demands:
        """What a stage with these ranks demands of each processor."""
        counts = Counter(rank[:2] for rank in ranks)
        return tuple((self._processors[key], count * threads) for key, count in counts.items())

    def steal(self, host_s: float) -> None:
        """On a CPU with every core busy, host work delays the running steps."""
        if self._is_cpu:
            cpu = self._processors[0, 0]
            if lost_s := self._sharing.stolen_s(host_s, int(cpu.demand)):
                for task in cpu.tasks:
                    task.delay(lost_s)

    def _path(
        self, source_id: str, target_id: str, source_group: int = 0, target_group: int = 0
    ) -> TransferPath:
        """Ranks pull at once, so the link that is busy for longest sets the pace."""
        source, target = self._placements[source_id], self._placements[target_id]
        if source.is_instant or target.is_instant:
            return TransferPath(0.0, 0.0, 0, ())
        hardware, config = self.cluster.costs.hardware, target.config
        model = config.model.spec
        busy_s: dict[object, float] = defaultdict(float)
        latency_s, token_bytes = 0.0, 0
        for rank, here in enumerate(target.ranks):
            if shard_of(model, config.layout, rank).tp.dp_rank != target_group:
                continue
            for theirs, _ in reshard(model, source.config.layout, config.layout, rank):
                if theirs.shard.tp.dp_rank != source_group:
                    continue
                there = source.ranks[theirs.shard.rank]
                page_bytes = theirs.shard.cache.groups[theirs.group].spec.token_bytes(config.dtype)
                size_bytes = len(theirs.layers) * len(theirs.heads) * page_bytes
                is_far = here.node != there.node
                link = hardware.between_nodes if is_far else hardware.within_node
                busy_s["into", here[:2], is_far] += size_bytes / link.bytes_per_s
                busy_s["out of", there[:2], is_far] += size_bytes / link.bytes_per_s
                if is_far:
                    busy_s["into", here.node] += size_bytes / self.cluster.node_bytes_per_s
                    busy_s["out of", there.node] += size_bytes / self.cluster.node_bytes_per_s
                latency_s = max(latency_s, link.latency_s)
                token_bytes += size_bytes
        token_s = max(busy_s.values())
        demands = tuple((self._links[key], each / token_s) for key, each in busy_s.items() if each)
        return TransferPath(latency_s, token_s, token_bytes, demands)
