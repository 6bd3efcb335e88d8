"""How many instances should do nothing but prefill, from the traffic of the last few seconds.

Long prompts get instances of their own while there is capacity to spare, since streams then never
wait for them. Near the limit, the roles stay only if they carry more than mixed steps would. A role
is only where the router sends things, so a change moves nothing and interrupts nothing.
"""

import math
import statistics
from bisect import bisect_left
from collections import deque
from dataclasses import dataclass

from splitserve.config.slo import MEAN_GAP
from splitserve.core.router.instances import InstanceView
from splitserve.protocol.step_costs import COMPUTE_PER_READ, LearnedCosts

_WINDOW_S = 3.0
_WINDOW_REQUESTS = 20  # or the window goes on, up to its longest
_LONGEST_WINDOW_S = 20.0
_WINDOWS_TO_AGREE = 3
# Each pair is for taking up roles, and for keeping them.
_LEAST_PROMPT_LOAD = (0.3, 0.15)
_MOST_UTILISATION = (0.6, 0.75)
_MOST_AGAINST_MIXED = (0.9, 0.97)


@dataclass(slots=True)
class RoleDemand:
    """Seconds of steps that one window's traffic asks for, leaving out what every step costs."""

    long_prompts_s: float = 0.0
    rest_s: float = 0.0
    requests: int = 0


class RolePlanner:
    def __init__(self, tpot_s: float) -> None:
        self.demand = RoleDemand()
        self._gap_s = MEAN_GAP * tpot_s
        self._began_at: float | None = None
        self._targets: deque[int] = deque(maxlen=_WINDOWS_TO_AGREE)

    def review(self, instances: list[InstanceView], costs: LearnedCosts, now: float) -> None:
        if self._began_at is None:
            self._began_at = now
        count = sum(instance.role == "prefill" for instance in instances)
        elapsed_s = now - self._began_at
        if elapsed_s >= (
            _WINDOW_S if self.demand.requests >= _WINDOW_REQUESTS else _LONGEST_WINDOW_S
        ):
            self._targets.append(self._target(instances, count, costs, elapsed_s))
            self.demand, self._began_at = RoleDemand(), now
            targets = self._targets
            if len(targets) == _WINDOWS_TO_AGREE and not min(targets) <= count <= max(targets):
                count = statistics.median_low(targets)
                targets.clear()
        _assign(instances, min(count, len(instances) - 1))

    def _target(
        self, instances: list[InstanceView], count: int, costs: LearnedCosts, elapsed_s: float
    ) -> int:
        prompts, rest = self.demand.long_prompts_s / elapsed_s, self.demand.rest_s / elapsed_s
        size, keeping = len(instances), count > 0
        if size < 2 or prompts < _LEAST_PROMPT_LOAD[keeping] or costs.floor_s >= self._gap_s:
            return 0
        # Steps of prompts alone are long. Those of streams alone don't hide the weights.
        decoding = rest / (1 - self._weights_s(instances, costs) / self._gap_s)
        spare = 1 - costs.overhead_s / self._gap_s
        mixed = (prompts + rest) / spare / size if spare > 0 else math.inf
        if costs.has_experts:  # only some steps need have prompts, and read every expert for them
            mixed = min(mixed, (prompts * (1 + 1 / COMPUTE_PER_READ) + decoding) / size)
        rest = decoding
        ideal = min(2 * prompts, size * prompts / (prompts + rest))
        is_near = keeping and abs(ideal - count) < max(0.75, 0.15 * count)
        target = min(max(count if is_near else round(ideal), 1), size - 1)
        split = max(prompts / target, rest / (size - target))
        pays = split < _MOST_UTILISATION[keeping] or split < mixed * _MOST_AGAINST_MIXED[keeping]
        return target if pays else 0

    def _weights_s(self, instances: list[InstanceView], costs: LearnedCosts) -> float:
        """What the largest batch of streams that keeps the TPOT spends on reading weights."""
        if not costs.has_experts:
            return costs.floor_s
        streams = sum(each.all_streams for each in instances)
        context = sum(each.all_stream_tokens for each in instances) / max(streams, 1)
        batches = range(1, max(each.info.max_num_seqs for each in instances) + 1)
        most = bisect_left(batches, self._gap_s, key=lambda n: costs.step_s(n, n * context))
        return costs.floor_s + costs.experts_s(most)


def _assign(instances: list[InstanceView], prefills: int) -> None:
    """Prefill instances keep their role if they can. New ones are those with the fewest streams."""
    ranked = sorted(instances, key=lambda each: (each.role != "prefill", each.streams))
    for place, instance in enumerate(ranked):
        instance.role = "both" if prefills <= 0 else "prefill" if place < prefills else "decode"
