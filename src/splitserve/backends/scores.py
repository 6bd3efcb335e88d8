"""Log-probabilities, for back ends whose logits are in host memory."""

from collections.abc import Callable, Sequence

import numpy as np

from splitserve.backends.base import Floats
from splitserve.protocol.request import TokenLogprobs
from splitserve.protocol.step import NO_TOKEN, Pick, SamplingMetadata


def with_scores(
    logits: Floats, draws: Sequence[SamplingMetadata], sample: Callable[[], list[int]]
) -> Sequence[Pick]:
    """`sample` picks the tokens, and may overwrite the logits."""
    wanted = [row for row, draw in enumerate(draws) if draw.logprobs is not None]
    if not wanted:
        return sample()
    raw = logits[wanted]
    tokens = sample()
    picks: list[Pick] = list(tokens)
    for row, scores in zip(wanted, raw, strict=True):
        draw = draws[row]
        if tokens[row] != NO_TOKEN:
            token_id = tokens[row] if draw.given is None else draw.given
            picks[row] = _scored(scores, token_id, min(draw.logprobs or 0, len(scores)))
    return picks


def _scored(logits: Floats, token_id: int, count: int) -> Pick:
    if not np.isfinite(best := logits.max()):
        return NO_TOKEN
    total = float(best) + float(np.log(np.exp(logits - best).sum(dtype=np.float64)))
    contenders = np.flatnonzero(logits >= (np.partition(logits, -count)[-count] if count else best))
    likeliest = contenders[np.argsort(-logits[contenders], kind="stable")[:count]]
    return TokenLogprobs(
        token_id,
        float(logits[token_id]) - total,
        1 + int(np.count_nonzero(logits > logits[token_id])),
        [(int(token), float(logits[token]) - total) for token in likeliest],
    )
