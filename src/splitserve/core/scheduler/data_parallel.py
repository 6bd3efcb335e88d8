"""Sharing an instance's work between its data-parallel groups.

A sequence's KV is in one group, which it is given with its blocks. The groups step together, so
the busiest sets the time of a step.
"""

from splitserve.core.kv_cache.manager import KVCacheManager
from splitserve.core.sequence import Sequence, SequenceStatus

# A group's load is in tokens of context. A sequence adds this many for its own row of each step.
_SEQUENCE_TOKENS = 64
# A prefix that is computed again takes time and room. Yet its cost is finite, so that requests
# with one system prompt spread out.
_RECOMPUTED_WEIGHT = 8


def groups_for(sequence: Sequence, holders: list[Sequence], kv: KVCacheManager) -> list[int]:
    """The groups that it may go to, the best first. `holders` are all that have blocks."""
    if sequence.is_swapped:  # each group's ranks have their own swap space
        return [sequence.dp_rank]
    loads = [0] * kv.dp
    for each in holders:
        loads[each.dp_rank] += _SEQUENCE_TOKENS + len(each.tokens) + max(each.prompt_left, 0)
    cached = [kv.cached_tokens(sequence, dp_rank) for dp_rank in range(kv.dp)]
    if sequence.is_child:  # its prompt has come to one group, for all of the choices
        return sorted(range(kv.dp), key=lambda n: (-cached[n], loads[n]))
    return sorted(range(kv.dp), key=lambda n: loads[n] - _RECOMPUTED_WEIGHT * cached[n])


def busy_groups(queue: list[Sequence], dp: int, *, can_admit: bool) -> int:
    """How many groups should have a prompt to compute in the next step. At least 1."""
    prompts = [each for each in queue if not each.loads_kv]
    begun = {each.dp_rank for each in prompts if each.status is SequenceStatus.RUNNING}
    waiting = sum([each.status is SequenceStatus.WAITING for each in prompts]) if can_admit else 0
    return max(1, min(dp, len(begun) + waiting))
