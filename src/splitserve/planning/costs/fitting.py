"""Fitting costs to timed steps. No term may be negative, so no larger step is ever quicker."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from splitserve.core.costs.least_squares import nonnegative_least_squares
from splitserve.models.windows import Windows
from splitserve.planning.costs.curves import Curve, FitError, PiecewiseLinear
from splitserve.protocol.step_shape import StepShape

Vector = NDArray[np.float64]

_TOKEN_KNOTS = (1, 4, 8, 16, 32, 64, 128, 256, 1024, 4096)
_EXPERT_KNOTS = (1, 2, *_TOKEN_KNOTS[1:])
_SAMPLING_KNOTS = (1, 8, 32)
# A small penalty on changes of slope, which decides those that the data leaves open.
_SMOOTHING = 0.03
_LEAST_FIXED_SHARE = 0.01  # of the quickest step


class TimedStep(NamedTuple):
    shape: StepShape
    seconds: float


def fit_and_check(
    tp: int,
    threads: int,
    samples: Sequence[TimedStep],
    held_out: Sequence[TimedStep],
    *,
    has_experts: bool = False,
    windows: Windows = (),
) -> tuple[Curve, FitError]:
    """The error is that of a fit to `samples` alone. The curve learns from both."""
    fit = partial(fit_curve, tp, threads, has_experts=has_experts, windows=windows)
    blind = fit(samples)
    errors = [
        abs(blind.seconds(each.shape.within(windows)) / each.seconds - 1) for each in held_out
    ]
    error = FitError(
        tp=tp,
        threads=threads,
        shapes=len(errors),
        median=float(np.median(errors or 0)),
        worst=max(errors, default=0.0),
    )
    return fit([*samples, *held_out]), error


def fit_curve(
    tp: int,
    threads: int,
    samples: Sequence[TimedStep],
    *,
    has_experts: bool = False,
    windows: Windows = (),
) -> Curve:
    shapes = np.array([sample.shape.within(windows) for sample in samples], np.float64)
    seconds = np.array([sample.seconds for sample in samples])
    streams, stream_context, prompt_tokens, prompt_context, pairs, sampled, _ = shapes.T
    tokens, knots = streams + prompt_tokens, _EXPERT_KNOTS if has_experts else _TOKEN_KNOTS
    token_knots, token_terms = _piecewise_terms(tokens, knots)
    logit_knots, logit_terms = _piecewise_terms(sampled, _SAMPLING_KNOTS)
    terms = np.column_stack(
        [*token_terms, *logit_terms, streams, stream_context, prompt_context, pairs]
    )
    smoothing = np.zeros((len(token_knots) - 1, terms.shape[1]))
    for row, knot in enumerate(token_knots[1:]):
        # With experts, early slopes are many times the last, so a change is judged by those nearby.
        nearby = tokens <= max(knot, tokens.min()) if has_experts else slice(None)
        token_s = np.min((seconds / tokens)[nearby])
        smoothing[row, row + 1 : row + 3] = _SMOOTHING / token_s, -_SMOOTHING / token_s

    # Errors count as shares of the *predicted* time. Shares of the measured time would favour
    # the quick runs of a noisy step, and throughput follows the mean.
    expected = seconds
    for _ in range(3):
        weights = nonnegative_fit(
            np.vstack([terms / expected[:, None], smoothing]),
            np.concatenate([seconds / expected, np.zeros(len(smoothing))]),
        )
        expected = np.maximum(terms @ weights, seconds.min())

    if not (weights[0] or weights[len(token_terms)]):
        # Steps that slowed by chance as their contexts grew, so attention got all the time.
        weights[0] = _LEAST_FIXED_SHARE * seconds.min()
    fitted = iter(weights.tolist())
    return Curve(
        tp=tp,
        threads=threads,
        tokens=PiecewiseLinear(next(fitted), token_knots, tuple(next(fitted) for _ in token_knots)),
        draws=PiecewiseLinear(next(fitted), logit_knots, tuple(next(fitted) for _ in logit_knots)),
        stream_s=next(fitted),
        stream_context_s=next(fitted),
        prompt_context_s=next(fitted),
        prompt_pair_s=next(fitted),
        within_windows=bool(windows),
    )


def fit_line(counts: ArrayLike, seconds: ArrayLike, scale: ArrayLike = 1.0) -> tuple[float, float]:
    """The intercept and the slope, neither negative. Each error is divided by its `scale`."""
    x, y, unit = np.broadcast_arrays(*(np.asarray(a, np.float64) for a in (counts, seconds, scale)))
    fixed_s, each_s = nonnegative_fit(np.column_stack([1 / unit, x / unit]), y / unit)
    return float(fixed_s), float(each_s)


def nonnegative_fit(terms: Vector, target: Vector) -> Vector:
    """Least squares with no negative weight. numpy does the sums, since a log has many rows."""
    gram, rhs = terms.T @ terms, terms.T @ target
    return np.array(nonnegative_least_squares(gram.tolist(), rhs.tolist()))


def _piecewise_terms(counts: Vector, knots: Sequence[int]) -> tuple[tuple[int, ...], list[Vector]]:
    # The last slope is extended without end, so it must rest on a fair span of data.
    kept = (1, *(knot for knot in knots[1:] if 2 * knot <= counts.max()))
    spans = itertools.pairwise((*kept, np.inf))
    return kept, [np.minimum(counts, 1), *(np.clip(counts - a, 0, b - a) for a, b in spans)]
