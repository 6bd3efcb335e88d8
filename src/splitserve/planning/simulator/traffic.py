"""A workload's mean request, and excerpts of it that are short enough to simulate many times."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from splitserve.bench.workloads.requests import Workload, WorkloadRequest

MAX_REPLICAS = 32  # more would not change an excerpt
_STRETCHES = 4  # contiguous parts that an excerpt takes from a longer trace


@dataclass(frozen=True)
class MeanRequest:
    """Means over the requests."""

    prompt: float
    computed: float  # prompt tokens that no prefix cache supplies
    pairs: float  # (computed token, position that it attends to)
    decode_steps: float
    decode_context: float  # summed over those steps

    def with_cached(self, share: float) -> "MeanRequest":
        """If a real cache supplies only this share of the prompts' tokens."""
        growth = max(1.0, self.prompt * (1 - share) / self.computed)
        return replace(self, computed=self.computed * growth, pairs=self.pairs * growth)


def mean_request(workload: Workload, prefix_caching: bool) -> MeanRequest:
    """Assumes that the prefix cache, if it is on, never evicts."""
    requests = [each for each in workload.requests if not workload.is_too_long(each)]
    rows = []
    requests = requests or list(workload.requests)
    for request, start in zip(requests, shared_tokens(requests, prefix_caching), strict=True):
        prompt, steps = request.prompt_tokens, request.output_tokens - 1
        pairs = (prompt * (prompt + 1) - start * (start + 1)) / 2
        rows.append((prompt, prompt - start, pairs, steps, steps * (prompt + (steps + 1) / 2)))
    return MeanRequest(*map(statistics.fmean, zip(*rows, strict=True)))


def shared_tokens(requests: Sequence[WorkloadRequest], prefix_caching: bool) -> list[int]:
    """How many of each prompt's tokens an earlier prompt began with too."""
    seen: set[int] = set()
    counts = []
    for request in requests:
        name, spans = request.lap, 0
        for prefix_id in request.prefix_ids if prefix_caching else ():
            name = hash((name, prefix_id))
            spans += name in seen
            seen.add(name)
        shared = max(int(spans * request.prefix_span_tokens), request.history_tokens)
        counts.append(min(shared, request.prompt_tokens - 1) if prefix_caching else 0)
    return counts


def excerpt(workload: Workload, count: int, replicas: int = 1) -> Workload:
    """`count` requests of those that one of `replicas` replicas would get, if they took turns.

    A conversation stays with one replica. A short trace is looped, and a long one is sampled in a
    few unbroken stretches, which keep its bursts.
    """
    workload = workload.at_rate(workload.rate or 1.0)  # refuses one with no times
    if count * replicas > len(workload.requests):
        workload = workload.resized(count * replicas)
    requests: Sequence[WorkloadRequest] = workload.requests
    if replicas > 1:
        turns: dict[object, int] = {}
        share = [r for r in requests if turns.setdefault(_chat_key(r), len(turns)) % replicas == 0]
        requests = share if 2 * len(share) >= count else requests[::replicas]
    if len(requests) <= count * 1.1:
        return _timed(workload, list(requests))
    gap_s = requests[-1].arrival_s / (len(requests) - 1)
    size, chosen, begins_at = -(-count // _STRETCHES), [], 0.0
    for stretch in range(_STRETCHES):
        first = max(0, (2 * stretch + 1) * len(requests) // (2 * _STRETCHES) - size // 2)
        shift_s = begins_at - requests[first].arrival_s
        chosen += [each.shifted(shift_s) for each in requests[first : first + size]]
        begins_at = chosen[-1].arrival_s + gap_s
    return _timed(workload, chosen)


def _chat_key(request: WorkloadRequest) -> object:
    """Keyed by the first two prefix ids, since the first is often a shared system prompt."""
    if request.session_key:
        return request.session_key
    return (request.lap, *request.prefix_ids[:2]) if len(request.prefix_ids) > 1 else request.index


def _timed(workload: Workload, requests: list[WorkloadRequest]) -> Workload:
    held = workload.with_requests(requests)
    if held.rate:
        return held
    # All from one burst.
    return workload.with_requests([each.shifted(place) for place, each in enumerate(requests)])
