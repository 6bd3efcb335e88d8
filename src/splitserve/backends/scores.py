"""Log-probabilities, for back ends whose logits are in host memory."""

from collections.abc import Callable, Sequence

import numpy as np

from splitserve.backends.base import NO_TOKEN, Floats
from splitserve.protocol.request import TokenLogprobs
from splitserve.protocol.step import SamplerOutput, SamplingMetadata


def with_scores(
    logits: Floats, draws: Sequence[SamplingMetadata], sample: Callable[[], list[int]]
) -> Sequence[SamplerOutput]:
    """`sample` picks the tokens, and may overwrite the logits."""
    wanted = [row for row, draw in enumerate(draws) if draw.logprobs is not None]
    raw = logits[wanted]
    outputs = outputs_of(sample())
    for row, scores in zip(wanted, raw, strict=True):
        draw = draws[row]
        if (token_id := outputs[row].token_id) is not None:
            token_id = token_id if draw.given is None else draw.given
            outputs[row] = _scored(scores, token_id, min(draw.logprobs or 0, len(scores)))
    return outputs


def outputs_of(token_ids: list[int]) -> list[SamplerOutput]:
    return [SamplerOutput(None if each == NO_TOKEN else each) for each in token_ids]


def _scored(logits: Floats, token_id: int, count: int) -> SamplerOutput:
    if not np.isfinite(best := logits.max()):
        return SamplerOutput(None)
    total = float(best) + float(np.log(np.exp(logits - best).sum(dtype=np.float64)))
    contenders = np.flatnonzero(logits >= (np.partition(logits, -count)[-count] if count else best))
    likeliest = contenders[np.argsort(-logits[contenders], kind="stable")[:count]]
    logprobs = TokenLogprobs(
        token_id,
        float(logits[token_id]) - total,
        1 + int(np.count_nonzero(logits > logits[token_id])),
        [(int(token), float(logits[token]) - total) for token in likeliest],
    )
    return SamplerOutput(token_id, logprobs)
