"""`Backend.sample`, step by step."""

import numpy as np
from numpy.typing import NDArray

from splitserve.backends.base import Floats
from splitserve.backends.noise import gumbel, noise_key
from splitserve.protocol.request import TokenLogprobs
from splitserve.protocol.step import SamplerOutput, SamplingMetadata

Scores = NDArray[np.float64]


def sample_row(logits: Floats, metadata: SamplingMetadata) -> SamplerOutput:
    if metadata.logprobs is None:
        return SamplerOutput(_sample_token(logits, metadata))
    token_id = _sample_token(logits, metadata) if metadata.given is None else metadata.given
    if token_id is None or not np.isfinite(best := logits.max()):
        return SamplerOutput(None)
    logprobs = logits.astype(np.float64) - best
    logprobs -= np.log(np.exp(logprobs).sum())
    rank = 1 + int(np.count_nonzero(logits > logits[token_id]))
    count = min(metadata.logprobs, len(logits))
    contenders = np.flatnonzero(logits >= (np.partition(logits, -count)[-count] if count else best))
    top = contenders[np.argsort(-logits[contenders], kind="stable")[:count]]
    top_logprobs = [(int(other), float(logprobs[other])) for other in top]
    result = TokenLogprobs(token_id, float(logprobs[token_id]), rank, top_logprobs)
    return SamplerOutput(token_id, result)


def _sample_token(logits: Floats, metadata: SamplingMetadata) -> int | None:
    sampling = metadata.sampling
    # A score that overflows becomes infinite, which ranks it correctly.
    with np.errstate(over="ignore"):
        scores = _penalised(_biased_and_masked(logits.astype(np.float64), metadata), metadata)
        best = scores.max()
        if np.isnan(best) or best == -np.inf:
            return None
        if sampling.temperature == 0:
            return int(scores.argmax())
        # With the best at 0, no temperature is so small that the noise is lost in rounding.
        below = np.subtract(scores, best, out=np.zeros_like(scores), where=scores != best)
        scores = below / sampling.temperature
    if sampling.min_p:
        scores[scores < np.log(sampling.min_p)] = -np.inf
    if 0 < sampling.top_k < len(scores):
        scores[scores < np.sort(scores)[-sampling.top_k]] = -np.inf
    if sampling.top_p < 1:
        scores[scores < _top_p_floor(scores, sampling.top_p)] = -np.inf
    noise = gumbel(noise_key(sampling.seed, metadata.position), len(scores))
    return int((scores + noise).argmax())


def _biased_and_masked(scores: Scores, metadata: SamplingMetadata) -> Scores:
    for token, bias in metadata.sampling.logit_bias:
        scores[token] += bias
    scores[list(metadata.banned)] = -np.inf
    if metadata.allowed is not None:
        bits = np.unpackbits(np.frombuffer(metadata.allowed, np.uint8), bitorder="little")
        scores[bits[: len(scores)] == 0] = -np.inf
    return scores


def _penalised(scores: Scores, metadata: SamplingMetadata) -> Scores:
    sampling = metadata.sampling
    if not sampling.needs_history:
        return scores
    history = np.array(metadata.history, dtype=np.int64)
    seen, penalty = scores[history], sampling.repetition_penalty
    scores[history] = np.where(seen > 0, seen / penalty, seen * penalty)
    output, counts = np.unique(history[metadata.prompt_length :], return_counts=True)
    scores[output] -= sampling.presence_penalty + sampling.frequency_penalty * counts
    return scores


def _top_p_floor(scores: Scores, top_p: float) -> float:
    """The score at which the probability, summed from the best down, first reaches `top_p`."""
    descending = np.sort(scores)[::-1]
    mass = np.exp(descending).cumsum()
    return float(descending[np.searchsorted(mass, top_p * mass[-1])])
