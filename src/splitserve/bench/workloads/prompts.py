"""A request's prompt: random, repeatable, and equal wherever the trace shares a prefix."""

import hashlib

import numpy as np

from splitserve.bench.workloads.requests import WorkloadRequest

# Ordinary text in the vocabularies of real models: above the special tokens that some put first,
# and below 32,000, the smallest size in common use.
SAFE_TOKEN_IDS = range(1000, 30_000)
# After a space, each is one token in most vocabularies.
_WORDS = """
able after again air all also and any area back bad bank base bed best big bill black blue board
body book box boy call can car care case city class clear close cold come cost cut dark day deep
door down each early east end even eye face fact fall far fast field find fire first food form
free friend full game get girl give good great green ground group half hand hard head help high
hold home hot house idea job just keep kind land large last late law lead left level life light
line list long look love low main make man mind money month move music name near need new next
night north note old open page paper part place plan play point power read real red rest right
river road room run school sea set short show side small sound south space start state story
table team test time top town tree turn use view voice wall water way week west white word work
"""
WORDS = tuple(_WORDS.split())


def prompt_token_ids(request: WorkloadRequest, seed: int, ids: range = SAFE_TOKEN_IDS) -> list[int]:
    """Another seed gives prompts that share nothing with these."""
    spans, start = [], 0
    for number, prefix_id in enumerate(request.prefix_ids, 1):
        end = min(round(number * request.prefix_span_tokens), request.prompt_tokens)
        spans.append(_random_bytes(f"{seed} shared {request.lap} {prefix_id}", end - start))
        start = end
    owner = request.session_key or request.index
    spans.append(_random_bytes(f"{seed} own {owner}", request.prompt_tokens - start))
    numbers = np.frombuffer(b"".join(spans), "<u4")
    token_ids: list[int] = (numbers % len(ids) + ids.start).tolist()
    return token_ids


def prompt_text(request: WorkloadRequest, seed: int) -> str:
    """For a server that takes no ids. A word for each token, so prefixes are shared alike."""
    return " ".join(map(WORDS.__getitem__, prompt_token_ids(request, seed, range(len(WORDS)))))


def _random_bytes(key: str, count: int) -> bytes:
    # A short read of this hash is the start of a longer one, so spans of any length agree.
    return hashlib.shake_128(key.encode()).digest(4 * count)
