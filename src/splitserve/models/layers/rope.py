"""From a config's rotary settings to the frequency of each pair of dimensions."""

import math
from dataclasses import dataclass
from typing import Annotated

import msgspec

from splitserve.errors import ModelError

Positive = Annotated[float, msgspec.Meta(ge=1e-9, le=1e30)]
_Fraction = Annotated[float, msgspec.Meta(gt=0, le=1)]
_MAX_POSITIONS = 1 << 24
_MAX_HEAD_DIM = 4096


class RopeSpec(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    frequencies: tuple[float, ...]  # one for each pair of dimensions that rotates
    query_gain: float = 1.0  # of those dimensions' part of a score, if a head has others too

    def query_gains(self, head_dim: int) -> tuple[float, ...]:
        rotating = 2 * len(self.frequencies)
        return (self.query_gain,) * rotating + (1.0,) * (head_dim - rotating)

    def padded(self, head_dim: int) -> tuple[float, ...]:
        """A pair that does not rotate has a frequency of zero."""
        return self.frequencies + (0.0,) * (head_dim // 2 - len(self.frequencies))

    def head_order(self, head_dim: int) -> tuple[int, ...]:
        """With partial RoPE, the order that puts the two of each pair half a head apart.

        Queries and keys in the same order give the same scores, so kernels need only one RoPE.
        """
        pairs, half = len(self.frequencies), head_dim // 2
        if pairs == half:
            return ()
        still = range(2 * pairs, head_dim)
        low, high = still[: half - pairs], still[half - pairs :]
        return (*range(pairs), *low, *range(pairs, 2 * pairs), *high)


@dataclass(frozen=True)
class ScaledRope:
    rope: RopeSpec
    max_positions: int
    score_factor: float = 1.0  # for attention's scale

    def within_a_wider_head(self) -> "ScaledRope":
        rope = RopeSpec(frequencies=self.rope.frequencies, query_gain=self.score_factor)
        return ScaledRope(rope, self.max_positions)


class RopeParameters(msgspec.Struct, frozen=True):
    """`rope_parameters`, or its older spelling `rope_scaling`."""

    rope_type: str | None = None
    type: str = "default"  # the older spelling of `rope_type`
    rope_theta: Positive | None = None
    partial_rotary_factor: _Fraction | None = None
    factor: Positive | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    original_max_position_embeddings: Positive | None = None
    attention_factor: Annotated[float, msgspec.Meta(ge=1e-3, le=1e3)] | None = None
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    mscale: Annotated[float, msgspec.Meta(ge=0, le=1e3)] | None = None
    mscale_all_dim: Annotated[float, msgspec.Meta(ge=0, le=1e3)] | None = None
    truncate: bool = True
    # A family that has these takes them out before `rotary`, which refuses them.
    full_attention: "RopeParameters | None" = None
    sliding_attention: "RopeParameters | None" = None
    mrope_section: list[int] | None = None

    @property
    def kind(self) -> str:
        return self.rope_type or self.type


class RopeConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The keys of `config.json` that rotary families share."""

    rope_theta: Positive = 10000.0
    rope_parameters: RopeParameters | None = None
    rope_scaling: RopeParameters | None = None
    rope_interleaved: bool = False
    partial_rotary_factor: _Fraction | None = None
    original_max_position_embeddings: Positive | None = None

    @property
    def given_rope(self) -> RopeParameters:
        blank = RopeParameters()
        scaling = self.rope_scaling if self.rope_scaling != blank else None
        return scaling or self.rope_parameters or blank

    def rotary(self, head_dim: int, max_positions: int) -> ScaledRope:
        given, kind = self.given_rope, self.given_rope.kind
        if self.rope_interleaved:
            raise ModelError("rope_interleaved is not supported")
        for key in ("full_attention", "sliding_attention", "mrope_section"):
            if getattr(given, key):
                raise ModelError(f"RoPE parameters with {key!r} are not supported")
        if head_dim > _MAX_HEAD_DIM:
            raise ModelError(f"a head size of {head_dim} is over the limit of {_MAX_HEAD_DIM}")
        if head_dim % 2:
            raise ModelError(f"rotary positions need an even head size, not {head_dim}")
        factors = filter(None, (given.partial_rotary_factor, self.partial_rotary_factor))
        # Any other kind is proportional, or is refused by name below.
        can_be_partial = kind in ("default", "linear", "llama3", "yarn")
        rotating = self._rotating(head_dim, *factors) if can_be_partial else head_dim
        if rotating % 2 or not 0 < rotating <= head_dim:
            raise ModelError(
                f"rotary_dim or partial_rotary_factor rotates {rotating} of a head's {head_dim} "
                f"dimensions; use an even number from 2 to {head_dim}"
            )

        theta = given.rope_theta or self.rope_theta
        plain = [theta ** (-i / rotating) for i in range(0, rotating, 2)]
        trained = (
            self.original_max_position_embeddings
            or given.original_max_position_embeddings
            or max_positions
        )
        match kind:
            case "default":
                scaled = plain
            case "linear":
                scaled = [frequency / _required(given, "factor") for frequency in plain]
            case "proportional":  # the first pairs turn as they would in a head where all do
                pairs = int(next(factors, 1) * head_dim // 2)
                scaled = [f / (given.factor or 1) * (i < pairs) for i, f in enumerate(plain)]
            case "llama3":
                scaled = [_llama3(frequency, given, trained) for frequency in plain]
            case "yarn" if rotating < head_dim:  # its factor is for the rotating part of a score
                return _yarn(plain, theta, given, trained, max_positions).within_a_wider_head()
            case "yarn":
                return _yarn(plain, theta, given, trained, max_positions)
            case other:
                raise ModelError(
                    f"RoPE scaling of type {other!r} is not supported; linear, llama3, yarn and "
                    "proportional are"
                )
        return ScaledRope(RopeSpec(frequencies=tuple(scaled)), max_positions)

    def _rotating(self, head_dim: int, *factors: float) -> int:
        """How many of a head's dimensions rotate. `factors` are the `partial_rotary_factor`s."""
        if set(factors) - {1.0}:
            raise ModelError("a partial_rotary_factor other than 1 is not supported in this family")
        return head_dim


def yarn_gain(factor: float, strength: float) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def _llama3(frequency: float, given: RopeParameters, trained: float) -> float:
    """Slow down the dimensions that rotated few times in training, and keep the fast ones."""
    low, high = _required(given, "low_freq_factor"), _required(given, "high_freq_factor")
    rotations = trained * frequency / math.tau
    kept = (
        0.0 if rotations <= low else 1.0 if rotations >= high else (rotations - low) / (high - low)
    )
    return frequency * (kept + (1 - kept) / _required(given, "factor"))


def _yarn(
    plain: list[float], theta: float, given: RopeParameters, trained: float, max_positions: int
) -> ScaledRope:
    """Like llama3's, but blending by a pair's index, and with sharper attention."""
    if theta <= 1:
        raise ModelError("RoPE scaling of type 'yarn' needs a rope_theta above 1")
    factor = given.factor or max_positions / trained

    def pair_with_rotations(rotations: float) -> float:
        return len(plain) * math.log(trained / (rotations * math.tau), theta)

    first, last = (
        pair_with_rotations(given.beta_fast or 32),
        pair_with_rotations(given.beta_slow or 1),
    )
    if given.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    slowed = (min(max((i - first) / (last - first or 0.001), 0), 1) for i in range(len(plain)))
    scaled = (each * (1 - part + part / factor) for each, part in zip(plain, slowed, strict=True))
    usual = yarn_gain(factor, 1)
    if given.mscale and given.mscale_all_dim:
        usual = yarn_gain(factor, given.mscale) / yarn_gain(factor, given.mscale_all_dim)
    return ScaledRope(
        RopeSpec(frequencies=tuple(scaled)),
        # Qwen's way to a longer context is to add the scaling, and leave the limit as it was.
        max(max_positions, min(int(trained * factor), _MAX_POSITIONS)),
        (given.attention_factor or usual) ** 2,  # it lengthens both the query and the key
    )


def _required(given: RopeParameters, key: str) -> float:
    value: float | None = getattr(given, key)
    if value is None:
        raise ModelError(f"RoPE scaling of type {given.kind!r} needs {key!r}")
    return value
