"""How much of attention's work sliding windows save, for the cost models."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from splitserve.models.cache_groups import StateCacheSpec
from splitserve.models.layers.base import TPShard
from splitserve.models.layers.layer import LayerSpec, MixerSpec


class Window(NamedTuple):
    """The layers that have one size of window, as shares of all the layers' attention."""

    size: int
    read_share: float  # of the values that are read for a position
    pair_share: float  # of the FLOPs for a token and a position


Windows = tuple[Window, ...]  # the smallest first


def position_values(mixer: MixerSpec, tp: TPShard) -> int:
    """That a rank reads for each position, once for all its heads. Shared KV is read again."""
    cache = mixer.cache
    return 0 if isinstance(cache, StateCacheSpec) else len(mixer.kv_heads(tp)) * cache.token_values


def windows_of(layers: Iterable[LayerSpec], tp: TPShard) -> Windows:
    reads, pairs = Counter[int | None](), Counter[int | None]()
    for mixer, count in Counter(layer.mixer for layer in layers).items():
        reads[mixer.cache.window] += count * position_values(mixer, tp)
        pairs[mixer.cache.window] += count * mixer.flops(tp).pair
    return tuple(
        Window(size, reads[size] / reads.total(), pairs[size] / pairs.total())
        for size in sorted(filter(None, reads))
    )


def positions_read(windows: Windows, chunks: float, context: float) -> float:
    """Of the `context` of so many chunks, a mean over the layers.

    The chunks are taken to be alike. If only some pass a window, they read less than this.
    """
    if not windows:
        return context
    return context - sum([w.read_share * max(0.0, context - chunks * w.size) for w in windows])


def pairs_attended(windows: Windows, tokens: float, pairs: float) -> float:
    """Likewise, of the pairs of so many tokens and the positions up to each."""
    if not windows:
        return pairs
    return pairs - sum([w.pair_share * max(0.0, pairs - tokens * w.size) for w in windows])
