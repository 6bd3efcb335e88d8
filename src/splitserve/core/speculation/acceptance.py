"""How often each kind of drafted token turns out right.

A token's kind is the length of the match that gave it, the draft model's confidence in it, or that
a grammar forces it. A draft is checked against the tokens that follow even if no step verified it,
so learning costs nothing.
"""

from bisect import bisect_right
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from splitserve.protocol.step import CONFIDENCE_LEVELS, Proposal

_MATCH_LENGTHS = (2, 3, 4, 6, 8, 16, 32)  # each begins a kind
_MATCH_PRIORS = (0.12, 0.25, 0.4, 0.5, 0.6, 0.75, 0.88, 0.95)
_MODEL_PRIORS = tuple(0.25 + 0.7 * (n + 0.5) / CONFIDENCE_LEVELS for n in range(CONFIDENCE_LEVELS))
_PRIORS = (*_MATCH_PRIORS, *_MODEL_PRIORS, 0.99)
MODEL_KINDS = range(len(_MATCH_PRIORS), len(_PRIORS) - 1)
_FORCED = len(_PRIORS) - 1

# The share of an estimate that one token decides. A request's starts from its instance's.
_REQUEST_GAIN = 0.1
_INSTANCE_GAIN = 0.01


class Draft(NamedTuple):
    position: int  # of its first token
    token_ids: list[int]
    kinds: list[int]

    @classmethod
    def matched(cls, position: int, token_ids: list[int], length: int) -> "Draft":
        """Each token that is accepted makes the match longer."""
        lengths = range(length, length + len(token_ids))
        return cls(position, token_ids, [bisect_right(_MATCH_LENGTHS, each) for each in lengths])

    @classmethod
    def proposed(cls, position: int, proposal: Proposal) -> "Draft":
        kinds = [MODEL_KINDS[level] for level in proposal.confidence]
        return cls(position, proposal.token_ids, kinds or [_FORCED] * len(proposal.token_ids))


class Acceptance:
    def __init__(self, instance: "Acceptance | None" = None) -> None:
        self.rates: list[float] = list(instance.rates if instance else _PRIORS)  # by kind
        self._instance = instance

    def chances(self, draft: Draft) -> list[float]:
        """For each token, that it and all before it are accepted."""
        return list(accumulate(map(self.rates.__getitem__, draft.kinds), mul))

    def learn(self, draft: Draft, tokens: list[int]) -> None:
        """`tokens` is the stream as it has since become."""
        after = tokens[draft.position :]
        for drafted, kind, token_id in zip(draft.token_ids, draft.kinds, after, strict=False):
            is_right = drafted == token_id
            self.rates[kind] += (is_right - self.rates[kind]) * _REQUEST_GAIN
            if self._instance:
                shared = self._instance.rates
                shared[kind] += (is_right - shared[kind]) * _INSTANCE_GAIN
            if not is_right:
                break
