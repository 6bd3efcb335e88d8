"""How many of each stream's drafted tokens a step should verify.

A stream's speed is its expected tokens over the step's time. The lengths make the product of the
streams' speeds as large as they can, so one stream's drafts never cost the others more than they
gain it. For a lone stream, that is simply its best speed.
"""

import heapq
import math
from dataclasses import dataclass

from splitserve.protocol.step_costs import LearnedCosts

_LEAST_CHANCE = 0.1
# The costs take a step's first tokens to hide behind its reads, but each takes a little time.
_HIDDEN_TOKEN_SHARE = 0.3
_LEAST_TOKEN_SHARE = 0.001  # of the step
_LONGEST_STEP = 4.0  # times that without drafts, since a new request waits for it
_UNTRIED_TOKENS = 8  # a step may have this many drafts, however small those timed so far


@dataclass(frozen=True, slots=True)
class DecodeStep:
    """Without its drafts."""

    costs: LearnedCosts
    streams: int
    seconds: float
    limit_s: float  # by the objectives
    fixed_s: float = 0.0  # that it takes longer for having any draft

    def token_s(self, drafts: int, context: int) -> float:
        """For one more, after so many in the step."""
        costs, tokens = self.costs, self.streams + drafts
        share = _HIDDEN_TOKEN_SHARE if tokens < costs.free_tokens else 1.0
        own_s = costs.prompt_s(context, 1) - costs.token_s * (1 - share)
        reads_s = costs.experts_s(tokens + 1) - costs.experts_s(tokens)
        return max(own_s + reads_s, _LEAST_TOKEN_SHARE * self.seconds)

    @property
    def least_chance(self) -> float:
        """That any draft must have, to be worth its time."""
        return max(_LEAST_CHANCE, self.streams * self.token_s(0, 0) / self.seconds)


def choose_lengths(
    step: DecodeStep, chances: list[list[float]], contexts: list[int], budget: int
) -> list[int]:
    """`chances` are as `Acceptance` gives them, for those of the step's streams that have any."""
    lengths, tokens = [0] * len(chances), [1.0] * len(chances)
    heap = [(-each[0], index) for index, each in enumerate(chances) if each]
    heapq.heapify(heap)
    seconds, drafts = step.seconds + step.fixed_s, 0
    limit_s = min(step.limit_s, _LONGEST_STEP * step.seconds)
    budget = min(budget, max(_UNTRIED_TOKENS, 2 * step.costs.most_tokens - step.streams))
    while heap and drafts < budget:
        gain, index = heapq.heappop(heap)
        chance, token_s = chances[index][lengths[index]], step.token_s(drafts, contexts[index])
        pays = math.log1p(-gain) > step.streams * math.log1p(token_s / seconds)
        if chance < _LEAST_CHANCE or not pays or seconds + token_s > limit_s:
            continue
        seconds, drafts = seconds + token_s, drafts + 1
        lengths[index] += 1
        tokens[index] += chance
        if lengths[index] < len(chances[index]):
            heapq.heappush(heap, (-chances[index][lengths[index]] / tokens[index], index))
    is_gain = sum(map(math.log, tokens)) > step.streams * math.log(seconds / step.seconds)
    return lengths if is_gain else [0] * len(chances)
