"""A deployment as the simulator sees it: instances, their ranks' devices, and what things cost."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from operator import mul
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
    acceptance_rate: float | None = None  # of drafted tokens; None: there are none

    @property
    def max_model_len(self) -> int:
        return min(each.max_model_len for each in self.instances)


class Transfer(NamedTuple):
    """What it takes to move some KV from one instance to another."""

    latency_s: float
    seconds: float  # with the links to itself
    size_bytes: int
    demands: Demands


class _Path(NamedTuple):
    """Each list is for one block of each of the receiver's cache groups."""

    latency_s: float
    block_bytes: list[int]
    busy_s: dict[object, list[float]]  # by link


class Devices:
    """A cluster's processors and links during one run, and who competes for them."""

    def __init__(self, cluster: SimulatedCluster) -> None:
        self.cluster = cluster
        self._path = cache(self._find_path)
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

    def transfer(
        self, source_id: str, target_id: str, blocks: list[int], dp_ranks: tuple[int, int]
    ) -> Transfer:
        """Of so many blocks in each of the target's cache groups.

        Ranks pull at once, so the link that is busy for longest sets the pace.
        """
        if self._placements[source_id].is_instant or self._placements[target_id].is_instant:
            return Transfer(0.0, 0.0, 0, ())
        path = self._path(source_id, target_id, *dp_ranks)
        busy_s = {link: sum(map(mul, blocks, each)) for link, each in path.busy_s.items()}
        seconds = max(busy_s.values())
        demands = tuple((self._links[key], each / seconds) for key, each in busy_s.items() if each)
        return Transfer(path.latency_s, seconds, sum(map(mul, blocks, path.block_bytes)), demands)

    def _find_path(self, source_id: str, target_id: str, source_dp: int, target_dp: int) -> _Path:
        source, target = self._placements[source_id], self._placements[target_id]
        hardware, config = self.cluster.costs.hardware, target.config
        model, node_bytes_per_s = config.model.spec, self.cluster.node_bytes_per_s
        groups = sum(map(len, shard_of(model, config.layout, 0).cache.partitions))
        busy_s: dict[object, list[float]] = defaultdict(lambda: [0.0] * groups)
        latency_s, block_bytes = 0.0, [0] * groups
        for rank, here in enumerate(target.ranks):
            if (held := shard_of(model, config.layout, rank).cache).dp_rank != target_dp:
                continue
            first = sum(map(len, held.partitions[: held.partition]))
            for theirs, ours in reshard(model, source.config.layout, config.layout, rank):
                if theirs.shard.tp.dp_rank != source_dp:
                    continue
                there, group = source.ranks[theirs.shard.rank], first + ours.group
                token_bytes = held.groups[ours.group].spec.token_bytes(config.dtype)
                size_bytes = len(ours.layers) * len(ours.heads) * token_bytes
                size_bytes *= config.cache.block_size
                is_far = here.node != there.node
                link = hardware.between_nodes if is_far else hardware.within_node
                busy_s["into", here[:2], is_far][group] += size_bytes / link.bytes_per_s
                busy_s["out of", there[:2], is_far][group] += size_bytes / link.bytes_per_s
                if is_far:
                    busy_s["into", here.node][group] += size_bytes / node_bytes_per_s
                    busy_s["out of", there.node][group] += size_bytes / node_bytes_per_s
                latency_s = max(latency_s, link.latency_s)
                block_bytes[group] += size_bytes
        return _Path(latency_s, block_bytes, busy_s)
