"""From replicas' goodputs to whole deployments: how many of each, and in how many copies."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from splitserve.config.engine import Mode
from splitserve.models import footprint
from splitserve.planning.search.phases import Kind
from splitserve.planning.search.problem import Choice, Problem
from splitserve.planning.simulator.bounds import front_end_rate

# How busy the front end and the network can be before their queues cost goodput.
_FRONT_END_LOAD = 0.85
_NETWORK_LOAD = 0.6
# Copies need a load balancer and pool no queue, so each doubling has to gain this much.
_COST_OF_COPIES = 0.03
_LARGEST_GROUP = 1024


class Family(NamedTuple):
    """Deployments that differ only in size."""

    mode: Mode
    kinds: tuple[Kind, ...]
    keeps_kv_in_nodes: bool = False


class Draft(NamedTuple):
    family: Family
    choice: Choice
    estimate: float  # of its goodput

    @property
    def merit(self) -> float:
        stages = sum(phase.layout.size for phase, _ in self.choice.groups)
        discount = math.pow(1 - _COST_OF_COPIES, math.log2(self.choice.copies))
        return self.estimate * discount / math.pow(stages, 0.01)


def compose(problem: Problem, family: Family, devices: int) -> Draft | None:
    """The family's best on so many devices."""
    drafts = (
        _draft(problem, family, counts, room, devices, pairs_stages)
        for room, pairs_stages in _rooms(problem, family, devices)
        for counts in _counts(problem, family, room)
    )
    return max(drafts, key=lambda each: (each.merit, each.choice.devices), default=None)


def fewest(problem: Problem, family: Family, rate: float) -> Draft | None:
    """The family's smallest that is estimated to serve the rate, or else its largest."""
    if all(kind.estimate for kind in family.kinds):
        least = math.ceil(sum(rate / kind.estimate * kind.phase.devices for kind in family.kinds))
        for devices in sizes(least, problem.devices):
            if (draft := compose(problem, family, devices)) and draft.estimate >= rate:
                return draft
    return compose(problem, family, problem.devices)


def sizes(least: int, most: int) -> Iterator[int]:
    """Every count up to 50, and then steps of 2%."""
    devices = max(1, least)
    while devices <= most:
        yield devices
        devices += 1 + devices // 50


def network_is_slow(problem: Problem) -> bool:
    """Whether moving a prompt's KV between nodes takes a noticeable part of its time to decode."""
    site, mix = problem.site, problem.mix
    if problem.devices <= site.devices_per_node:
        return False
    link = site.costs.hardware.between_nodes
    each_gpu = min(link.bytes_per_s, site.node_bytes_per_s / site.devices_per_node)
    return _kv_bytes(problem) / each_gpu > 0.05 * problem.objectives.tpot_s * mix.decode_steps


def _kv_bytes(problem: Problem) -> float:
    site = problem.site
    return problem.mix.computed * footprint.kv_token_bytes(site.model.spec, site.costs.dtype)


def _rooms(problem: Problem, family: Family, devices: int) -> list[tuple[int, bool]]:
    """The devices that one copy might have, and whether its matching stages then share nodes."""
    node = problem.site.devices_per_node
    if problem.site.is_cpu or any(problem.pinned_count(k.phase.role) for k in family.kinds):
        return [(devices, False)]
    rooms = {min(node, devices) // parts for parts in range(1, min(node, devices) + 1)}
    if not family.keeps_kv_in_nodes:
        rooms |= {devices, *(devices // parts // node * node for parts in range(2, 9))}
        rooms |= {node << power for power in range(8) if node << power < devices}
        return [(room, False) for room in sorted(rooms) if room]
    first, second = (kind.phase.layout.pp for kind in family.kinds)
    can_pair = first == second > 1 and first * node <= devices and "transport" not in problem.given
    return [(room, False) for room in sorted(rooms)] + [(first * node, True)] * can_pair


def _counts(problem: Problem, family: Family, room: int) -> Iterator[tuple[int, ...]]:
    """Those that fill the room, with the phases about in balance."""
    takes = [kind.phase.devices for kind in family.kinds]
    pins = [problem.pinned_count(kind.phase.role) for kind in family.kinds]
    if len(takes) == 1:
        if 0 < (count := pins[0] or min(room // takes[0], _LARGEST_GROUP)) * takes[0] <= room:
            yield (count,)
        return
    needs = [
        take / max(kind.estimate, 1e-9) for take, kind in zip(takes, family.kinds, strict=True)
    ]
    even = room * needs[0] / sum(needs) / takes[0]
    most = (room - takes[1] * (pins[1] or 1)) // takes[0]
    for near in {math.floor(even), math.ceil(even)}:
        decode = pins[1] or (room - (pins[0] or max(1, min(near, most))) * takes[0]) // takes[1]
        prefill = pins[0] or (room - decode * takes[1]) // takes[0]
        fits = prefill * takes[0] + decode * takes[1] <= room
        if fits and 1 <= prefill <= _LARGEST_GROUP and 1 <= decode <= _LARGEST_GROUP:
            yield prefill, decode


def _draft(
    problem: Problem,
    family: Family,
    counts: tuple[int, ...],
    room: int,
    devices: int,
    pairs_stages: bool,
) -> Draft:
    site, node = problem.site, problem.site.devices_per_node
    groups = tuple((kind.phase, n) for kind, n in zip(family.kinds, counts, strict=True))
    used = [phase.devices * count for phase, count in groups]
    rate = min(kind.estimate * n for kind, n in zip(family.kinds, counts, strict=True))
    rate = min(rate, _FRONT_END_LOAD * front_end_rate(site.costs, problem.mix))
    if sum(used) <= node:
        copies = 1 if room == devices else devices // node * (node // room) + devices % node // room
        return Draft(
            family, Choice(family.mode, groups, sum(used), copies or 1), rate * (copies or 1)
        )
    if family.mode == "split" and not pairs_stages:
        each_gpu = site.costs.hardware.between_nodes.bytes_per_s
        bytes_per_s = min(each_gpu * min(used), site.node_bytes_per_s * room / node)
        rate = min(rate, _NETWORK_LOAD * bytes_per_s / _kv_bytes(problem))
    copies = devices // room
    return Draft(family, Choice(family.mode, groups, room, copies, pairs_stages), rate * copies)
