"""The bytes that a model's weights and KV take, from its spec alone.

Each function is of one rank's `shard`, or of the whole model if none is given. Norms, biases and
learned positions are too small to count. Every matrix of a quantised model's layers is taken to be
quantised.
"""

from splitserve.config.model import DTYPE_BYTES, DType
from splitserve.config.parallel import Layout
from splitserve.models.cache_groups import layers_in_a_block
from splitserve.models.sharding import Shard, shard_of
from splitserve.models.spec import ModelSpec

_GROUP_BYTES = 4  # a scale and a zero point


def weight_bytes(model: ModelSpec, dtype: DType, shard: Shard | None = None) -> int:
    """All that stays in memory."""
    shard = shard or _whole(model)
    total = len(shard.layers) * layer_bytes(model, dtype, shard)
    if shard.is_last_stage:
        total += head_bytes(model, dtype, shard)
    if shard.is_first_stage:
        shared = model.tied_embeddings and shard.is_last_stage
        rows = (0 if shared else len(shard.vocab)) + _projected(model)
        total += rows * model.table_width * DTYPE_BYTES[dtype]
    return total


def layer_bytes(model: ModelSpec, dtype: DType, shard: Shard | None = None) -> int:
    """One layer's matrices."""
    shard = shard or _whole(model)
    queries, keys = len(shard.heads) * model.head_dim, len(shard.kv_heads) * model.head_dim
    hidden, mlp = model.hidden_size, len(shard.mlp)
    return (
        _matrix_bytes(model, dtype, queries + 2 * keys + (1 + model.gated_mlp) * mlp, hidden)
        + _matrix_bytes(model, dtype, hidden, queries)
        + _matrix_bytes(model, dtype, hidden, mlp)
    )


def head_bytes(model: ModelSpec, dtype: DType, shard: Shard | None = None) -> int:
    """What the last stage reads to score the vocabulary."""
    rows, width = len((shard or _whole(model)).vocab), model.table_width
    projection = _projected(model) * width * DTYPE_BYTES[dtype]
    if model.quantization and model.quantization.head:
        return projection + _matrix_bytes(model, dtype, rows, width)
    return projection + rows * width * DTYPE_BYTES[dtype]


def kv_token_bytes(model: ModelSpec, dtype: DType, shard: Shard | None = None) -> int:
    """The pool's room for one token in every cache group."""
    shard, groups = shard or _whole(model), model.cache_groups
    pages = len(groups) * layers_in_a_block(groups, shard.layers) * len(shard.kv_heads)
    return pages * groups[0].spec.token_bytes(dtype)


def _matrix_bytes(model: ModelSpec, dtype: DType, outputs: int, inputs: int) -> int:
    if (scheme := model.quantization) is None:
        return outputs * inputs * DTYPE_BYTES[dtype]
    return outputs * (inputs * scheme.bits // 8 + scheme.groups(inputs) * _GROUP_BYTES)


def _projected(model: ModelSpec) -> int:
    return model.hidden_size if model.embedding_size else 0


def _whole(model: ModelSpec) -> Shard:
    return shard_of(model, Layout(), 0)
