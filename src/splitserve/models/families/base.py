"""What differs between model families: the keys of `config.json` and the names of the tensors.

Each config struct has transformers' key names and its defaults for keys that are absent.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Protocol

import msgspec

from splitserve.errors import ModelError
from splitserve.models.ops import ActivationKind
from splitserve.models.spec import ModelSpec

Size = Annotated[int, msgspec.Meta(ge=1, le=1 << 24)]
Count = Annotated[int, msgspec.Meta(ge=1, le=4096)]
CountOrZero = Annotated[int, msgspec.Meta(ge=0, le=4096)]
Epsilon = Annotated[float, msgspec.Meta(ge=0, le=1)]

# `Family.prefixes` for a text model that is also published inside a multimodal one.
WRAPPED_PREFIXES = ("model.", "language_model.", "model.")

_ACTIVATIONS: Mapping[str, ActivationKind] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "relu": "relu",
}


class FamilyConfig(Protocol):
    def spec(self) -> ModelSpec:
        """Raises `ModelError` for a value that changes the maths in a way the decoder lacks."""


class Parameter(str):
    """The name of a tensor, where a module's is usual. Its bias's name ends in `_bias`."""


class AcrossLayers(str):
    """A module outside the layers. Each has its own outputs of it, or its own columns of a table.

    A vector is the same for them all.
    """


@dataclass(frozen=True)
class ExpertsForm:
    """One way to store a layer's router and experts.

    A name with `{}` takes each expert's number. Otherwise its tensors' first axis is the experts.
    """

    modules: Mapping[str, str]
    transposed: bool = False  # each matrix is stored as [inputs, outputs]
    interleaved: bool = False  # the outputs of gate and up alternate


@dataclass(frozen=True, kw_only=True)
class Family:
    config: type[FamilyConfig]
    architectures: tuple[str, ...]
    default_eos: int | None
    prefixes: tuple[str, ...]  # each may come before any name, in this order
    layers: str  # before a layer's number
    layers_alias: str | None = None  # what some writers put there instead
    # The decoder's name for each module, and the checkpoint's. Where several share one module,
    # their outputs lie side by side in the order that their part lists them, or head by head.
    modules: Mapping[str, str]
    experts: tuple[ExpertsForm, ...] = ()  # the published form first
    published_code: str | None = None  # an `auto_map` class that transformers has since taken in
    mtp_module: str | None = None  # only a layer for multi-token prediction has it
    buffers: tuple[str, ...] = ()  # ends of names of saved tensors that the config determines
    transposed: bool = False  # a layer's matrices are stored as [inputs, outputs]
    position_offset: int = 0  # unused rows at the start of the table of positions


def activation(name: str) -> ActivationKind:
    if name not in _ACTIVATIONS:
        raise ModelError(f"the activation {name!r} is not supported; silu, gelu and relu are")
    return _ACTIVATIONS[name]


def divide(config: object, whole: str, parts: str) -> int:
    total: int = getattr(config, whole)
    count: int = getattr(config, parts)
    if total % count:
        raise ModelError(f"{whole} ({total}) is not a multiple of {parts} ({count})")
    return total // count
