"""How fast an instance has lately been, learned from its own steps."""

from collections import deque

from splitserve.protocol.step import StepPlan
from splitserve.protocol.step_costs import LearnedCosts
from splitserve.protocol.step_shape import step_shape

_KEPT_EACH_STEP = 0.8


class StepStats:
    def __init__(self) -> None:
        self._in_flight: deque[tuple[StepPlan, float]] = deque()
        self.last_step_at = 0.0
        # Decaying sums, of steps with a prompt in them and of steps without.
        self._prefill_s = self._prefill_tokens = 0.0
        self._decode_s = self._decode_streams = self._decode_steps = 0.0

    @property
    def prefill_token_s(self) -> float:
        return self._prefill_s / self._prefill_tokens if self._prefill_tokens else 0.0

    @property
    def decode_step_s(self) -> float:
        return self._decode_s / self._decode_steps if self._decode_steps else 0.0

    @property
    def decode_batch(self) -> float:
        return self._decode_streams / self._decode_steps if self._decode_steps else 0.0

    def began(self, plan: StepPlan, now: float) -> None:
        self._in_flight.append((plan, now))

    def free_at(self, now: float, costs: LearnedCosts) -> float:
        """When the steps in flight should be done."""
        done_at = self.last_step_at
        for plan, began in self._in_flight:
            streams, context, prompt_tokens, _, pairs, _ = step_shape(plan.chunks)
            done_at = max(done_at, began) + costs.step_s(streams, context, prompt_tokens, pairs)
        return max(now, done_at)

    def ended(self, now: float, stages: int) -> tuple[StepPlan, float]:
        """The oldest step, and the time that it took."""
        plan, began = self._in_flight.popleft()
        # Steps that overlap share their time. A token still has to pass through every stage.
        own_s = now - max(began, self.last_step_at)
        self.last_step_at = now
        tokens = sum([len(chunk.token_ids) for chunk in plan.chunks])
        if tokens > len(plan.chunks):
            self._prefill_s = self._prefill_s * _KEPT_EACH_STEP + own_s
            self._prefill_tokens = self._prefill_tokens * _KEPT_EACH_STEP + tokens
        elif tokens:
            token_s = now - began if stages > 1 else own_s
            self._decode_s = self._decode_s * _KEPT_EACH_STEP + token_s
            self._decode_streams = self._decode_streams * _KEPT_EACH_STEP + tokens * stages
            self._decode_steps = self._decode_steps * _KEPT_EACH_STEP + 1
        return plan, own_s
