"""A model's shape, read from its config and independent of how it is run."""

from typing import Literal

import msgspec

DType = Literal["bfloat16", "float16", "float32"]
Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]
NormKind = Literal["rms", "layer"]

DTYPE_BYTES: dict[DType, int] = {"bfloat16": 2, "float16": 2, "float32": 4}


class Rope(msgspec.Struct, frozen=True, kw_only=True):
    """Dimensions `i` and `i + head_dim / 2` turn together by `position * frequencies[i]`."""

    frequencies: tuple[float, ...]


class ModelSpec(msgspec.Struct, frozen=True, kw_only=True):
    family: str
    vocab_size: int
    hidden_size: int
    mlp_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_positions: int
    norm: NormKind
    norm_eps: float
    activation: Activation
    gated_mlp: bool
    attention_bias: bool
    mlp_bias: bool
    attention_scale: float
    rope: Rope | None  # None: learned positions, added to the embedding
    tied_embeddings: bool

    @property
    def group_size(self) -> int:
        """Query heads that share one KV head."""
        return self.num_heads // self.num_kv_heads


class ModelSource(msgspec.Struct, frozen=True, kw_only=True):
    """A model that has been found on this machine."""

    name: str  # as the user gave it
    folder: str
    spec: ModelSpec
    stored_dtype: DType
    eos_token_ids: tuple[int, ...]
    digest: str  # of the config and a sample of the weights; not of the name or path
    dummy_weights: bool = False
    download_dir: str | None = None
