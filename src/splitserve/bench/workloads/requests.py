"""A workload: when each request arrives, and how long it is."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import msgspec

from splitserve.errors import ConfigError

MAX_REQUESTS = 5_000_000
MAX_TOKENS = 1 << 24  # in one prompt or output

TooLong = Literal["miss", "skip", "truncate"]


class WorkloadRequest(msgspec.Struct, frozen=True, gc=False):
    index: int  # unique in its workload; picks the tokens that no other prompt shares
    arrival_s: float
    prompt_tokens: int
    output_tokens: int
    # The prompt opens with one span of tokens for each id. Equal ids mean equal tokens.
    prefix_ids: tuple[int, ...] = ()
    prefix_span_tokens: float = 0.0
    lap: int = 0  # of a looped trace; laps share no tokens
    # A session's turn waits for the one before, whose prompt and answer begin its own prompt.
    session: int | None = None
    history_tokens: int = 0  # how long those two are together

    @property
    def session_key(self) -> tuple[int, int] | None:
        return None if self.session is None else (self.lap, self.session)

    def arriving_at(self, arrival_s: float) -> Self:
        return msgspec.structs.replace(self, arrival_s=arrival_s)

    def shifted(self, seconds: float) -> Self:
        return self.arriving_at(self.arrival_s + seconds)


@dataclass(frozen=True)
class Workload:
    name: str
    requests: tuple[WorkloadRequest, ...]  # in order of arrival, the first at 0
    rate: float | None  # requests a second, from the mean gap; None if all arrive at once
    max_length: int | None = None

    @property
    def has_sessions(self) -> bool:
        return self.requests[0].session is not None

    def is_too_long(self, request: WorkloadRequest) -> bool:
        """Whoever runs the workload counts such a request as failed, and does not send it."""
        length = request.prompt_tokens + request.output_tokens
        return self.max_length is not None and length > self.max_length

    def at_rate(self, rate: float) -> Self:
        """The same pattern of arrivals, stretched to this mean. At infinity all come at once."""
        if len(self.requests) == 1:
            return replace(self, rate=None if rate == float("inf") else rate)
        if rate == float("inf"):
            return self._stretched(0.0, None)
        if self.rate is None:
            raise ConfigError(
                f"the requests of {self.name} all arrive at once, so there is no rate to change; "
                "add --arrivals poisson"
            )
        return self._stretched(self.rate / rate, rate)

    def scaled(self, prompt_scale: float, output_scale: float) -> Self:
        """Lengths multiplied and rounded, to at least 1. Shared prefixes keep their share."""
        requests = tuple(
            msgspec.structs.replace(
                request,
                prompt_tokens=max(1, round(request.prompt_tokens * prompt_scale)),
                output_tokens=max(1, round(request.output_tokens * output_scale)),
                prefix_span_tokens=request.prefix_span_tokens * prompt_scale,
                history_tokens=round(request.history_tokens * prompt_scale),
            )
            for request in self.requests
        )
        if any(max(each.prompt_tokens, each.output_tokens) > MAX_TOKENS for each in requests):
            raise ConfigError(f"a scaled length is over the limit of {MAX_TOKENS:,} tokens")
        return replace(self, requests=requests)

    def resized(self, count: int) -> Self:
        """The first `count` requests, going round the trace again if it has too few."""
        size = len(self.requests)
        # Laps are one mean gap apart.
        lap_s = size / self.rate if self.rate else 0.0
        requests = list(self.requests[:count])
        for index in range(size, count):
            lap, position = divmod(index, size)
            request = self.requests[position]
            requests.append(
                msgspec.structs.replace(
                    request,
                    index=lap * (self.requests[-1].index + 1) + request.index,
                    arrival_s=request.arrival_s + lap * lap_s,
                    lap=lap * (self.requests[-1].lap + 1) + request.lap,
                )
            )
        return self.with_requests(requests)

    def limited(self, max_length: int, too_long: TooLong) -> Self:
        """For a server that takes at most `max_length` tokens of prompt and output together."""
        limited = replace(self, max_length=max_length)
        if too_long == "truncate":
            requests = tuple(_truncated(request, max_length) for request in self.requests)
            return replace(limited, requests=requests)
        fitting = [request for request in self.requests if not limited.is_too_long(request)]
        if not fitting:
            raise ConfigError(
                f"every request of {self.name} is over the length limit of {max_length:,} tokens; "
                "use --too-long truncate or --prompt-scale"
            )
        return limited.with_requests(fitting) if too_long == "skip" else limited

    def with_requests(self, requests: list[WorkloadRequest]) -> Self:
        """With these requests instead, which are in order of arrival."""
        if start_s := requests[0].arrival_s:
            requests = [each.shifted(-start_s) for each in requests]
        span_s = requests[-1].arrival_s
        rate = (len(requests) - 1) / span_s if span_s else None
        return replace(self, requests=tuple(requests), rate=rate)

    def _stretched(self, factor: float, rate: float | None) -> Self:
        requests = tuple(each.arriving_at(each.arrival_s * factor) for each in self.requests)
        return replace(self, requests=requests, rate=rate)


def _truncated(request: WorkloadRequest, max_length: int) -> WorkloadRequest:
    """Cuts the prompt first, to no less than half the limit, and then the output."""
    prompt = min(request.prompt_tokens, max(max_length - request.output_tokens, max_length // 2))
    output = min(request.output_tokens, max_length - prompt)
    return msgspec.structs.replace(request, prompt_tokens=prompt, output_tokens=output)
