"""Steps to time, and the least bytes and FLOPs that any back end needs for them."""

from dataclasses import dataclass

import msgspec
import numpy as np

from splitserve.config.model import DTYPE_BYTES, DType
from splitserve.models.footprint import head_bytes, kv_token_bytes, layers_bytes
from splitserve.models.layers.base import TPShard
from splitserve.models.layers.experts import ExpertsSpec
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

    def size_bytes(self, model: ModelSpec, dtype: DType, expert_reads: float | None = None) -> int:
        kv_bytes = self.sequences * self.length * kv_token_bytes(model, dtype)
        return weight_bytes(model, dtype, expert_reads) + kv_bytes

    def flops(self, model: ModelSpec) -> int:
        pairs = sum(range(self.length - self.tokens + 1, self.length + 1))
        whole = TPShard(model.hidden_size)
        parts = [part.flops(whole) for layer in model.layers for part in (layer.mixer, layer.ffn)]
        each = sum(self.tokens * (part.token + part.kv) + pairs * part.pair for part in parts)
        each += model.embedding.flops(whole).token
        # Rows that sample no token need only their K and V from the last layer.
        mixer, ffn = parts[-2:]
        skipped = (self.tokens - 1) * (mixer.token + ffn.token) + (pairs - self.length) * mixer.pair
        return self.sequences * (each - skipped)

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


def expert_layers(model: ModelSpec) -> int:
    return sum(isinstance(layer.ffn, ExpertsSpec) for layer in model.layers)


def weight_bytes(model: ModelSpec, dtype: DType, expert_reads: float | None = None) -> int:
    """Of the matrices that a step reads, unquantised.

    `expert_reads` counts the experts in use in all layers. By default they are those of one token.
    """
    plain = msgspec.structs.replace(model, quantization=None)
    whole = layers_bytes(plain, dtype) + head_bytes(plain, dtype)
    if (experts := model.experts) is None:
        return whole
    layers, routing = expert_layers(model), experts.routing
    reads = layers * routing.top_k if expert_reads is None else expert_reads
    each = 3 * model.hidden_size * experts.size * DTYPE_BYTES[dtype]
    return whole - round((layers * routing.count - reads) * each)
