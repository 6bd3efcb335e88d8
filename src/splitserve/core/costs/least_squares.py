"""The regression behind `LearnedCosts`: least squares on relative errors, with no cost below 0."""

from operator import mul
from typing import NamedTuple

from splitserve.protocol.step_costs import LearnedCosts

_KNEES = (0, 8, 16, 32, 64, 128, 256)
_KNEE_MUST_GAIN = 0.9
# Until the steps tell the terms apart, their time goes to the floor and the tokens.
_RIDGE = (1e-6, 1e-6, 1e-3, 1e-4, 1e-4)


class Sample(NamedTuple):
    streams: float
    context: float
    prompt_tokens: float
    pairs: float
    seconds: float
    weight: float


def fit_costs(samples: list[Sample], threads: int) -> LearnedCosts:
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
    return LearnedCosts(
        floor_s=floor_s,
        free_tokens=knee,
        token_s=token_s,
        stream_s=stream_s,
        context_s=context_s,
        pair_s=pair_s,
        threads=threads,
    )


def _solve(columns: list[list[float]], targets: list[float]) -> tuple[float, list[float]]:
    """The squared error and the terms. One that comes out negative is dropped, the worst first."""
    gram = [[sum(map(mul, one, other)) for other in columns] for one in columns]
    moments = [sum(map(mul, column, targets)) for column in columns]
    for index, ridge in enumerate(_RIDGE):
        gram[index][index] *= 1 + ridge
    kept = [index for index, moment in enumerate(moments) if moment > 0]
    while True:
        rows = [[gram[row][column] for column in kept] + [moments[row]] for row in kept]
        terms = dict(zip(kept, _eliminate(rows), strict=True))
        worst = min(kept, key=lambda index: terms[index] * moments[index])
        if terms[worst] >= 0:
            break
        kept.remove(worst)
    error = sum(map(mul, targets, targets)) - sum(terms[index] * moments[index] for index in kept)
    return error, [terms.get(index, 0.0) for index in range(len(columns))]


def _eliminate(rows: list[list[float]]) -> list[float]:
    """The ridge makes the matrix positive definite, so no pivot is 0."""
    for pivot in range(len(rows)):
        top = rows[pivot] = [value / rows[pivot][pivot] for value in rows[pivot]]
        for index, row in enumerate(rows):
            if index != pivot:
                rows[index] = [a - row[pivot] * b for a, b in zip(row, top, strict=True)]
    return [row[-1] for row in rows]
