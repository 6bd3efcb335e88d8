"""What each layer keeps in the KV cache, and which layers share a block table.

Layers with the same kind of cache form a group. All groups take their blocks from one pool, so they
are cut to about the same number of layers. A block holds a page for each of its group's layers and
KV heads. The groups depend on the model alone, so that KV can move between any two layouts.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from splitserve.config.model import DTYPE_BYTES, DType

# A group with fewer layers than the largest leaves part of each of its blocks unused.
_MAX_PADDING = 1 / 8


class KVCacheSpec(msgspec.Struct, frozen=True, kw_only=True):
    """The keys and values of an attention layer. TP ranks split them by KV head."""

    head_dim: int
    window: int | None = None  # the positions that a token sees, its own among them; None: all

    @property
    def token_values(self) -> int:
        """For one KV head. A page holds this many for each token of a block."""
        return 2 * self.head_dim

    def token_bytes(self, dtype: DType) -> int:
        return self.token_values * DTYPE_BYTES[dtype]

    def first_visible(self, position: int) -> int:
        """The earliest position that a token at `position` attends to."""
        return max(0, position - self.window + 1) if self.window else 0


class CacheGroup(NamedTuple):
    spec: KVCacheSpec
    layers: tuple[int, ...]  # in order

    def within(self, layers: range) -> range:
        """Which of its layers a pipeline stage holds, as indices into `self.layers`."""
        return range(bisect_left(self.layers, layers.start), bisect_left(self.layers, layers.stop))


class CacheSlot(NamedTuple):
    """Where a rank keeps one layer's KV."""

    group: int  # whose block table it reads
    layer: int  # within a block


def group_layers(specs: Sequence[KVCacheSpec]) -> tuple[CacheGroup, ...]:
    """`specs` has one for each layer. Groups with no window come first."""
    kinds: dict[KVCacheSpec, list[int]] = defaultdict(list)
    for layer, spec in sorted(enumerate(specs), key=lambda each: each[1].window is not None):
        kinds[spec].append(layer)
    counts = [len(layers) for layers in kinds.values()]
    size = next(
        size
        for size in range(min(counts), 0, -1)
        if sum(-count % size for count in counts) <= _MAX_PADDING * len(specs)
    )
    groups = []
    for spec, layers in kinds.items():
        parts = -(-len(layers) // size)
        # Interleaved, so that a pipeline stage has about as many layers of each.
        groups += [CacheGroup(spec, tuple(layers[part::parts])) for part in range(parts)]
    return tuple(groups)


def cache_slots(groups: Sequence[CacheGroup], layers: range) -> dict[int, CacheSlot]:
    """For each layer of a pipeline stage."""
    return {
        group.layers[member]: CacheSlot(number, index)
        for number, group in enumerate(groups)
        for index, member in enumerate(group.within(layers))
    }


def layers_in_a_block(groups: Sequence[CacheGroup], layers: range) -> int:
    return max(len(group.within(layers)) for group in groups)
