"""`Backend.sample`, step by step."""

import numpy as np
from numpy.typing import NDArray

from splitserve.backends.base import NO_TOKEN, Floats
from splitserve.backends.noise import gumbel, noise_key
from splitserve.protocol.step import SamplingMetadata

Scores = NDArray[np.float64]


def sample_row(logits: Floats, draw: SamplingMetadata) -> int:
    sampling = draw.sampling
    # A score that overflows becomes infinite, which ranks it correctly.
    with np.errstate(over="ignore"):
        scores = _penalised(_steered(logits.astype(np.float64), draw), draw)
        best = scores.max()
        if np.isnan(best) or best == -np.inf:
            return NO_TOKEN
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
    return int((scores + gumbel(noise_key(sampling.seed, draw.position), len(scores))).argmax())


def _steered(scores: Scores, draw: SamplingMetadata) -> Scores:
    for token, bias in draw.sampling.logit_bias:
        scores[token] += bias
    scores[list(draw.banned)] = -np.inf
    if draw.allowed is not None:
        bits = np.unpackbits(np.frombuffer(draw.allowed, np.uint8), bitorder="little")
        scores[bits[: len(scores)] == 0] = -np.inf
    return scores


def _penalised(scores: Scores, draw: SamplingMetadata) -> Scores:
    sampling = draw.sampling
    if not sampling.needs_history:
        return scores
    history = np.array(draw.history, dtype=np.int64)
    seen, penalty = scores[history], sampling.repetition_penalty
    scores[history] = np.where(seen > 0, seen / penalty, seen * penalty)
    output, counts = np.unique(history[draw.prompt_length :], return_counts=True)
    scores[output] -= sampling.presence_penalty + sampling.frequency_penalty * counts
    return scores


def _top_p_floor(scores: Scores, top_p: float) -> float:
    """The score at which the probability, summed from the best down, first reaches `top_p`."""
    descending = np.sort(scores)[::-1]
    mass = np.exp(descending).cumsum()
    return float(descending[np.searchsorted(mass, top_p * mass[-1])])
