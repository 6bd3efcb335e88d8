"""The bound on waiting: how much later than in the fair order each queued sequence will be served.

Three things add to a sequence's delay, and each is counted by the clock as it happens:

- steps that `SLOScheduler` shortens, and tokens computed again for a sequence that gave up its
room.
  These also delay whoever joins the queue before it has caught up;
- tokens computed for sequences that are behind it in the fair order;
- room held by sequences that overtook it, while it has none.

Near the bound it is *overdue*, with all that are ahead of it. They then run in the fair order, in
full steps, and take their room back, so their delay stops growing. Nothing is added while the
scheduler follows the fair order, so an error in the step costs does not build up in a long queue.
"""

import math
from bisect import bisect_right
from collections.abc import Iterable, Mapping
from itertools import takewhile

from splitserve.core.scheduler.request_queue import RequestQueue
from splitserve.core.sequence import DeadlineClass, Sequence, SequenceStatus

# Shares of the bound. The rest is for what is not counted, such as streams that began late and so
# end late. That matters most when the queue waits for their room.
_OVERDUE_AT = 0.9
_OVERDUE_WHEN_CROWDED_AT = 0.4
_PACED_SLOWDOWN = 0.5


class DelayBound:
    def __init__(self, queue: RequestQueue, step_tokens: int) -> None:
        self.bound_s = math.inf
        self._queue = queue
        self._step_tokens = step_tokens
        self._now = self._counted_at = 0.0
        self._token_s = 0.0
        self._behind_s = 0.0  # the whole queue's delay, from short steps
        # The shares of the time that are being lost, until the next step is planned.
        self._lost = 0.0
        self._losses: list[tuple[Sequence, float]] = []

    def prepare(self, now: float, prompt_token_s: float) -> None:
        self._now, self._token_s = now, prompt_token_s

    def arrived(self, sequence: Sequence) -> None:
        """Call before it is queued."""
        if not self._queue:
            self._behind_s = 0.0
        elif self._behind_s and not self._queue.is_crowded:
            # At best, the fair order would have left no queue at all.
            tokens = sum([each.prompt_left for each in self._queue.fair_order])
            self._behind_s = min(self._behind_s, tokens * self._token_s)
        sequence.delay_s = self._behind_s

    def mark_overdue(self, running: list[Sequence]) -> bool:
        """Counts the time since the last call. Returns whether any sequence has become overdue."""
        elapsed_s, self._counted_at = self._now - self._counted_at, self._now
        self._behind_s += self._lost * elapsed_s
        for sequence, share in self._losses:
            sequence.delay_s += share * elapsed_s
        if not (order := self._queue.fair_order):
            return False
        limit_s, count = self._limit_s(order), 0
        for place, each in enumerate(order):
            if each.delay_s > limit_s:
                count = place + 1
            if (
                each.deadline_class is DeadlineClass.LATE
                and each.delay_s + self._paced_s(each) > limit_s
            ):
                # Begun now, it can end in short steps, and spare the streams long ones.
                each.deadline_class = DeadlineClass.DUE
                self._queue.reorder()
        if not (overdue := [each for each in order[:count] if not each.is_overdue]):
            return False
        # Or a more urgent stream that grows would preempt it again.
        most_urgent = min(each.priority for each in (*running, *order))
        for sequence in overdue:
            sequence.is_overdue, sequence.priority = True, most_urgent
        self._queue.reorder()
        return True

    def planned(
        self,
        order: list[Sequence],
        tokens: Mapping[Sequence, int],
        lost: float,
        holders: list[Sequence] | None,
    ) -> None:
        """`order` is the fair order before the step, which gives these `tokens` to prompts.

        It wastes a share `lost` of its time by being short. `holders` is given if room ran out.
        """
        all_tokens = later_tokens = sum(tokens.values())
        again = sum([count for each, count in tokens.items() if each.gave_way])
        lost += (1 - lost) * again / max(all_tokens, 1)
        self._lost, self._losses = lost, []
        overtakers = sorted(each.id for each in holders or () if each.has_overtaken)
        if not (lost or overtakers) and _are_first(tokens, order):
            return
        without_room = 0
        for sequence in order:
            later_tokens -= tokens.get(sequence, 0)
            if sequence not in self._queue:
                continue
            share = lost + (1 - lost) * later_tokens / max(all_tokens, 1)
            if holders and sequence.status is SequenceStatus.WAITING:
                taken = len(overtakers) - bisect_right(overtakers, sequence.id)
                share = 1.0 if without_room < taken else max(share, taken / len(holders))
                without_room += 1
            if share:
                self._losses.append((sequence, share))

    def _limit_s(self, order: list[Sequence]) -> float:
        share = _OVERDUE_WHEN_CROWDED_AT if self._queue.is_crowded else _OVERDUE_AT
        # A token comes at the end of a step, so a small delay can become one of a whole step.
        limit_s = max(0.0, share * self.bound_s - self._step_s(order))
        # And a step can't be called back, so what would overtake in the next one counts already.
        ahead = takewhile(lambda each: each is not order[0], self._queue.order)
        return min(limit_s, self.bound_s - self._step_s(s for s in ahead if not s.has_claim))

    def _paced_s(self, prompt: Sequence) -> float:
        """What short steps would add to the delay of a prompt that has some."""
        return _PACED_SLOWDOWN * prompt.prompt_left * self._token_s if prompt.delay_s else 0.0

    def _step_s(self, prompts: Iterable[Sequence]) -> float:
        """Of the longest step that these could fill."""
        tokens = 0
        for prompt in prompts:
            if (tokens := tokens + prompt.prompt_left) >= self._step_tokens:
                break
        return min(tokens, self._step_tokens) * self._token_s


def _are_first(served: Mapping[Sequence, int], order: list[Sequence]) -> bool:
    return all(each in served for each in order[: len(served)])
