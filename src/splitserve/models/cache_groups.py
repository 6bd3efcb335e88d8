"""What each layer keeps in the KV cache, and which layers share a block table.

A pipeline stage's layers with the same kind of cache form groups, each with its own page size and
heads. A block holds a page for each of one group's layers and KV heads. Groups are cut to about
the same number of bytes, so that any block of the stage can serve any of them. Where whole layers
can't do that, a wide layer's heads are cut between groups too.

Stages with like groups read the same block tables, and are one *partition* of the pool. With `n`
partitions, block `b` is in partition `b % n`, at place `b // n` in its ranks' memory.

Each of `dp` data-parallel groups has all of that to itself. Block `b` of the instance is then in
group `b % dp`, which knows it as block `b // dp`.

A quantised page has a byte for each value, and after them two bfloat16 scales for each token: for
its key and its value, or for its latent vector and its rotary key. The room for scales grows with
the head, so that pages of unlike heads keep their ratio and still fill the same blocks.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from splitserve.config.model import DTYPE_BYTES, DType, KVQuantization

# A group that is smaller than the largest leaves part of each of its blocks unused.
MAX_PADDING = 1 / 12
STATE_BLOCK_MULTIPLE = 4
SCALE_BYTES = 4  # of a token's two scales
_VALUES_PER_SCALE_ROOM = 128


class CacheSpec(msgspec.Struct, frozen=True, kw_only=True):
    window: int | None = None  # the positions that a token sees, its own among them; None: all
    quantization: KVQuantization | None = None  # None: values are in the model's dtype

    @property
    def token_values(self) -> int:
        """For one head. A page holds this many for each token of a block."""
        raise NotImplementedError

    @property
    def keeps_every_position(self) -> bool:
        return self.window is None

    def token_bytes(self, dtype: DType) -> int:
        values = self.token_values
        if not self.quantization:
            return values * DTYPE_BYTES[dtype]
        return values + -values % SCALE_BYTES + SCALE_BYTES * -(-values // _VALUES_PER_SCALE_ROOM)

    def first_visible(self, position: int) -> int:
        """The earliest position that a token at `position` attends to."""
        return max(0, position - self.window + 1) if self.window else 0


class KVCacheSpec(CacheSpec, frozen=True, kw_only=True):
    """The keys and values of an attention layer. TP ranks split them by KV head."""

    head_dim: int

    @property
    def token_values(self) -> int:
        return 2 * self.head_dim


class LatentCacheSpec(CacheSpec, frozen=True, kw_only=True):
    """A latent vector and a rotary key for each position: one head, which every TP rank holds."""

    rank: int
    rope_dim: int

    @property
    def token_values(self) -> int:
        return self.rank + self.rope_dim


class StateCacheSpec(CacheSpec, frozen=True, kw_only=True):
    """A recurrent state, of the same size at any position. TP ranks split it by key head.

    A key head's state is `rows` rows of `value_dim` float32 numbers: room for a matrix for each of
    its value heads, and for the convolution's last inputs. They fill its pages in the order of the
    block table, which therefore has `blocks` entries whatever the sequence's length. A state is
    never quantised: `quantization` only sizes its pages to share blocks with quantised KV.
    """

    key_dim: int
    value_dim: int
    value_heads: int  # that share one key head
    conv_size: int

    @property
    def token_values(self) -> int:
        """A unit of room only. At published shapes, its layers then fill the same blocks as KV."""
        return self.value_dim if self.quantization else self.value_dim // 2

    @property
    def keeps_every_position(self) -> bool:
        return False

    @property
    def channels(self) -> int:
        """Of the convolution: the query's, the key's, and the values'."""
        return 2 * self.key_dim + self.value_heads * self.value_dim

    @property
    def rows(self) -> int:
        inputs = (self.conv_size - 1) * self.channels
        return self.value_heads * self.key_dim + -(-inputs // self.value_dim)

    def page_rows(self, block_size: int, dtype: DType) -> int:
        """At least one, if the block size is a multiple of `STATE_BLOCK_MULTIPLE`."""
        return block_size * self.token_bytes(dtype) // (4 * self.value_dim)

    def blocks(self, block_size: int, dtype: DType) -> int:
        return -(-self.rows // self.page_rows(block_size, dtype))


# For each partition, the spec of each of its groups. A sequence's block tables are in this order.
Partitions = Sequence[Sequence[CacheSpec]]


class CacheGroup(NamedTuple):
    """As one rank holds it."""

    spec: CacheSpec
    layers: tuple[int, ...]  # in order
    heads: range  # KV heads, in the whole model's indices

    def layer_bytes(self, dtype: DType) -> int:
        """For one token."""
        return len(self.heads) * self.spec.token_bytes(dtype)


class CacheSlot(NamedTuple):
    """Where a rank keeps one layer's KV."""

    group: int  # whose block table it reads
    layer: int  # within a block
    # Its KV heads are spread evenly, and in order, over this many groups from `group` on.
    groups: int = 1


class RankCache(NamedTuple):
    """One rank's part of an instance's KV cache."""

    groups: tuple[CacheGroup, ...]
    partition: int
    partitions: Partitions
    dp: int = 1
    dp_rank: int = 0

    @property
    def slots(self) -> dict[int, CacheSlot]:
        slots: dict[int, CacheSlot] = {}
        for number, group in enumerate(self.groups):
            for index, layer in enumerate(group.layers):
                first = slots[layer].group if layer in slots else number
                slots[layer] = CacheSlot(first, index, number - first + 1)
        return slots

    def block_token_bytes(self, dtype: DType) -> int:
        """A block's room for one token. It divides into whole layers of every group."""
        unit = math.lcm(*(group.layer_bytes(dtype) for group in self.groups))
        largest = max(len(group.layers) * group.layer_bytes(dtype) for group in self.groups)
        return largest + -largest % unit

    @property
    def stride(self) -> int:
        """Between the numbers of two blocks that are neighbours in its memory."""
        return len(self.partitions) * self.dp

    def holds(self, tables: list[list[int]]) -> bool:
        """Whether these tables of one sequence have blocks, in its data-parallel group."""
        block = max(max(table, default=-1) for table in tables)
        return block >= 0 and block % self.dp == self.dp_rank

    def own_tables(self, tables: list[list[int]]) -> list[list[int]]:
        """Its groups' among an instance's tables, as places in its memory."""
        first, count = sum(map(len, self.partitions[: self.partition])), self.stride
        return [[block // count for block in table] for table in tables[first:][: len(self.groups)]]

    def own_copies(self, copies: list[tuple[int, int]]) -> list[tuple[int, int]]:
        count, own = self.stride, self.partition * self.dp + self.dp_rank
        return [(a // count, b // count) for a, b in copies if a % count == own]


def count_groups(layers: Sequence[int], layer_sizes: Sequence[int]) -> tuple[list[int], float]:
    """How many groups to cut each kind of layer into: as few as waste little of any kind's blocks.

    Also gives the largest waste, as a share of what that kind needs.
    """
    sizes = [count * size for count, size in zip(layers, layer_sizes, strict=True)]
    unit = math.lcm(*layer_sizes)
    for block in range(min(sizes) + -min(sizes) % unit, 0, -unit):
        if (padding := max(-size % block / size for size in sizes)) <= MAX_PADDING:
            break
    return [-(-size // block) for size in sizes], padding
