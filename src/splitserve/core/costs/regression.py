"""The regression behind `LearnedCosts`: least squares on relative errors, with no cost below 0."""

from operator import mul
from typing import NamedTuple

from msgspec.structs import replace

from splitserve.core.costs.least_squares import nonnegative_least_squares
from splitserve.protocol.step_costs import LearnedCosts

_KNEES = (0, 8, 16, 32, 64, 128, 256)
_KNEE_MUST_GAIN = 0.9
# Until the steps tell the terms apart, their time goes to the floor and the tokens.
_RIDGE = (1e-6, 1e-6, 1e-3, 1e-4, 1e-4)


class WeightedStep(NamedTuple):
    streams: float
    context: float
    prompt_tokens: float
    pairs: float
    seconds: float
    weight: float


def fit_costs(samples: list[WeightedStep], before: LearnedCosts) -> LearnedCosts:
    """`before`, with its times fitted anew. The knee is `free_tokens`."""
    targets = [each.weight**0.5 for each in samples]
    scales = [target / each.seconds for target, each in zip(targets, samples, strict=True)]
    streams, context, prompt_tokens, pairs, _, _ = zip(*samples, strict=True)
    tokens = [sum(both) for both in zip(streams, prompt_tokens, strict=True)]
    attention = [list(map(mul, scales, column)) for column in (streams, context, pairs)]
    fits: list[tuple[float, int, list[float]]] = []
    for knee in _KNEES:
        if fits and 2 * knee > max(tokens):
            break  # too little has been seen past it
        past = [scale * max(0, count - knee) for scale, count in zip(scales, tokens, strict=True)]
        error, terms = _solve([scales, past, *attention], targets)
        if not fits or error < fits[-1][0] * _KNEE_MUST_GAIN - 1e-4 * len(samples):
            fits.append((error, knee, terms))
    _, knee, (floor_s, token_s, stream_s, context_s, pair_s) = fits[-1]
    return replace(
        before,
        floor_s=floor_s,
        free_tokens=knee,
        token_s=token_s,
        stream_s=stream_s,
        context_s=context_s,
        pair_s=pair_s,
    )


def _solve(columns: list[list[float]], targets: list[float]) -> tuple[float, list[float]]:
    """The squared error and the terms."""
    gram = [[sum(map(mul, one, other)) for other in columns] for one in columns]
    rhs = [sum(map(mul, column, targets)) for column in columns]
    for index, ridge in enumerate(_RIDGE):
        gram[index][index] *= 1 + ridge
    terms = nonnegative_least_squares(gram, rhs)
    return sum(map(mul, targets, targets)) - sum(map(mul, terms, rhs)), terms
