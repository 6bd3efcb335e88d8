"""Routing rows to experts, and adding up their results, in plain torch on any device."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from splitserve.backends.reference.activations import gated
from splitserve.models.ops import ActivationKind, ClampedSwiGLU
from splitserve.models.routing import Routing


class Choice(NamedTuple):
    """Each is `[rows, top_k]`, the best expert first."""

    experts: Tensor
    weights: Tensor


class Expert(NamedTuple):
    """Its three products, each with any bias, from float32 rows to float32 rows."""

    gate: Callable[[Tensor], Tensor]
    up: Callable[[Tensor], Tensor]
    down: Callable[[Tensor], Tensor]


def route(
    logits: Tensor,
    routing: Routing,
    correction_bias: Tensor | None = None,
    scales: Tensor | None = None,
) -> Choice:
    scores = logits.softmax(1) if routing.scoring == "softmax" else logits.sigmoid()
    merit = scores if correction_bias is None else scores + correction_bias
    if routing.top_groups < routing.groups:
        groups = torch.unflatten(merit, 1, (routing.groups, -1))
        best = _best(groups.topk(2).values.sum(2), routing.top_groups)
        dropped = torch.ones_like(groups[..., 0], dtype=torch.bool).scatter(1, best, False)
        merit = groups.masked_fill(dropped[..., None], -torch.inf).flatten(1)
    experts = _best(merit, routing.top_k)
    weights = scores.gather(1, experts)
    if routing.renormalise:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    if scales is not None:
        weights = weights * scales[experts]
    return Choice(experts, weights * routing.scale)


def mix(
    x: Tensor,
    choice: Choice,
    held: Mapping[int, Expert],
    activation: ActivationKind | ClampedSwiGLU,
) -> Tensor:
    """The weighted sum of the results of the `held` experts, in the order of their numbers."""
    total = torch.zeros_like(x)
    for number in sorted(held.keys() & choice.experts.flatten().tolist()):
        rows, places = torch.where(choice.experts == number)
        expert, mine = held[number], x[rows]
        result = expert.down(gated(activation, expert.gate(mine), expert.up(mine)))
        total[rows] += result * choice.weights[rows, places, None]
    return total


def _best(merit: Tensor, count: int) -> Tensor:
    """`topk` breaks ties in no fixed way."""
    return merit.argsort(dim=1, descending=True, stable=True)[:, :count]
