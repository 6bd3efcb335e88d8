"""From replicas' goodputs to whole deployments: how many of each, and in how many copies."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from splitserve.config.engine import Mode
from splitserve.models import footprint
from splitserve.planning.search.problem import DeploymentPlan, Problem
from splitserve.planning.search.replicas import ReplicaEstimate
from splitserve.planning.simulator.bounds import front_end_rate

# How busy the front end and the network can be before their queues cost goodput.
_FRONT_END_LOAD = 0.85
_NETWORK_LOAD = 0.6
# Copies need a load balancer and share no queue, so each doubling has to gain this much.
_COST_OF_COPIES = 0.03
_LARGEST_GROUP = 1024


class Topology(NamedTuple):
    """Deployments that differ only in size."""

    mode: Mode
    replicas: tuple[ReplicaEstimate, ...]
    keeps_kv_in_nodes: bool = False


class CandidatePlan(NamedTuple):
    topology: Topology
    plan: DeploymentPlan
    estimate: float  # of its goodput, from single replicas

    @property
    def score(self) -> float:
        stages = sum(spec.layout.size for spec, _ in self.plan.groups)
        discount = math.pow(1 - _COST_OF_COPIES, math.log2(self.plan.copies))
        return self.estimate * discount / math.pow(stages, 0.01)


def best_candidate(problem: Problem, topology: Topology, devices: int) -> CandidatePlan | None:
    """The topology's best deployment on this many devices."""
    candidates = (
        _candidate(problem, topology, counts, size, devices, pairs_stages)
        for size, pairs_stages in _copy_sizes(problem, topology, devices)
        for counts in _counts(problem, topology, size)
    )
    return max(candidates, key=lambda each: (each.score, each.plan.devices), default=None)


def smallest_candidate(problem: Problem, topology: Topology, rate: float) -> CandidatePlan | None:
    """The smallest deployment that is estimated to serve the rate, or else the largest."""
    if all(each.estimate for each in topology.replicas):
        least = sum(rate / each.estimate * each.spec.devices for each in topology.replicas)
        for devices in sizes(math.ceil(least), problem.devices):
            candidate = best_candidate(problem, topology, devices)
            if candidate and candidate.estimate >= rate:
                return candidate
    return best_candidate(problem, topology, problem.devices)


def sizes(least: int, most: int) -> Iterator[int]:
    """Every count up to 50, and then steps of 2%."""
    devices = max(1, least)
    while devices <= most:
        yield devices
        devices += 1 + devices // 50


def network_is_slow(problem: Problem) -> bool:
    """Whether moving a prompt's KV between nodes takes a noticeable part of its time to decode."""
    env, mean = problem.env, problem.mean
    if problem.devices <= env.devices_per_node:
        return False
    link = env.costs.hardware.between_nodes
    each_gpu = min(link.bytes_per_s, env.node_bytes_per_s / env.devices_per_node)
    return _kv_bytes(problem) / each_gpu > 0.05 * problem.objectives.tpot_s * mean.decode_steps


def _kv_bytes(problem: Problem) -> float:
    env = problem.env
    return problem.mean.computed * footprint.kv_token_bytes(env.model.spec, env.costs.dtype)


def _copy_sizes(problem: Problem, topology: Topology, devices: int) -> list[tuple[int, bool]]:
    """The devices that one copy might have, and whether its matching stages then share nodes."""
    node = problem.env.devices_per_node
    if problem.env.is_cpu or any(problem.pinned_count(k.spec.role) for k in topology.replicas):
        return [(devices, False)]
    options = {min(node, devices) // parts for parts in range(1, min(node, devices) + 1)}
    if not topology.keeps_kv_in_nodes:
        options |= {devices, *(devices // parts // node * node for parts in range(2, 9))}
        options |= {node << power for power in range(8) if node << power < devices}
        return [(size, False) for size in sorted(options) if size]
    first, second = (each.spec.layout.pp for each in topology.replicas)
    can_pair = first == second > 1 and first * node <= devices and "transport" not in problem.given
    return [(size, False) for size in sorted(options)] + [(first * node, True)] * can_pair


def _counts(problem: Problem, topology: Topology, size: int) -> Iterator[tuple[int, ...]]:
    """Instance counts that fill one copy's devices, with prefill and decode about balanced."""
    takes = [each.spec.devices for each in topology.replicas]
    pins = [problem.pinned_count(each.spec.role) for each in topology.replicas]
    if len(takes) == 1:
        if 0 < (count := pins[0] or min(size // takes[0], _LARGEST_GROUP)) * takes[0] <= size:
            yield (count,)
        return
    needs = [each.spec.devices / max(each.estimate, 1e-9) for each in topology.replicas]
    even = size * needs[0] / sum(needs) / takes[0]
    most = (size - takes[1] * (pins[1] or 1)) // takes[0]
    for near in {math.floor(even), math.ceil(even)}:
        decode = pins[1] or (size - (pins[0] or max(1, min(near, most))) * takes[0]) // takes[1]
        prefill = pins[0] or (size - decode * takes[1]) // takes[0]
        fits = prefill * takes[0] + decode * takes[1] <= size
        if fits and 1 <= prefill <= _LARGEST_GROUP and 1 <= decode <= _LARGEST_GROUP:
            yield prefill, decode


def _candidate(
    problem: Problem,
    topology: Topology,
    counts: tuple[int, ...],
    size: int,
    devices: int,
    pairs_stages: bool,
) -> CandidatePlan:
    env, node = problem.env, problem.env.devices_per_node
    groups = tuple((replica.spec, n) for replica, n in zip(topology.replicas, counts, strict=True))
    used = [spec.devices * count for spec, count in groups]
    rate = min(replica.estimate * n for replica, n in zip(topology.replicas, counts, strict=True))
    rate = min(rate, _FRONT_END_LOAD * front_end_rate(env.costs, problem.mean))
    if sum(used) <= node:
        copies = 1 if size == devices else devices // node * (node // size) + devices % node // size
        plan = DeploymentPlan(topology.mode, groups, sum(used), copies or 1)
        return CandidatePlan(topology, plan, rate * plan.copies)
    if topology.mode == "split" and not pairs_stages:
        each_gpu = env.costs.hardware.between_nodes.bytes_per_s
        bytes_per_s = min(each_gpu * min(used), env.node_bytes_per_s * size / node)
        rate = min(rate, _NETWORK_LOAD * bytes_per_s / _kv_bytes(problem))
    plan = DeploymentPlan(topology.mode, groups, size, devices // size, pairs_stages)
    return CandidatePlan(topology, plan, rate * plan.copies)
