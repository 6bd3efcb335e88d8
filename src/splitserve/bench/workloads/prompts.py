"""Token ids for a request: random, repeatable, and equal wherever the trace shares a prefix."""

import hashlib

import numpy as np

from splitserve.bench.workloads.requests import WorkloadRequest

# Ordinary text in the vocabularies of real models: above the special tokens that some put first,
# and below 32,000, the smallest size in common use.
SAFE_TOKEN_IDS = range(1000, 30_000)


def prompt_token_ids(request: WorkloadRequest, seed: int, ids: range = SAFE_TOKEN_IDS) -> list[int]:
    """Another seed gives prompts that share nothing with these."""
    spans, start = [], 0
    for number, prefix_id in enumerate(request.prefix_ids, 1):
        end = min(round(number * request.prefix_span_tokens), request.prompt_tokens)
        spans.append(_random_words(f"{seed} shared {request.lap} {prefix_id}", end - start))
        start = end
    spans.append(_random_words(f"{seed} own {request.index}", request.prompt_tokens - start))
    words = np.frombuffer(b"".join(spans), "<u4")
    token_ids: list[int] = (words % len(ids) + ids.start).tolist()
    return token_ids


def _random_words(key: str, count: int) -> bytes:
    # A short read of this hash is the start of a longer one, so spans of any length agree.
    return hashlib.shake_128(key.encode()).digest(4 * count)
