"""How much RAM or disk a workload would repay, from one pass over it.

A cache that evicts the least recently used still has a span of tokens if all that was used since
fits in it. So each reuse's *distance*, in bytes, says which sizes would serve it (Mattson, 1970).
"""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import msgspec

from splitserve.bench.workloads.requests import Workload, WorkloadRequest
from splitserve.planning.simulator.tiers import entry_bytes
from splitserve.protocol.launch import InstanceConfig

_SHARES = (0.5, 0.8, 0.95)
_MOST_SPANS = 200_000  # of a longer workload, only the start is read


class CacheSize(msgspec.Struct, frozen=True, kw_only=True):
    share: float  # of what an endless cache would reuse
    size_bytes: int  # that gets it, as one cache for all instances


class Reuse(msgspec.Struct, frozen=True, kw_only=True):
    requests: int  # that were read
    endless: float  # share of their prompts' tokens that an endless cache would supply
    sizes: list[CacheSize]  # empty if that is none


class _Span(NamedTuple):
    name: int
    asked: int  # tokens of the prompt
    left: int  # tokens once the request has ended


class _Sums:
    """A Fenwick tree: the bytes of each span, at the time of its last use."""

    def __init__(self, size: int) -> None:
        self._tree, self._total = [0] * (size + 1), 0

    def add(self, time: int, size_bytes: int) -> None:
        self._total += size_bytes
        time += 1
        while time < len(self._tree):
            self._tree[time] += size_bytes
            time += time & -time

    def since(self, time: int) -> int:
        total = self._total
        while time:
            total -= self._tree[time]
            time &= time - 1
        return total


def find_reuse(workload: Workload, config: InstanceConfig) -> Reuse:
    block_size, token_bytes, request_bytes = config.cache.block_size, 0, 0
    for spec, size_bytes in entry_bytes(config).items():
        if spec.keeps_every_position:
            token_bytes += size_bytes // block_size
        else:  # a request leaves one window, or one snapshot
            request_bytes += size_bytes * config.cache.blocks_for(spec.window or 1)
    requests, count = [], 0
    for request in workload.requests:
        if count < _MOST_SPANS and not workload.is_too_long(request):
            requests.append(list(_spans(request)))
            count += len(requests[-1])
    sums, time = _Sums(count), 0
    last: dict[int, tuple[int, int, int]] = {}  # each span's time, tokens and bytes
    hits: list[tuple[int, int]] = []  # distance and tokens
    for spans in requests:
        for span in filter(lambda each: each.name in last, spans):
            used_at, tokens, _ = last[span.name]
            hits.append((sums.since(used_at), min(tokens, span.asked)))
        for span in reversed(spans):  # so that a tail is evicted before its head
            used_at, tokens, size_bytes = last.get(span.name, (0, 0, 0))
            sums.add(used_at, -size_bytes)
            size_bytes += max(0, span.left - tokens) * token_bytes
            size_bytes += request_bytes * (span is spans[-1])
            sums.add(time, size_bytes)
            last[span.name] = time, max(tokens, span.left), size_bytes
            time += 1
    hits.sort()
    reused = list(accumulate(tokens for _, tokens in hits))
    total = reused[-1] if reused else 0
    sizes = [
        CacheSize(share=share, size_bytes=hits[bisect_left(reused, share * total)][0])
        for share in (_SHARES if total else ())
    ]
    asked = sum(span.asked for spans in requests for span in spans)
    return Reuse(requests=len(requests), endless=total / max(1, asked), sizes=sizes)


def _spans(request: WorkloadRequest) -> Iterator[_Span]:
    """As `prompt_token_ids` draws them. A name covers the spans before it too."""
    name, start = request.lap, 0
    for number, prefix_id in enumerate(request.prefix_ids, 1):
        end = min(round(number * request.prefix_span_tokens), request.prompt_tokens)
        name = hash((name, prefix_id))
        yield _Span(name, end - start, end - start)
        start = end
    own = request.prompt_tokens - start
    owner = request.session_key or request.index
    yield _Span(hash((name, owner, 0)), own, own + request.output_tokens)
