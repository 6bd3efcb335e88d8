"""The regression behind `LearnedCosts`: least squares on relative errors, with no cost below 0."""

from functools import partial
from operator import mul
from typing import NamedTuple

from msgspec.structs import replace

from splitserve.core.costs.least_squares import nonnegative_least_squares
from splitserve.models.windows import pairs_attended, positions_read
from splitserve.protocol.step_costs import LearnedCosts, experts_read

_KNEES = (0, 8, 16, 32, 64, 128, 256)
# Each expert has only a part of the tokens, so reading it hides the compute of many more.
_EXPERT_KNEES = (0, 16, 64, 256, 1024)
_KNEE_MUST_GAIN = 0.9
# By term. Until the steps tell them apart, their time goes to the floor and the tokens.
_RIDGE = {
    "floor_s": 1e-6,
    "token_s": 1e-6,
    "stream_s": 1e-3,
    "context_s": 1e-4,
    "pair_s": 1e-4,
    "usual_experts_s": 1e-5,
    "rare_experts_s": 1e-4,
    "group_token_s": 1e-5,
}


class WeightedStep(NamedTuple):
    """It begins with the arguments of `LearnedCosts.busiest_s`."""

    streams: float
    context: float
    prompt_tokens: float
    pairs: float
    tokens: float
    seconds: float
    weight: float


def fit_costs(samples: list[WeightedStep], before: LearnedCosts) -> LearnedCosts:
    """`before`, with its times fitted anew. The knee is `free_tokens`."""
    targets = [each.weight**0.5 for each in samples]
    scales = [target / each.seconds for target, each in zip(targets, samples, strict=True)]
    streams, context, prompt_tokens, pairs, tokens, _, _ = zip(*samples, strict=True)
    counts = {
        "stream_s": streams,
        "context_s": tuple(map(partial(positions_read, before.windows), streams, context)),
        "pair_s": tuple(map(partial(pairs_attended, before.windows), prompt_tokens, pairs)),
    }
    if before.expert_share:
        read = (experts_read(before.expert_share, count) for count in tokens)
        counts["usual_experts_s"], counts["rare_experts_s"] = zip(*read, strict=True)
    if before.groups > 1:
        counts["group_token_s"] = prompt_tokens
    others = {name: list(map(mul, scales, column)) for name, column in counts.items()}
    fits: list[tuple[float, int, dict[str, float]]] = []
    for knee in _EXPERT_KNEES if before.expert_share else _KNEES:
        if fits and 2 * knee > max(tokens):
            break  # too little has been seen past it
        past = [scale * max(0, count - knee) for scale, count in zip(scales, tokens, strict=True)]
        error, terms = _solve({"floor_s": scales, "token_s": past, **others}, targets)
        if not fits or error < fits[-1][0] * _KNEE_MUST_GAIN - 1e-4 * len(samples):
            fits.append((error, knee, terms))
    _, knee, terms = fits[-1]
    return replace(before, free_tokens=knee, **terms)


def _solve(by_term: dict[str, list[float]], targets: list[float]) -> tuple[float, dict[str, float]]:
    """The squared error and the terms."""
    columns = by_term.values()
    gram = [[sum(map(mul, one, other)) for other in columns] for one in columns]
    rhs = [sum(map(mul, column, targets)) for column in columns]
    for index, name in enumerate(by_term):
        gram[index][index] *= 1 + _RIDGE[name]
    terms = nonnegative_least_squares(gram, rhs)
    error = sum(map(mul, targets, targets)) - sum(map(mul, terms, rhs))
    return error, dict(zip(by_term, terms, strict=True))
