"""Steps to time, and the least bytes and FLOPs that any back end needs for them."""

from dataclasses import dataclass

import msgspec
import numpy as np

from splitserve.config.model import DType
from splitserve.models.cache_groups import CacheSpec, StateCacheSpec
from splitserve.models.footprint import head_bytes, head_cache_bytes, layers_bytes, routed_bytes
from splitserve.models.layers.base import TPShard
from splitserve.models.layers.experts import ExpertsSpec
from splitserve.models.layers.latent_attention import LatentAttentionSpec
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

    def table_length(self, cache: CacheSpec, dtype: DType) -> int:
        if isinstance(cache, StateCacheSpec):
            return cache.blocks(BLOCK_SIZE, dtype)
        return self.blocks_each

    def size_bytes(self, model: ModelSpec, dtype: DType, expert_reads: float | None = None) -> int:
        """A layer that shares KV reads it again. A state counts once, though it is also written."""
        whole, mixers = TPShard(model.hidden_size), (layer.mixer for layer in model.layers)
        each = sum(
            len(mixer.kv_heads(whole)) * head_cache_bytes(mixer.cache, dtype, self.length)
            for mixer in mixers
        )
        return weight_bytes(model, dtype, expert_reads) + round(self.sequences * each)

    def flops(self, model: ModelSpec) -> int:
        """After the last write to the cache, only the row that samples a token is needed."""
        whole = TPShard(model.hidden_size)
        last = max(n for n, layer in enumerate(model.layers) if layer.mixer.kv_from is None)
        each = model.embedding.flops(whole).token
        for index, layer in enumerate(model.layers):
            rows, mixer = self.tokens if index < last else 1, layer.mixer
            parts = [p.flops(whole) for p in (mixer, layer.ffn, layer.per_layer_input) if p]
            positions, pair = range(self.length - rows, self.length), parts[0].pair
            if isinstance(mixer, LatentAttentionSpec) and rows == self.length > 1:
                # Forming every key and value then costs no more than staying in the latent space.
                pair = 2 * mixer.num_heads * (mixer.key_dim + mixer.rope_dim + mixer.value_dim)
            each += sum(rows * part.token + self.tokens * part.kv for part in parts)
            each += pair * sum(at + 1 - mixer.cache.first_visible(at) for at in positions)
        return self.sequences * each

    def chunks(
        self, vocab_size: int, tables: list[list[list[int]]], random: np.random.Generator
    ) -> list[Chunk]:
        """`tables` has each sequence's block tables."""
        return [
            Chunk(
                sequence=index,
                start=self.length - self.tokens,
                token_ids=random.integers(vocab_size, size=self.tokens).tolist(),
                block_tables=own,
                samples=[SamplingMetadata(SAMPLING, self.length, self.length, [])],
                is_prefill=self.tokens > 1,
            )
            for index, own in enumerate(tables)
        ]


def expert_layers(model: ModelSpec) -> int:
    return sum(isinstance(layer.ffn, ExpertsSpec) for layer in model.layers)


def weight_bytes(model: ModelSpec, dtype: DType, expert_reads: float | None = None) -> int:
    """Of the matrices that a step reads, unquantised unless in blocks. Lookup tables are left out.

    `expert_reads` counts the experts in use in all layers. By default they are those of one token.
    """
    plain = msgspec.structs.replace(model, quantization=None)
    whole = layers_bytes(plain, dtype) + head_bytes(plain, dtype)
    if (experts := model.experts) is None:
        return whole
    layers, routing = expert_layers(model), experts.routing
    reads = layers * routing.top_k if expert_reads is None else expert_reads
    each = routed_bytes(plain, dtype) / (layers * routing.count)
    return whole - round((layers * routing.count - reads) * each)
