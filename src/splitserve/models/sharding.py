"""Which part of a model each rank holds, and how KV maps from one layout onto another."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from operator import floordiv
from typing import NamedTuple

from splitserve.config.parallel import Layout
from splitserve.errors import ConfigError
from splitserve.models.cache_groups import (
    MAX_PADDING,
    CacheGroup,
    CacheSpec,
    KVCacheSpec,
    RankCache,
    count_groups,
)
from splitserve.models.layers.base import TPShard, split_evenly
from splitserve.models.layers.delta_rule import DeltaRuleSpec
from splitserve.models.layers.experts import ExpertsSpec
from splitserve.models.layers.layer import MixerSpec
from splitserve.models.spec import ModelSpec


@dataclass(frozen=True)
class Shard:
    """One rank's part of the model, in the whole model's indices."""

    layout: Layout
    rank: int
    layers: range
    tp: TPShard  # each part of a layer splits itself by this
    cache: RankCache
    vocab: range

    @property
    def stage(self) -> int:
        return self.rank // self.layout.stage_size

    @property
    def is_first_stage(self) -> bool:
        return self.stage == 0

    @property
    def is_last_stage(self) -> bool:
        return self.stage == self.layout.pp - 1

    @property
    def samples(self) -> bool:
        """Whether this is the rank that gathers its group's logits and picks tokens."""
        return self.is_last_stage and self.tp.rank == 0


class Rectangle(NamedTuple):
    """Some (layers x KV heads) of one of a rank's cache groups, in the indices of its blocks."""

    shard: Shard
    group: int
    layers: range
    heads: range


class Overlap(NamedTuple):
    source: Rectangle
    target: Rectangle


def check_layout(model: ModelSpec, layout: Layout) -> None:
    if layout.tp > model.num_heads:
        narrowest = min((layer.mixer for layer in model.layers), key=lambda each: each.num_heads)
        kind = "linear-attention key" if isinstance(narrowest, DeltaRuleSpec) else "attention"
        raise ConfigError(
            f"tensor parallel size {layout.tp} needs {layout.tp} {kind} heads, and the model "
            f"has {model.num_heads}; use at most {model.num_heads}"
        )
    if layout.pp > model.num_layers:
        raise ConfigError(
            f"pipeline parallel size {layout.pp} needs {layout.pp} layers, and the model "
            f"has {model.num_layers}; use at most {model.num_layers}"
        )
    if layout.pp > model.max_stages:
        raise ConfigError(
            f"pipeline parallel size {layout.pp} is too large, since this model's layers from "
            f"{model.max_stages - 1} on share KV and need one stage; use at most {model.max_stages}"
        )
    if model.draft:
        try:
            check_layout(model.draft, Layout(layout.tp))
        except ConfigError as error:
            raise ConfigError(f"for the draft model, {error}") from None
    if experts := model.experts:
        _check_expert_ranks(experts, layout)
    elif layout.expert_parallel:
        raise ConfigError("this model has no experts; leave out --enable-expert-parallel")
    elif layout.dp > 1:
        raise ConfigError(
            f"this model has no experts, so data parallel size {layout.dp} means {layout.dp} "
            f"instances, and this command starts one; run it {layout.dp} times instead"
        )


def _check_expert_ranks(experts: ExpertsSpec, layout: Layout) -> None:
    ranks, count = layout.stage_size, experts.routing.count
    share = f"TP {layout.tp} x DP {layout.dp} shares the experts between {ranks} ranks"
    if layout.expert_parallel and ranks > count:
        other = ", or leave out --enable-expert-parallel" if ranks <= experts.size else ""
        raise ConfigError(
            f"{share}, and a layer has {count} experts; keep TP x DP at most {count}{other}"
        )
    if not layout.expert_parallel and ranks > experts.size:
        other = ", or use --enable-expert-parallel" if ranks <= count else ""
        raise ConfigError(
            f"{share}, and an expert has {experts.size} columns; keep TP x DP at most "
            f"{experts.size}{other}"
        )


def can_split(model: ModelSpec, layout: Layout) -> bool:
    try:
        check_layout(model, layout)
    except ConfigError:
        return False
    return True


def shard_of(model: ModelSpec, layout: Layout, rank: int) -> Shard:
    stage, place = divmod(rank, layout.stage_size)
    dp_rank, tp_rank = divmod(place, layout.tp)
    tp = TPShard(
        model.hidden_size, layout.tp, tp_rank, None, layout.dp, dp_rank, layout.expert_parallel
    )
    cache = _rank_caches(model, Layout(layout.tp, layout.pp))[stage * layout.tp + tp_rank]
    return Shard(
        layout=layout,
        rank=rank,
        layers=_stages(model, layout.pp)[stage],
        tp=tp,
        cache=cache._replace(dp=layout.dp, dp_rank=dp_rank),
        vocab=tp.split_columns(model.vocab_size),
    )


def draft_shard(model: ModelSpec, shard: Shard) -> Shard | None:
    """The rank's part of the draft model, which each TP group of the last stage holds whole.

    It sees all of the rank's cache groups, with its own layers numbered from 0.
    """
    if model.draft is None or not shard.is_last_stage:
        return None
    groups = tuple(
        group._replace(layers=tuple(layer - model.num_layers for layer in group.layers))
        for group in shard.cache.groups
    )
    own = shard_of(model.draft, Layout(shard.layout.tp), shard.tp.rank)
    return replace(own, cache=shard.cache._replace(groups=groups))


def reshard(model: ModelSpec, source: Layout, target: Layout, target_rank: int) -> list[Overlap]:
    """The copies that fill one target rank's KV, each page once from each data-parallel group."""
    mine = shard_of(model, target, target_rank)
    sources = [shard_of(model, source, rank) for rank in range(source.size)]
    overlaps = []
    found: dict[tuple[int, int], set[int]] = defaultdict(set)  # heads, by group and first layer
    for (number, group), first in product(enumerate(mine.cache.groups), sources[:: source.tp]):
        for other, their_group in enumerate(first.cache.groups):
            # Each group is a run of the layers of its kind, so these are neighbours in both.
            layers = sorted(set(group.layers) & set(their_group.layers))
            # Source ranks may replicate a head. One supplies it, and our ranks start at different
            # ones, so that their pulls of a latent cache use as many links as they can.
            ranks, turn = sources[first.rank : first.rank + source.tp], mine.tp.rank % source.tp
            for theirs in ranks[turn:] + ranks[:turn] if layers else ():
                held, key = theirs.cache.groups[other].heads, (theirs.tp.dp_rank, layers[0])
                if new := [head for head in group.heads if head in held and head not in found[key]]:
                    found[key].update(new)
                    heads = range(new[0], new[-1] + 1)
                    there = _rectangle(theirs, other, layers, heads)
                    overlaps.append(Overlap(there, _rectangle(mine, number, layers, heads)))
    return overlaps


def _rectangle(shard: Shard, number: int, layers: list[int], heads: range) -> Rectangle:
    group = shard.cache.groups[number]
    layer, head = group.layers.index(layers[0]), heads.start - group.heads.start
    own_layers, own_heads = range(layer, layer + len(layers)), range(head, head + len(heads))
    return Rectangle(shard, number, own_layers, own_heads)


def _stages(model: ModelSpec, pp: int) -> list[range]:
    """Even parts, unless that would part layers that share KV. The last stage then takes more."""
    even = [split_evenly(model.num_layers, pp, stage) for stage in range(pp)]
    if even[-1].start <= (last_cut := model.max_stages - 1):
        return even
    others = [split_evenly(last_cut, pp - 1, stage) for stage in range(pp - 1)]
    return [*others, range(last_cut, model.num_layers)]


def _order(spec: CacheSpec) -> tuple[bool, bool, int]:
    """Every position, then windows, and then states."""
    return not spec.keeps_every_position, spec.window is None, spec.window or 0


@lru_cache(64)
def _rank_caches(model: ModelSpec, layout: Layout) -> list[RankCache]:
    tps = [TPShard(model.hidden_size, layout.tp, rank) for rank in range(layout.tp)]
    ranks = [groups for stage in _stages(model, layout.pp) for groups in _cut(model, stage, tps)]
    specs = [tuple(group.spec for group in groups) for groups in ranks]
    # Routers index the first group's blocks, so it keeps every position if any group does.
    partitions = tuple(sorted(dict.fromkeys(specs), key=lambda each: _order(each[0])[:2]))
    numbers = map(partitions.index, specs)
    return [RankCache(groups, n, partitions) for groups, n in zip(ranks, numbers, strict=True)]


def _cut(model: ModelSpec, stage: range, tps: list[TPShard]) -> list[tuple[CacheGroup, ...]]:
    """A stage's groups, as each of its ranks holds them."""
    whole, kinds = TPShard(model.hidden_size), defaultdict(list)
    held_mixers = {index: model.layers[index].mixer for index in stage}
    if model.draft and stage.stop == model.num_layers:
        held_mixers |= enumerate((layer.mixer for layer in model.draft.layers), stage.stop)
    for layer, mixer in sorted(held_mixers.items(), key=lambda each: _order(each[1].cache)):
        if mixer.kv_from is None:
            kinds[mixer.cache, mixer.num_heads, mixer.kv_heads(whole), layer in stage].append(layer)
    mixers = [held_mixers[layers[0]] for layers in kinds.values()]
    counts, head_parts = _count_parts(mixers, list(map(len, kinds.values())), tps)
    ranks: list[list[CacheGroup]] = [[] for _ in tps]
    for mixer, layers, count, parts in zip(mixers, kinds.values(), counts, head_parts, strict=True):
        for run, part, tp in product(range(count), range(parts), tps):
            own = tuple(layers[index] for index in split_evenly(len(layers), count, run))
            held = mixer.kv_heads(tp)
            heads = held[part * len(held) // parts : (part + 1) * len(held) // parts]
            ranks[tp.rank].append(CacheGroup(mixer.cache, own, heads))
    return list(map(tuple, ranks))


def _count_parts(
    mixers: list[MixerSpec], layers: list[int], tps: list[TPShard]
) -> tuple[list[int], list[int]]:
    """For each kind of layer, how many runs to cut its layers into, and how many its heads."""
    # Only the ratios of these matter, and no dtype changes them.
    sizes = [len(mixer.kv_heads(tps[0])) * mixer.cache.token_bytes("bfloat16") for mixer in mixers]
    counts, padding = count_groups(layers, sizes)
    parts = [
        math.gcd(size // math.gcd(*sizes), *(len(mixer.kv_heads(tp)) for tp in tps))
        if isinstance(mixer.cache, KVCacheSpec)
        else 1
        for mixer, size in zip(mixers, sizes, strict=True)
    ]
    finer, less = count_groups(layers, list(map(floordiv, sizes, parts)))
    return (finer, parts) if padding > max(less, MAX_PADDING) else (counts, [1] * len(mixers))
