"""The activation functions in plain torch."""

from collections.abc import Callable, Mapping
from functools import partial

from torch import Tensor
from torch.nn import functional

from splitserve.models.ops import ActivationKind, ClampedSwiGLU

ACTIVATIONS: Mapping[ActivationKind, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}


def gated(activation: ActivationKind | ClampedSwiGLU, gate: Tensor, up: Tensor) -> Tensor:
    if not isinstance(activation, ClampedSwiGLU):
        return ACTIVATIONS[activation](gate) * up
    gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
    return gate * (activation.alpha * gate).sigmoid() * (up + 1)
