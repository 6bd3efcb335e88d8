"""A model's shape, read from its config and independent of how it is run."""

from functools import cached_property
from typing import Literal

import msgspec

from splitserve.config.model import DType
from splitserve.models.cache_groups import CacheGroup, KVCacheSpec, group_layers

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]
NormKind = Literal["rms", "layer"]
QuantizationMethod = Literal["awq", "gptq", "int8"]


class Rope(msgspec.Struct, frozen=True, kw_only=True):
    """Dimensions `i` and `i + head_dim / 2` turn together by `position * frequencies[i]`."""

    frequencies: tuple[float, ...]


class Quantization(msgspec.Struct, frozen=True, kw_only=True):
    """How the layers' matrices are held. A checkpoint may leave any of them in floats."""

    method: QuantizationMethod
    bits: Literal[4, 8]
    group_size: int | None = None  # inputs that share a scale; None for all of them
    act_order: bool = False  # a group's inputs are scattered
    zero_offset: int = 0  # what the file's zero points are short by: 1 in GPTQ's first format
    zeros_borrow: bool = False  # that was taken from whole words, not from each zero point alone
    head: bool = False  # the head is quantised too

    def groups(self, inputs: int) -> int:
        return -(-inputs // (self.group_size or inputs))


class ModelSpec(msgspec.Struct, frozen=True, kw_only=True, dict=True):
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
    qkv_bias_only: bool = False  # `attention_bias` leaves out the output's matrix
    head_norms: bool = False  # each head's query and key is RMS-normalised
    windows: tuple[int | None, ...] = ()  # by layer, if any layer's attention slides
    post_norm: bool = False  # norms follow each sum, instead of leading each branch
    final_norm: bool = True
    affine_norms: bool = True  # norms have weights
    embedding_size: int | None = None  # if not `hidden_size`; projections then join the two
    quantization: Quantization | None = None

    @property
    def group_size(self) -> int:
        """Query heads that share one KV head."""
        return self.num_heads // self.num_kv_heads

    @property
    def table_width(self) -> int:
        """Of the token table and the head."""
        return self.embedding_size or self.hidden_size

    @property
    def quantization_name(self) -> str:
        return self.quantization.method if self.quantization else "none"

    @cached_property
    def cache_groups(self) -> tuple[CacheGroup, ...]:
        windows = map(self.window, range(self.num_layers))
        return group_layers([KVCacheSpec(head_dim=self.head_dim, window=w) for w in windows])

    def window(self, layer: int) -> int | None:
        """The positions that a token sees in that layer, its own among them. None for all."""
        return self.windows[layer] if self.windows else None


class ModelSource(msgspec.Struct, frozen=True, kw_only=True):
    """A model that has been found on this machine."""

    name: str  # as the user gave it
    folder: str
    spec: ModelSpec
    stored_dtype: DType
    eos_token_ids: tuple[int, ...]
    digest: str  # of the config and a sample of the weights; not of the name, path or options
    stamp: str = ""  # of the weight files here, as they were found; see `models/loader/version.py`
    dummy_weights: bool = False
    download_dir: str | None = None
