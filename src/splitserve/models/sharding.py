"""Which part of a model each rank holds, and how KV maps from one layout onto another."""

from dataclasses import dataclass
from itertools import product

from splitserve.config.parallel import Layout
from splitserve.errors import ConfigError
from splitserve.models.layers.base import TPShard, split_evenly
from splitserve.models.spec import ModelSpec


@dataclass(frozen=True)
class Shard:
    """One rank's part of the model, in the whole model's indices."""

    layout: Layout
    rank: int
    layers: range
    tp: TPShard  # each part of a layer splits itself by this
    kv_heads: range  # in the rank's KV pool
    vocab: range

    @property
    def stage(self) -> int:
        return self.rank // self.layout.tp

    @property
    def is_first_stage(self) -> bool:
        return self.stage == 0

    @property
    def is_last_stage(self) -> bool:
        return self.stage == self.layout.pp - 1

    @property
    def samples(self) -> bool:
        """Whether this is the rank that gathers the logits and picks tokens."""
        return self.is_last_stage and self.tp.rank == 0


@dataclass(frozen=True)
class Overlap:
    """A rectangle of (layers x KV heads) to copy, in the indices of each side's blocks."""

    group: int
    source_rank: int
    source_layers: range
    source_heads: range
    target_layers: range
    target_heads: range


def check_layout(model: ModelSpec, layout: Layout) -> None:
    if layout.tp > model.num_heads:
        raise ConfigError(
            f"tensor parallel size {layout.tp} needs {layout.tp} attention heads, and the model "
            f"has {model.num_heads}; use at most {model.num_heads}"
        )
    if layout.pp > model.num_layers:
        raise ConfigError(
            f"pipeline parallel size {layout.pp} needs {layout.pp} layers, and the model "
            f"has {model.num_layers}; use at most {model.num_layers}"
        )


def shard_of(model: ModelSpec, layout: Layout, rank: int) -> Shard:
    stage, tp_rank = divmod(rank, layout.tp)
    tp = TPShard(model.hidden_size, layout.tp, tp_rank)
    return Shard(
        layout=layout,
        rank=rank,
        layers=split_evenly(model.num_layers, layout.pp, stage),
        tp=tp,
        kv_heads=model.layers[0].mixer.kv_heads(tp),
        vocab=tp.split_columns(model.vocab_size),
    )


def reshard(model: ModelSpec, source: Layout, target: Layout, target_rank: int) -> list[Overlap]:
    """The copies that fill one target rank's KV, each page exactly once."""
    mine = shard_of(model, target, target_rank)
    overlaps = []
    for (number, group), stage in product(enumerate(model.cache_groups), range(source.pp)):
        my_layers = group.within(mine.layers)
        # Source ranks may replicate a head; the first that holds it supplies it.
        missing = mine.kv_heads
        for tp_rank in range(source.tp):
            theirs = shard_of(model, source, stage * source.tp + tp_rank)
            their_layers = group.within(theirs.layers)
            layers = _intersect(my_layers, their_layers)
            heads = _intersect(missing, theirs.kv_heads)
            if layers and heads:
                missing = range(heads.stop, missing.stop)
                overlaps.append(
                    Overlap(
                        group=number,
                        source_rank=theirs.rank,
                        source_layers=_relative(layers, their_layers),
                        source_heads=_relative(heads, theirs.kv_heads),
                        target_layers=_relative(layers, my_layers),
                        target_heads=_relative(heads, mine.kv_heads),
                    )
                )
    return overlaps


def _intersect(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def _relative(part: range, whole: range) -> range:
    return range(part.start - whole.start, part.stop - whole.start)
