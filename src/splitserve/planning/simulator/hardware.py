"""The simulated processors and links of a cluster, and who competes for them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from splitserve.models.sharding import reshard
from splitserve.planning.simulator.clock import Demands, Resource
from splitserve.planning.simulator.cluster import InstancePlacement, RankPlacement, SimulatedCluster


class TransferPath(NamedTuple):
    """What it takes to move KV from one instance to another."""

    latency_s: float
    token_s: float  # with the links to itself
    token_bytes: int
    demands: Demands


class Devices:
    def __init__(self, cluster: SimulatedCluster) -> None:
        self._cluster = cluster
        self._sharing = cluster.costs.sharing
        self._is_cpu = cluster.costs.hardware.device == "cpu"
        self._processors: dict[tuple[int, int], Resource] = defaultdict(
            lambda: Resource(self._sharing.slowdown)
        )
        self._links: dict[object, Resource] = defaultdict(Resource)
        self._paths: dict[tuple[str, str], TransferPath] = {}
        self._ranks_on = Counter(
            rank[:2] for each in cluster.instances if not each.is_instant for rank in each.ranks
        )

    def has_to_itself(self, instance: InstancePlacement) -> bool:
        """Whether it shares no device, so that nothing can change the pace of its steps."""
        alone = all(self._ranks_on[rank[:2]] == 1 for rank in instance.ranks)
        return instance.is_instant or (alone and not self._is_cpu)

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

    def path(self, source: InstancePlacement, target: InstancePlacement) -> TransferPath:
        key = source.config.id, target.config.id
        if key not in self._paths:
            self._paths[key] = self._trace(source, target)
        return self._paths[key]

    def _trace(self, source: InstancePlacement, target: InstancePlacement) -> TransferPath:
        """Ranks pull at once, so the link that is busy for longest sets the pace."""
        if source.is_instant or target.is_instant:
            return TransferPath(0.0, 0.0, 0, ())
        hardware, config = self._cluster.costs.hardware, target.config
        model = config.model.spec
        page_bytes = model.cache_groups[0].spec.token_bytes(config.dtype)
        busy_s: dict[object, float] = defaultdict(float)
        latency_s, token_bytes = 0.0, 0
        for rank, here in enumerate(target.ranks):
            for overlap in reshard(model, source.config.layout, config.layout, rank):
                there = source.ranks[overlap.source_rank]
                size_bytes = len(overlap.target_layers) * len(overlap.target_heads) * page_bytes
                is_far = here.node != there.node
                link = hardware.between_nodes if is_far else hardware.within_node
                busy_s["into", here[:2], is_far] += size_bytes / link.bytes_per_s
                busy_s["out of", there[:2], is_far] += size_bytes / link.bytes_per_s
                if is_far:
                    busy_s["into", here.node] += size_bytes / self._cluster.node_bytes_per_s
                    busy_s["out of", there.node] += size_bytes / self._cluster.node_bytes_per_s
                latency_s = max(latency_s, link.latency_s)
                token_bytes += size_bytes
        token_s = max(busy_s.values())
        demands = tuple((self._links[key], each / token_s) for key, each in busy_s.items() if each)
        return TransferPath(latency_s, token_s, token_bytes, demands)
