"""One instance's placement group and actors. No call here blocks.

claimed -> preparing -> running -> killed, and from there preparing again, in the same group
"""

import asyncio
import textwrap
from collections.abc import Callable
from typing import Any

import msgspec
import ray
from ray.exceptions import RayError
from ray.util import placement_group, placement_group_table, remove_placement_group
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from splitserve.errors import WorkerError
from splitserve.protocol.launch import RankId, RankLaunch
from splitserve.runtime.launchers.ray.actor import ActorLaunch, RankActor
from splitserve.runtime.launchers.ray.messages import Exited, Prepared, Refused
from splitserve.runtime.launchers.ray.reservations import Node, ResourceDemand
from splitserve.runtime.resources.cgroups import MemoryLimits

_MAX_CAUSE_CHARS = 500
_ACTOR_CLASS: Any = ray.remote(RankActor)
_ACTOR_OPTION = {"CPU": "num_cpus", "GPU": "num_gpus"}
_ACTOR_ENVIRONMENT = {
    "RAY_worker_niceness": "0",  # at Ray's 15, any other process on the node would starve a rank
    "OPENBLAS_NUM_THREADS": "1",
    "TORCH_CPP_LOG_LEVEL": "ERROR",  # or gloo warns of every address that has no name
}


class RayInstance:
    def __init__(self, launches: list[RankLaunch], demand: ResourceDemand) -> None:
        self.launches = launches
        self.config = launches[0].instance
        self.restarts = 0
        self.nodes: dict[RankId, Node] = {}
        self.memory: dict[str, MemoryLimits] = {}  # by node id, as its actors found it
        self.is_fitted = False  # whether `config` fits those nodes
        self.run_calls: list[Any] = []  # each lasts as long as its rank
        self._demand = demand
        self._group: PlacementGroup | None = None
        self._actors: dict[RankId, Any] = {}
        self._preparing: dict[Any, RankId] = {}

    def claim(self, plan: dict[RankId, Node]) -> None:
        self.nodes = {launch.id: plan[launch.id] for launch in self.launches}
        self._group = placement_group(
            [{self._demand.resource: self._demand.reserved} for _ in self.nodes],
            bundle_label_selector=[{"ray.io/node-id": node.id} for node in self.nodes.values()],
        )

    def has_room(self) -> bool:
        return self._group is not None and placement_group_table(self._group)["state"] == "CREATED"

    def release(self) -> None:
        if self._group is not None:
            remove_placement_group(self._group)
        self._group, self.nodes, self.is_fitted = None, {}, False

    def prepare(self, actor_launches: list[ActorLaunch]) -> None:
        assert self._group is not None
        self._preparing, self.memory = {}, {}
        for actor_launch in actor_launches:
            rank = actor_launch.launch.id
            self._actors[rank] = actor = _ACTOR_CLASS.options(
                name=f"{rank}, start {self.restarts + 1}",  # the job has a namespace of its own
                **{"num_cpus": 0, _ACTOR_OPTION[self._demand.resource]: self._demand.reserved},
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, rank.rank),
                runtime_env={"env_vars": _ACTOR_ENVIRONMENT},
            ).remote()
            self._preparing[actor.prepare.remote(msgspec.json.encode(actor_launch))] = rank

    def unprepared(self) -> list[str]:
        """Who is not yet ready to run. Raises if one never will be."""
        calls = list(self._preparing)
        for call in ray.wait(calls, num_returns=len(calls), timeout=0)[0] if calls else []:
            rank = self._preparing.pop(call)
            who = self._name(rank)
            try:
                answer = msgspec.json.decode(ray.get(call), type=Prepared | Refused)
            except RayError as error:
                raise WorkerError(f"{who} could not start: {cause_of(error)}") from None
            if isinstance(answer, Refused):
                raise Refused(answer.kind, f"{who}: {answer.text}").error()
            self.memory[self.nodes[rank].id] = answer.memory
        return [self._name(rank) for rank in self._preparing.values()]

    def run(self, tasks: asyncio.TaskGroup, on_exit: Callable[[Exited], None]) -> None:
        async def watch(call: Any, rank: RankId, restarts: int, host: str) -> None:
            try:
                cause = f"ended on node {host}: {await call or 'it crashed'}"
            except RayError as error:
                cause = f"died on node {host}: {cause_of(error)}"
            on_exit(Exited(rank, restarts, cause))

        sizes = msgspec.json.encode(self.config.cache), self.config.max_model_len
        self.run_calls = [actor.run.remote(*sizes) for actor in self._actors.values()]
        for rank, call in zip(self._actors, self.run_calls, strict=True):
            tasks.create_task(watch(call, rank, self.restarts, self.nodes[rank].host))

    def kill(self) -> None:
        while self._actors:
            ray.kill(self._actors.popitem()[1])

    def _name(self, rank: RankId) -> str:
        return f"{rank} on node {self.nodes[rank].host}"


def cause_of(error: BaseException) -> str:
    """Ray's messages run to many lines, with the cause in the last."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    cause = lines[-1].rpartition("Worker exit detail: ")[2]
    # What follows is the same list of guesses every time.
    cause = cause.partition(" Some common causes")[0].strip(" .")
    return textwrap.shorten(cause, _MAX_CAUSE_CHARS, placeholder=" ...")
