"""A deployment as the simulator sees it: instances, their ranks' devices, and what things cost."""

from dataclasses import dataclass
from typing import NamedTuple

from splitserve.config.engine import EngineConfig
from splitserve.planning.costs.base import Costs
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

    @property
    def max_model_len(self) -> int:
        return min(self.config.max_model_len, self.num_blocks * self.config.cache.block_size)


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
