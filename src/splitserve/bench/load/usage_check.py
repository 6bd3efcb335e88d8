"""Whether the server did the work that it was asked to, by its own `usage`."""

from collections.abc import Iterator

from splitserve.bench.load.stream import CompletionStream
from splitserve.bench.workloads.requests import WorkloadRequest


class UsageCheck:
    def __init__(self) -> None:
        self._requests = self._uncounted = self._other_outputs = self._other_prompts = 0
        self._tokens = self._chunks = self._unshared_tokens = self._cached_tokens = 0

    def add(
        self, asked: WorkloadRequest, served: WorkloadRequest, stream: CompletionStream, chunks: int
    ) -> None:
        self._requests += 1
        self._uncounted += not stream.usage.completion_tokens
        self._other_outputs += served.output_tokens != asked.output_tokens
        slack = max(2, 0.05 * asked.prompt_tokens)  # a BOS, or the rounding of words
        self._other_prompts += abs(served.prompt_tokens - asked.prompt_tokens) > slack
        self._tokens += served.output_tokens
        self._chunks += chunks
        if not asked.prefix_ids and (details := stream.usage.prompt_tokens_details):
            self._unshared_tokens += served.prompt_tokens
            self._cached_tokens += details.cached_tokens or 0

    def warnings(self) -> Iterator[str]:
        if self._uncounted:
            yield f"{self._share(self._uncounted)} had no `usage`, so their lengths are unchecked"
        if self._other_outputs:
            yield (
                f"{self._share(self._other_outputs)} had another output length than was asked "
                "for, and the figures use the server's; it may not know `ignore_eos`"
            )
        if self._other_prompts:
            yield (
                f"{self._share(self._other_prompts)} counted a prompt more than 5% off its "
                "intended length, and the figures use the server's count"
            )
        if self._tokens > 1.1 * self._chunks:
            yield (
                f"the server sent {self._tokens / self._chunks:.1f} tokens a chunk, so token gaps "
                "are those between chunks"
            )
        if self._cached_tokens > 0.25 * self._unshared_tokens > 0:
            yield (
                f"the server had {self._cached_tokens / self._unshared_tokens:.0%} of the prompts' "
                "tokens cached, which flatters it; use another --seed"
            )

    def _share(self, count: int) -> str:
        return f"{count:,} of {self._requests:,} replies"
