"""The memory that a model's weights, activations and KV take, from its spec alone.

Each function is of one rank's `shard`, or of the whole model if none is given. Norms and biases are
too small to count. Every matrix of a quantised model's layers is taken to be quantised.
"""

from functools import lru_cache

from msgspec.structs import replace

from splitserve.config.model import DTYPE_BYTES, DType
from splitserve.config.parallel import Layout
from splitserve.models.cache_groups import CacheSpec, StateCacheSpec
from splitserve.models.layers.base import TPShard, WeightSpec
from splitserve.models.layers.experts import ExpertsSpec
from splitserve.models.layers.layer import LayerSpec
from splitserve.models.sharding import Shard, draft_shard, shard_of
from splitserve.models.spec import BlockQuantization, ModelSpec, Quantization

_Scheme = Quantization | BlockQuantization | None


def weight_bytes(model: ModelSpec, dtype: DType, shard: Shard | None = None) -> int:
    """All that stays in memory."""
    shard = shard or _whole(model)
    embeds = shard.is_first_stage or model.has_per_layer_inputs
    ends = {  # a set, since a tied head is the token table
        *(model.embedding.input_weights(shard.tp) if embeds else ()),
        *(model.embedding.head_weights(shard.tp) if shard.is_last_stage else ()),
    }
    ends_bytes = sum(_matrix_bytes(weight, model.any_quantization, dtype) for weight in ends)
    layers = (model.layers[index] for index in shard.layers)
    tables = (table for e in layers if e.per_layer_input for table in _tables(e, shard.tp))
    tables_bytes = sum(_matrix_bytes(table, model.any_quantization, dtype) for table in tables)
    own = draft_shard(model, shard)
    draft_bytes = weight_bytes(model.draft, dtype, own) if model.draft and own else 0
    return layers_bytes(model, dtype, shard) + ends_bytes + tables_bytes + draft_bytes


def layers_bytes(model: ModelSpec, dtype: DType, shard: Shard | None = None) -> int:
    """The layers' matrices. Their lookup tables are left out, since a token reads only a row."""
    shard = shard or _whole(model)
    layers = (model.layers[index] for index in shard.layers)
    return sum(_layer_bytes(layer, shard.tp, model.any_quantization, dtype) for layer in layers)


def routed_bytes(model: ModelSpec, dtype: DType) -> int:
    """Of `layers_bytes`, those of the experts that only some tokens read."""
    ffns = (layer.ffn for layer in model.layers if isinstance(layer.ffn, ExpertsSpec))
    return sum(_routed_bytes(ffn, _whole(model).tp, model.any_quantization, dtype) for ffn in ffns)


def head_bytes(model: ModelSpec, dtype: DType, shard: Shard | None = None) -> int:
    """What the last stage reads to score the vocabulary."""
    weights = model.embedding.head_weights((shard or _whole(model)).tp)
    return sum(_matrix_bytes(weight, model.any_quantization, dtype) for weight in weights)


def activation_width(model: ModelSpec, shard: Shard) -> int:
    """The most values that a token has inside any of the rank's mixers and ffns."""
    layers = [model.layers[index] for index in shard.layers]
    widest = max(part.activation_width(shard.tp) for e in layers for part in (e.mixer, e.ffn))
    return widest + model.hidden_size * model.has_per_layer_inputs  # the embedding is kept


def kv_token_bytes(model: ModelSpec, dtype: DType, shard: Shard | None = None) -> int:
    """The pool's room for one token in every cache group. `BlockDemand` says what that holds."""
    cache = (shard or _whole(model)).cache
    return len(cache.groups) * cache.block_token_bytes(dtype)


def cache_bytes(model: ModelSpec, dtype: DType, length: float) -> float:
    """What one sequence's cache holds, and so what its hand-off moves."""
    return sum(
        len(layers) * len(heads) * head_cache_bytes(spec, dtype, length)
        for spec, layers, heads in _whole(model).cache.groups
    )


def head_cache_bytes(spec: CacheSpec, dtype: DType, length: float) -> float:
    if isinstance(spec, StateCacheSpec):
        return spec.rows * spec.value_dim * DTYPE_BYTES["float32"]
    return min(length, spec.window or length) * spec.token_bytes(dtype)


@lru_cache(256)  # a search for a layout asks about the same few layers many times
def _layer_bytes(layer: LayerSpec, tp: TPShard, scheme: _Scheme, dtype: DType) -> int:
    weights = layer.weights(tp.at(0))
    matrices = (weight for weight in weights if weight.kind not in ("vector", "table"))
    return sum(_matrix_bytes(weight, scheme, dtype) for weight in matrices)


@lru_cache(256)
def _tables(layer: LayerSpec, tp: TPShard) -> list[WeightSpec]:
    return [weight for weight in layer.weights(tp.at(0)) if weight.kind == "table"]


@lru_cache(16)
def _routed_bytes(ffn: ExpertsSpec, tp: TPShard, scheme: _Scheme, dtype: DType) -> int:
    weights = replace(ffn, shared=None).weights(tp.at(0)).values()
    return sum(_matrix_bytes(weight, scheme, dtype) for weight in weights if weight.experts)


def _matrix_bytes(weight: WeightSpec, scheme: _Scheme, dtype: DType) -> int:
    return (scheme and scheme.matrix_bytes(weight)) or weight.size * DTYPE_BYTES[dtype]


def _whole(model: ModelSpec) -> Shard:
    return shard_of(model, Layout(), 0)
