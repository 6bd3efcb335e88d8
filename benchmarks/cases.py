"""Steps to time, and the least bytes and FLOPs that any back end needs for them."""

from dataclasses import dataclass

import numpy as np

from splitserve.config.model import DTYPE_BYTES, DType
from splitserve.models.spec import ModelSpec
from splitserve.protocol.request import Sampling
from splitserve.protocol.step import Chunk, SamplingMetadata

BLOCK_SIZE = 16
SAMPLING = Sampling(temperature=0.8, top_p=0.9)


@dataclass(frozen=True)
class StepCase:
    """A step in which each of `sequences` computes its last `tokens` of `length`."""

    name: str
    sequences: int
    tokens: int
    length: int

    @property
    def blocks_each(self) -> int:
        return -(-self.length // BLOCK_SIZE)

    def size_bytes(self, model: ModelSpec, dtype: DType) -> int:
        kv_each = self.length * model.num_layers * model.num_kv_heads * 2 * model.head_dim
        return weight_bytes(model, dtype) + self.sequences * kv_each * DTYPE_BYTES[dtype]

    def flops(self, model: ModelSpec) -> int:
        pairs = sum(range(self.length - self.tokens + 1, self.length + 1))
        attention = pairs * model.num_layers * model.num_heads * 2 * model.head_dim
        each = self.tokens * _layer_weights(model) + attention + _head_weights(model)
        # Rows that sample no token need only their K and V from the last layer.
        kv_weights = 2 * model.num_kv_heads * model.head_dim * model.hidden_size
        skipped = (self.tokens - 1) * (_layer_weights(model) // model.num_layers - kv_weights)
        skipped += (pairs - self.length) * model.num_heads * 2 * model.head_dim
        return 2 * self.sequences * (each - skipped)

    def chunks(self, vocab_size: int, random: np.random.Generator) -> list[Chunk]:
        tables = random.permutation(self.sequences * self.blocks_each)
        return [
            Chunk(
                sequence=index,
                start=self.length - self.tokens,
                token_ids=random.integers(vocab_size, size=self.tokens).tolist(),
                block_tables=[table.tolist()],
                samples=[SamplingMetadata(SAMPLING, self.length, self.length, [])],
            )
            for index, table in enumerate(tables.reshape(self.sequences, -1))
        ]


def weight_bytes(model: ModelSpec, dtype: DType) -> int:
    """Of the matrices that every step reads whole."""
    return (_layer_weights(model) + _head_weights(model)) * DTYPE_BYTES[dtype]


def _layer_weights(model: ModelSpec) -> int:
    attention = 2 * (model.num_heads + model.num_kv_heads) * model.head_dim
    mlp = (3 if model.gated_mlp else 2) * model.mlp_size
    return model.num_layers * model.hidden_size * (attention + mlp)


def _head_weights(model: ModelSpec) -> int:
    return model.vocab_size * model.hidden_size
