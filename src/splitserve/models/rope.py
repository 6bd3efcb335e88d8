"""From a config's rotary settings to the frequency of each pair of dimensions."""

import math
from typing import Annotated

import msgspec

from splitserve.spec.errors import ModelError
from splitserve.spec.model import Rope

Positive = Annotated[float, msgspec.Meta(ge=1e-9, le=1e30)]


class RopeParameters(msgspec.Struct, frozen=True):
    """`rope_parameters`, or its older spelling `rope_scaling`."""

    rope_type: str | None = None
    type: str = "default"  # the older spelling of `rope_type`
    rope_theta: Positive | None = None
    partial_rotary_factor: float | None = None
    factor: Positive | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    original_max_position_embeddings: Positive | None = None


class RopeConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The keys of `config.json` that rotary families share."""

    rope_theta: Positive = 10000.0
    rope_parameters: RopeParameters | None = None
    rope_scaling: RopeParameters | None = None
    rope_interleaved: bool = False
    partial_rotary_factor: float | None = None

    def rope(self, head_dim: int, max_positions: int) -> Rope:
        blank = RopeParameters()
        scaling = self.rope_scaling if self.rope_scaling != blank else None
        given = scaling or self.rope_parameters or blank
        if self.rope_interleaved:
            raise ModelError("rope_interleaved is not supported")
        if {self.partial_rotary_factor, given.partial_rotary_factor} - {None, 1.0}:
            raise ModelError("a partial_rotary_factor other than 1 is not supported")
        if head_dim % 2:
            raise ModelError(f"rotary positions need an even head size, not {head_dim}")

        theta = given.rope_theta or self.rope_theta
        plain = [theta ** (-i / head_dim) for i in range(0, head_dim, 2)]
        match given.rope_type or given.type:
            case "default":
                scaled = plain
            case "linear":
                scaled = [frequency / _needed(given, "factor") for frequency in plain]
            case "llama3":
                scaled = [_llama3(frequency, given, max_positions) for frequency in plain]
            case other:
                raise ModelError(
                    f"RoPE scaling of type {other!r} is not supported; linear and llama3 are"
                )
        return Rope(frequencies=tuple(scaled))


def _llama3(frequency: float, given: RopeParameters, max_positions: int) -> float:
    """Slow down the dimensions that turned few times in training, and keep the fast ones."""
    low, high = _needed(given, "low_freq_factor"), _needed(given, "high_freq_factor")
    turns = (given.original_max_position_embeddings or max_positions) * frequency / math.tau
    kept = 0.0 if turns <= low else 1.0 if turns >= high else (turns - low) / (high - low)
    return frequency * (kept + (1 - kept) / _needed(given, "factor"))


def _needed(given: RopeParameters, key: str) -> float:
    value: float | None = getattr(given, key)
    if value is None:
        raise ModelError(f"RoPE scaling of type {given.rope_type or given.type!r} needs {key!r}")
    return value
