"""The simulated processors and links of a cluster, and who competes for them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from splitserve.models.sharding import reshard
from splitserve.planning.simulator.clock import Demands, Resource
from splitserve.planning.simulator.cluster import Placed, RankPlacement, SimulatedCluster


class Path(NamedTuple):
    """What it takes to move KV from one instance to another."""

    latency_s: float
    token_s: float  # with the links to itself
    token_bytes: int
    demands: Demands
    crosses_nodes: bool


class Devices:
    def __init__(self, cluster: SimulatedCluster) -> None:
        self._cluster = cluster
        self._sharing = cluster.costs.sharing
        self._is_cpu = cluster.costs.hardware.device == "cpu"
        self._processors: dict[tuple[int, int], Resource] = defaultdict(
            lambda: Resource(self._sharing.slowdown)
        )
        self._links: dict[object, Resource] = defaultdict(Resource)
        self._paths: dict[tuple[str, str], Path] = {}
        self._ranks_on = Counter(
            seat[:2] for each in cluster.instances if not each.is_instant for seat in each.seats
        )

    def has_to_itself(self, instance: Placed) -> bool:
        """If so, nothing can change the pace of its steps."""
        alone = all(self._ranks_on[seat[:2]] == 1 for seat in instance.seats)
        return instance.is_instant or (alone and not self._is_cpu)

    def demands(self, seats: Sequence[RankPlacement], threads: int) -> Demands:
        """Of a stage whose ranks sit here."""
        ranks = Counter(seat[:2] for seat in seats)
        return tuple((self._processors[key], count * threads) for key, count in ranks.items())

    def steal(self, host_s: float) -> None:
        """On a CPU, work beside the steps takes its time from them once every core is busy."""
        if self._is_cpu:
            cpu = self._processors[0, 0]
            if lost_s := self._sharing.stolen_s(host_s, int(cpu.demand)):
                for task in cpu.tasks:
                    task.delay(lost_s)

    def path(self, source: Placed, target: Placed) -> Path:
        key = source.settings.id, target.settings.id
        if key not in self._paths:
            self._paths[key] = self._trace(source, target)
        return self._paths[key]

    def _trace(self, source: Placed, target: Placed) -> Path:
        """Ranks pull at once, so the link that is busy for longest sets the pace."""
        if source.is_instant or target.is_instant:
            return Path(0.0, 0.0, 0, (), False)
        hardware, settings = self._cluster.costs.hardware, target.settings
        model = settings.model.spec
        page_bytes = model.cache_groups[0].spec.token_bytes(settings.dtype)
        busy_s: dict[object, float] = defaultdict(float)
        latency_s, token_bytes, crosses_nodes = 0.0, 0, False
        for rank, here in enumerate(target.seats):
            for overlap in reshard(model, source.settings.layout, settings.layout, rank):
                there = source.seats[overlap.source_rank]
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
                crosses_nodes |= is_far
        token_s = max(busy_s.values())
        demands = tuple((self._links[key], each / token_s) for key, each in busy_s.items() if each)
        return Path(latency_s, token_s, token_bytes, demands, crosses_nodes)
