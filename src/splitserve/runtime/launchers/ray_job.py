"""One deployment's placement group and actors. Every call blocks, in the driver process.

join -> reserve room -> prepare the actors -> run them, and report each one's end -> leave
"""

import json
import logging
import math
import textwrap
import time
from collections.abc import Callable
from typing import Any

import msgspec
import ray
from ray._private.state import available_resources_per_node
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from splitserve import __version__
from splitserve.runtime.launchers.ray_actor import Posting, RankActor
from splitserve.runtime.launchers.ray_cluster import Cluster
from splitserve.runtime.launchers.ray_messages import Exited, Launch, Progress, Refused, Report
from splitserve.runtime.launchers.ray_plan import (
    Demand,
    Node,
    check_cluster,
    cpu_demand,
    describe_need,
    place,
)
from splitserve.spec.errors import ConfigError, WorkerError
from splitserve.spec.ranks import RankId

_POLL_S = 0.1
_PROGRESS_S = 5.0
_GRANT_TIMEOUT_S = 5.0
_END_TIMEOUT_S = 8.0
_MAX_CAUSE_CHARS = 500
_ACTOR_ENVIRONMENT = {
    "RAY_worker_niceness": "0",  # at Ray's 15, any other process on the node would starve a rank
    "OPENBLAS_NUM_THREADS": "1",
    "TORCH_CPP_LOG_LEVEL": "ERROR",  # or gloo warns of every address that has no name
}


class RayJob:
    """`pause(seconds)` waits, and raises if the launcher has gone."""

    def __init__(self, report: Callable[[Report], None], pause: Callable[[float], None]) -> None:
        self._report = report
        self._pause = pause
        self._group: PlacementGroup | None = None
        self._nodes: dict[RankId, Node] = {}
        self._actors: dict[RankId, Any] = {}
        self._runs: dict[Any, RankId] = {}

    def join(self, cluster: Cluster) -> str:
        """Returns the address of this node."""
        try:
            ray.init(
                cluster.address or "local",
                include_dashboard=None if cluster.address else False,
                runtime_env=json.loads(cluster.runtime_env),
                logging_level=logging.ERROR,
            )
        except Exception as error:  # Ray raises many kinds
            raise ConfigError(f"can't use {cluster}: {_cause(error.__cause__ or error)}") from None
        return str(ray.util.get_node_ip_address())  # type: ignore[no-untyped-call]

    def launch(self, order: Launch) -> None:
        demand = cpu_demand(order.threads)
        self._reserve(order, demand)
        assert self._group is not None
        for bundle, rank in enumerate(self._nodes):
            self._actors[rank] = _ACTOR_CLASS.options(
                name=str(rank),  # the job has a namespace of its own
                **_actor_resources(demand),
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, bundle),
                runtime_env={"env_vars": _ACTOR_ENVIRONMENT},
            ).remote()
        self._prepare(order)
        self._runs = {actor.run.remote(): rank for rank, actor in self._actors.items()}

    def report_exits(self) -> None:
        for run in _finished(list(self._runs), 0):
            rank = self._runs.pop(run)
            host = self._nodes[rank].host
            try:
                cause = f"ended on node {host}: {ray.get(run) or 'it crashed'}"
            except RayError as error:
                cause = f"died on node {host}: {_cause(error)}"
            self._report(Exited(rank, cause))

    def kill(self, instance: str) -> None:
        for rank, actor in self._actors.items():
            if rank.instance == instance:
                ray.kill(actor)

    def leave(self) -> None:
        for actor in self._actors.values():
            ray.kill(actor)
        _finished(list(self._runs), _END_TIMEOUT_S)
        self._release()
        ray.shutdown(wait_for_processes=True)

    def _reserve(self, order: Launch, demand: Demand) -> None:
        instances = list({launch.instance.id: launch.instance for launch in order.ranks}.values())
        deadline = time.monotonic() + order.room_timeout_s
        progress_at = 0.0
        while True:
            nodes = _live_nodes()
            check_cluster(len(order.ranks), demand, nodes)
            if (plan := place(instances, demand, nodes)) and self._claim(plan, demand):
                self._nodes = plan
                return
            free = sum(node.free.get(demand.resource, 0) for node in nodes)
            total = sum(node.total.get(demand.resource, 0) for node in nodes)
            need = f"{describe_need(len(order.ranks), demand)}, and {free:g} of {total:g} are free"
            if time.monotonic() >= deadline:
                raise WorkerError(
                    f"the Ray cluster is still busy after {order.room_timeout_s:g} s: {need}; "
                    "end other work there, or raise --ray-timeout"
                )
            if time.monotonic() >= progress_at:
                self._report(Progress(f"waiting for room in the Ray cluster: {need}"))
                progress_at = time.monotonic() + _PROGRESS_S
            self._pause(5 * _POLL_S)

    def _claim(self, plan: dict[RankId, Node], demand: Demand) -> bool:
        """All or nothing. It fails if another job has just taken what looked free."""
        self._group = placement_group(
            [{demand.resource: demand.reserved} for _ in plan],
            bundle_label_selector=[{"ray.io/node-id": node.id} for node in plan.values()],
            name="splitserve",
        )
        if not self._group.wait(_GRANT_TIMEOUT_S):
            self._release()
        return self._group is not None

    def _release(self) -> None:
        if self._group is not None:
            remove_placement_group(self._group)
            self._group = None

    def _prepare(self, order: Launch) -> None:
        pending = {
            self._actors[posting.launch.id].prepare.remote(msgspec.json.encode(posting)): (
                f"{posting.launch.id} on node {self._nodes[posting.launch.id].host}"
            )
            for posting in self._postings(order)
        }
        timeout_s = order.ranks[0].instance.startup_timeout_s
        began = progress_at = time.monotonic()
        while pending:
            self._pause(0)
            late, now = ", ".join(pending.values()), time.monotonic()
            if now - began >= timeout_s:
                raise WorkerError(
                    f"not started after {timeout_s:g} s: {late}; raise --startup-timeout"
                )
            if now - progress_at >= _PROGRESS_S:
                self._report(Progress(f"waiting for {late} (starting, or fetching the model)"))
                progress_at = now
            for call in _finished(list(pending), _POLL_S):
                _check_prepared(call, pending.pop(call))

    def _postings(self, order: Launch) -> list[Posting]:
        here = ray.get_runtime_context().get_node_id()
        postings = []
        for launch in order.ranks:
            node = self._nodes[launch.id]
            neighbours = [each.id for each in order.ranks if self._nodes[each.id] is node]
            if launch.id == neighbours[0]:
                self._report(Progress(f"node {node.host}: {', '.join(map(str, neighbours))}"))
            postings.append(
                Posting(
                    launch=launch,
                    version=__version__,
                    host=None if node.id == here else node.host,
                    index=neighbours.index(launch.id),
                    neighbours=len(neighbours),
                    cpus=max(1, math.ceil(node.free.get("CPU", 0))),
                    threads=order.threads,
                )
            )
        return postings


_ACTOR_CLASS: Any = ray.remote(RankActor)


def _actor_resources(demand: Demand) -> dict[str, float]:
    return {"num_cpus": 0, {"CPU": "num_cpus", "GPU": "num_gpus"}[demand.resource]: demand.reserved}


def _live_nodes() -> list[Node]:
    """This node first."""
    here = ray.get_runtime_context().get_node_id()
    free = available_resources_per_node()  # type: ignore[no-untyped-call]
    nodes = [
        Node(n["NodeID"], n["NodeManagerAddress"], n["Resources"], free.get(n["NodeID"], {}))
        for n in ray.nodes()  # type: ignore[no-untyped-call]
        if n["Alive"]
    ]
    return sorted(nodes, key=lambda node: (node.id != here, node.host))


def _finished(calls: list[Any], timeout_s: float) -> list[Any]:
    return ray.wait(calls, num_returns=len(calls), timeout=timeout_s)[0] if calls else []


def _check_prepared(call: Any, who: str) -> None:
    try:
        answer = ray.get(call)
    except RayError as error:
        raise WorkerError(f"{who} could not start: {_cause(error)}") from None
    if answer is not None:
        refusal = msgspec.json.decode(answer, type=Refused)
        raise Refused(refusal.kind, f"{who}: {refusal.text}").error()


def _cause(error: BaseException) -> str:
    """Ray's messages run to many lines, with the cause in the last."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    cause = lines[-1].rpartition("Worker exit detail: ")[2]
    # What follows is the same list of guesses every time.
    cause = cause.partition(" Some common causes")[0].strip(" .")
    return textwrap.shorten(cause, _MAX_CAUSE_CHARS, placeholder=" ...")
