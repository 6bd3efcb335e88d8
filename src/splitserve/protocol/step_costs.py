"""What an instance has learned of its own speed."""

import math

import msgspec

from splitserve.protocol.step_shape import StepShape

STALE_AFTER_S = 10.0  # of idleness, since the machine may have changed speed meanwhile


class LearnedCosts(msgspec.Struct, frozen=True, kw_only=True):
    """A step reads the weights, which hides the compute of its first tokens. Attention is extra.

    In a pipeline, a step's time is that of one stage.
    """

    floor_s: float
    free_tokens: int = 0
    token_s: float = 0.0  # for each token past those
    stream_s: float = 0.0  # for each chunk of one token
    context_s: float = 0.0  # for each token that such a chunk attends to
    pair_s: float = 0.0  # for each token of a longer chunk, and each that it attends to
    threads: int = 1  # that these figures are for
    scaling: float = 1.0  # twice the threads are 2 ** scaling times as fast
    # The largest steps that have been timed. Beyond them, the costs are a guess.
    most_tokens: int = 0
    most_streams: int = 0
    prefill_steps: int = 0  # that have been timed
    prompt_depth: float = 0.0  # the mean position of recent prompt tokens

    @property
    def overhead_s(self) -> float:
        """What one more step costs, when it has tokens enough to hide the weights."""
        return max(0.0, self.floor_s - self.free_tokens * self.token_s)

    @property
    def prefill_token_s(self) -> float:
        """A queued prompt token's share of the largest step so far. 0 before any prompt."""
        if not self.prefill_steps:
            return 0.0
        tokens = self.most_tokens
        return self.step_s(0, 0, tokens, tokens * self.prompt_depth) / tokens

    def step_s(
        self, streams: float, context: float, prompt_tokens: float = 0, pairs: float = 0
    ) -> float:
        return (
            self.floor_s
            + self.token_s * max(0, streams + prompt_tokens - self.free_tokens)
            + self.stream_s * streams
            + self.context_s * context
            + self.pair_s * pairs
        )

    def shape_s(self, shape: StepShape) -> float:
        streams, context, prompt_tokens, _, pairs, _ = shape
        return self.step_s(streams, context, prompt_tokens, pairs)

    def worst_case_s(self, shape: StepShape) -> float:
        """As if batching saved nothing on the tokens beyond the largest step so far."""
        untimed = max(0, shape.tokens / self.most_tokens - 1)
        return self.shape_s(shape) + untimed * self.step_s(self.most_tokens, 0)

    def token_gap_s(self, streams: float, context: float, stages: int) -> float:
        """From one of a stream's tokens to the next, with no prompt in the way.

        A pipeline divides the streams between its steps, and each token passes every stage.
        """
        return stages * self.step_s(streams / stages, context / stages)

    def streams_s(self, streams: float, context: float) -> float:
        """What streams add to a step that has a prompt in it."""
        return (self.token_s + self.stream_s) * streams + self.context_s * context

    def prompt_s(self, start: float, count: int) -> float:
        """What a prompt's tokens add to their steps."""
        return count * (self.token_s + self.pair_s * (start + count / 2))

    def tokens_within(self, time_s: float, start: int) -> float:
        """The inverse of `prompt_s`."""
        if not 0 < time_s < math.inf:
            return max(time_s, 0.0)
        first_s = self.token_s + self.pair_s * start
        root = math.sqrt(first_s**2 + 2 * self.pair_s * time_s)
        return 2 * time_s / (first_s + root) if root else math.inf

    def on(self, threads: int) -> "LearnedCosts":
        if threads == self.threads:
            return self
        factor = (self.threads / threads) ** self.scaling
        return msgspec.structs.replace(self.scaled(factor, factor), threads=threads)

    def scaled(self, memory_bound: float, compute_bound: float) -> "LearnedCosts":
        return msgspec.structs.replace(
            self,
            floor_s=self.floor_s * memory_bound,
            stream_s=self.stream_s * memory_bound,
            context_s=self.context_s * memory_bound,
            token_s=self.token_s * compute_bound,
            pair_s=self.pair_s * compute_bound,
        )
