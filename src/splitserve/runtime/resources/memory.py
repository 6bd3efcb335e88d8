"""Fitting KV pools, swap and tiers into each machine's host memory, for all of its ranks together.

Pages are committed as they are first written, so a pool that is too large starts well and gets the
server killed later. Everything is therefore counted at its fullest.

What can't shrink is held against the limit, so a refusal does not depend on what else is running.
Default pools and swap then share what is free, so that they leave other programs their memory.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from splitserve.errors import ConfigError
from splitserve.models import footprint
from splitserve.models.sharding import Shard, reshard, shard_of
from splitserve.models.spec import Quantization
from splitserve.protocol.launch import InstanceConfig
from splitserve.runtime.resources.cgroups import MemoryLimits
from splitserve.runtime.resources.tiers import default_ram_bytes, with_ram
from splitserve.worker.kv.handshake import SPARE_BLOCKS

FEWEST_USEFUL_TOKENS = 512
_MOST_BLOCKS = 1 << 32  # that a refusal might suggest

# Resident sizes, measured on x86-64 and rounded up. The front end's includes checking a grammar.
_FRONT_END_BYTES = 160 << 20
_TOKENIZER_BYTES_PER_TOKEN = 1536
_SUPERVISOR_BYTES = 64 << 20  # also what a front end that is already large may still grow by
_NATIVE_RANK_BYTES = 48 << 20
_TORCH_RANK_BYTES = 256 << 20
_KERNEL_SHARE = 1 / 32  # page tables, socket buffers and the code that processes share
# Address space that a rank reserves and hardly touches: libraries, stacks and malloc's arenas.
_NATIVE_RESERVED_BYTES = 768 << 20
_TORCH_RESERVED_BYTES = 1536 << 20
_SMALLER_WEIGHTS = {
    "use --quantization int8": Quantization(method="int8", bits=8),
    "use a 4-bit checkpoint": Quantization(method="gptq", bits=4, group_size=128),
}


class HostRank(NamedTuple):
    instance: InstanceConfig
    rank: int

    @property
    def shard(self) -> Shard:
        return shard_of(self.instance.model.spec, self.instance.layout, self.rank)

    @property
    def block_bytes(self) -> int:
        each = self.instance
        return each.cache.block_size * footprint.kv_token_bytes(
            each.model.spec, each.dtype, self.shard
        )

    @property
    def pool_bytes(self) -> int:
        """A GPU's pool takes no host memory."""
        blocks = self.instance.cache.num_blocks
        is_on_host = blocks and self.instance.device == "cpu"
        return ((blocks or 0) + SPARE_BLOCKS) * self.block_bytes if is_on_host else 0

    @property
    def swap_bytes(self) -> int:
        return self.instance.cache.swap_blocks * self.block_bytes

    @property
    def tier_bytes(self) -> int:
        cache, ranks = self.instance.cache, self.instance.layout.size
        blocks = cache.ram_blocks + cache.staging_blocks
        return blocks * self.block_bytes + cache.kv_store.lent_bytes // ranks

    @property
    def weight_bytes(self) -> int:
        each = self.instance
        size_bytes = footprint.weight_bytes(each.model.spec, each.dtype, self.shard)
        return size_bytes if each.device == "cpu" else 0

    @property
    def working_bytes(self) -> int:
        """The process, and the float32 rows of its largest step."""
        each, model, shard = self.instance, self.instance.model.spec, self.shard
        process_bytes = _NATIVE_RANK_BYTES if each.backend == "native" else _TORCH_RANK_BYTES
        if each.device != "cpu":
            return process_bytes
        floats = each.scheduler.max_num_batched_tokens * (
            8 * model.hidden_size + footprint.activation_width(model, shard)
        )
        if shard.is_last_stage:
            # The rank's own logits, those that a group gathers, and a copy for log-probabilities.
            widths = len(shard.vocab) + model.vocab_size * ((each.layout.tp > 1) + shard.samples)
            floats += each.scheduler.max_logit_rows * widths
        # A draft model has rows of its own, and no wider ones.
        return process_bytes + 4 * floats * (2 if model.draft and shard.is_last_stage else 1)


@dataclass(frozen=True)
class Machine:
    name: str
    memory: MemoryLimits
    ranks: Sequence[HostRank]
    has_front_end: bool
    ranks_per_gpu: float = 1


@dataclass
class Fitted:
    instances: list[InstanceConfig]
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class _MemoryUse(NamedTuple):
    """Of one machine, in bytes."""

    weights: int
    working: int
    front_end: int
    pools: int
    swap: int
    tiers: int

    def __str__(self) -> str:
        names = ("weights", "working memory", "the front end", "KV pools", "swap", "KV tiers")
        parts = (f"{size(n)} for {name}" for name, n in zip(names, self, strict=True) if n)
        return f"{size(sum(self))} ({', '.join(parts)})"


def fit_memory(
    instances: Sequence[InstanceConfig], machines: Sequence[Machine], fewest_tokens: int | None
) -> Fitted:
    """Shrinks swap, and pools down to `fewest_tokens`, or with None not at all. Else it refuses.

    A machine's ranks of other instances than these keep their sizes.
    """
    fitted = Fitted(list(instances))
    for machine in machines:
        _fit_machine(fitted, machine, fewest_tokens)
    for machine in machines:
        _check_address_space(machine, _resized(machine, fitted.instances))
    return fitted


def pool_block_bytes(instance: InstanceConfig) -> int:
    """One block of each cache group, over all the ranks of one data-parallel group."""
    ranks = range(instance.layout.size)
    return sum(HostRank(instance, rank).block_bytes for rank in ranks) // instance.layout.dp


def size(size_bytes: float) -> str:
    return (
        f"{size_bytes / 2**30:.1f} GiB" if size_bytes >= 2**30 else f"{size_bytes / 2**20:.0f} MiB"
    )


def _fit_machine(fitted: Fitted, machine: Machine, fewest_tokens: int | None) -> None:
    memory, here = machine.memory, {each.instance.id for each in machine.ranks}
    asked = [each for each in fitted.instances if each.id in here]
    if not asked:
        return
    # The RAM tier is fitted after the swap. Until then, it has only what a store needs.
    ram_asked = {each.id: each.cache.ram_blocks for each in asked}
    asked = [with_ram(each, 0, pool_block_bytes(each)) for each in asked]
    first, ids = asked[0], {each.id for each in asked}

    def use(instances: list[InstanceConfig]) -> _MemoryUse:
        return _memory_use(machine, _resized(machine, instances))

    def need(tokens: int | None, swap_blocks: int = 0) -> _MemoryUse:
        return use([_capped(each, tokens, 0, swap_blocks) for each in asked])

    def passes_limit(tokens: int) -> bool:
        total = use([_with_pool_of(each, tokens) for each in asked])
        return sum(total) - total.swap + least.swap + kernel_bytes > memory.limit_bytes

    least = need(fewest_tokens)
    kernel_bytes = int(_KERNEL_SHARE * memory.limit_bytes)
    block_bytes = sum(r.block_bytes for r in machine.ranks if r.instance.id in ids)
    is_on_host = first.device == "cpu"
    if is_on_host and sum(least) + kernel_bytes > memory.limit_bytes:
        tokens_left = _most_pool_tokens(first, passes_limit)
        raise ConfigError(_refusal(machine, least, fewest_tokens, tokens_left))
    room = min(memory.limit_bytes, memory.free_bytes + memory.own_bytes) - kernel_bytes
    if is_on_host and sum(least) > room:
        fitted.warnings.append(
            f"{_describe_ranks(machine)} may grow to {least}, and other programs leave only "
            f"{size(max(0, room))} of {_describe_limit(machine)}"
        )

    # Swap only saves computing a request again, so a full-length request comes before it, and
    # pools that may shrink keep at least half of the rest.
    spare = room - sum(need(fewest_tokens and first.max_model_len))
    swap_room = min(spare // 2 if fewest_tokens and is_on_host else spare, memory.limit_bytes // 2)
    swap_blocks = max(0, swap_room) // block_bytes
    spare -= need(None, swap_blocks).swap
    if first.cache.fits_ram:
        gpus = sum(r.instance.id in ids for r in machine.ranks) / machine.ranks_per_gpu
        ram_room = default_ram_bytes(memory, spare, gpus * first.cache.gpu_memory_utilization)
    else:
        ram_room = spare // 2 if fewest_tokens and is_on_host else spare
    ram_blocks = max(0, ram_room) // block_bytes
    asked = [with_ram(e, min(ram_asked[e.id], ram_blocks), pool_block_bytes(e)) for e in asked]
    more_blocks = max(0, room - sum(need(fewest_tokens, swap_blocks))) // block_bytes
    tokens = fewest_tokens if is_on_host else None
    capped = {each.id: _capped(each, tokens, more_blocks, swap_blocks) for each in asked}
    fitted.instances = [capped.get(each.id, each) for each in fitted.instances]

    got, total = min(capped.values(), key=lambda e: e.max_model_len), use([*capped.values()])
    why = f"so that {_describe_ranks(machine)} fit {_describe_limit(machine)}, with {total}"
    shrunk = [capped[e.id] for e in asked if capped[e.id].cache.num_blocks != e.cache.num_blocks]
    if got.max_model_len < (before := min(each.max_model_len for each in asked)):
        fitted.warnings.append(
            f"the length limit is lowered from {before:,} to {got.max_model_len:,} "
            f"tokens, all that a KV pool holds, {why}; for more, {_fixes(machine)}"
        )
    elif shrunk:
        held = min(e.block_demand.kv_cache_tokens(e.cache.num_blocks or 0) for e in shrunk)
        fitted.notes.append(f"each KV pool is limited to {held:,} tokens, {why}")
    if any(swap_blocks < each.cache.swap_blocks for each in asked):
        each_bytes = total.swap / len(asked)
        fitted.notes.append(
            f"swap is limited to {size(each_bytes)} an instance by {_describe_limit(machine)}"
        )
    ram = f"{size(asked[0].cache.ram_blocks * pool_block_bytes(first))} for each KV pool"
    if first.cache.fits_ram:
        fitted.notes.append(f"the RAM tier may take {ram}; --kv-store-ram changes that")
    elif ram_blocks < max(ram_asked.values()):
        fitted.warnings.append(f"--kv-store-ram is limited to {ram} by {_describe_limit(machine)}")


def _capped(
    instance: InstanceConfig, length: int | None, more_blocks: int, swap_blocks: int
) -> InstanceConfig:
    """With at most the pool that a request of `length` needs, and `more_blocks`."""
    cache = replace(instance.cache, swap_blocks=min(instance.cache.swap_blocks, swap_blocks))
    if length is None or cache.num_blocks is None:
        return replace(instance, cache=cache)
    blocks = min(cache.num_blocks, instance.block_demand.num_blocks(length) + more_blocks)
    cache = replace(cache, num_blocks=blocks)
    return replace(instance, cache=cache, max_model_len=instance.longest_with(blocks))


def _with_pool_of(instance: InstanceConfig, kv_cache_tokens: int) -> InstanceConfig:
    blocks = instance.block_demand.pool_of(kv_cache_tokens)
    return replace(instance, cache=replace(instance.cache, num_blocks=blocks))


def _resized(machine: Machine, instances: Sequence[InstanceConfig]) -> list[HostRank]:
    by_id = {each.id: each for each in instances}
    return [HostRank(by_id.get(each.id, each), rank) for each, rank in machine.ranks]


def _memory_use(machine: Machine, ranks: Sequence[HostRank]) -> _MemoryUse:
    first = ranks[0].instance
    is_shared = first.backend == "native"  # its ranks with the same shard map one copy
    copies = {(r.instance.layout if is_shared else r.instance.id, r.rank): r for r in ranks}
    front_end = machine.memory.own_bytes + _SUPERVISOR_BYTES
    if machine.has_front_end:
        tokenizer_bytes = first.model.spec.vocab_size * _TOKENIZER_BYTES_PER_TOKEN
        front_end = max(front_end, _FRONT_END_BYTES + tokenizer_bytes)
    return _MemoryUse(
        weights=sum(each.weight_bytes for each in copies.values()),
        working=sum(each.working_bytes for each in ranks),
        front_end=front_end,
        pools=sum(each.pool_bytes for each in ranks),
        swap=sum(each.swap_bytes for each in ranks),
        tiers=sum(each.tier_bytes for each in ranks),
    )


def _refusal(machine: Machine, least: _MemoryUse, fewest_tokens: int | None, tokens: int) -> str:
    problem = f"{_describe_ranks(machine)} do not fit {_describe_limit(machine)}: they need {least}"
    first = machine.ranks[0].instance
    one_copy = min(least.weights, footprint.weight_bytes(first.model.spec, first.dtype))
    if one_copy > machine.memory.limit_bytes:
        return f"{problem}; the weights alone are too large, so {_fixes_for_weights(machine)}"
    if fewest_tokens:
        return f"{problem}, even with --kv-cache-tokens {fewest_tokens}; {_fixes(machine)}"
    if tokens > 0:
        return f"{problem}; lower --kv-cache-tokens to {tokens} or less, or leave it out"
    return f"{problem}, and no --kv-cache-tokens is small enough; {_fixes(machine)}"


def _check_address_space(machine: Machine, ranks: Sequence[HostRank]) -> None:
    """A rank maps the whole of its pool at once, and of each pool that it reads."""
    limit = machine.memory.address_space_bytes
    if limit is None or ranks[0].instance.device != "cpu":
        return
    if shortages := [short for rank in ranks if (short := _shortage(rank, ranks, limit))]:
        _, problem = min(shortages)
        raise ConfigError(
            f"`ulimit -v` gives a process on {machine.name} {size(limit)} of address space, and "
            + problem
        )


def _shortage(rank: HostRank, ranks: Sequence[HostRank], limit: int) -> tuple[int, str] | None:
    """The largest pool that would fit, in tokens, and what to tell the user."""
    each = rank.instance
    mapped = [rank, *(source for source in ranks if _reads(rank, source))]
    pools = sum(one.pool_bytes for one in mapped)
    rest = _NATIVE_RESERVED_BYTES if each.backend == "native" else _TORCH_RESERVED_BYTES
    rest += rank.weight_bytes + rank.working_bytes + rank.tier_bytes
    rest += footprint.weight_bytes(each.model.spec, each.model.stored_dtype)  # mapped to be read
    if (total := pools + rank.swap_bytes + rest) <= limit:
        return None

    def passes_limit(tokens: int) -> bool:
        resized = (HostRank(_with_pool_of(one.instance, tokens), one.rank) for one in mapped)
        return sum(one.pool_bytes for one in resized) + rest > limit

    tokens = _most_pool_tokens(each, passes_limit)
    swap = f"{size(rank.swap_bytes)} for swap, " if rank.swap_bytes else ""
    lower = f"or use --kv-cache-tokens {tokens} or less{' and no --swap-space' if swap else ''}"
    return tokens, (
        f"{each.id} needs {size(total)} ({size(pools)} for the KV pools that it maps, {swap}"
        f"{size(rest)} for weights and the rest); raise `ulimit -v`, "
        + (lower if tokens > 0 else "since no --kv-cache-tokens is small enough")
    )


def _reads(rank: HostRank, source: HostRank) -> bool:
    ours, theirs = rank.instance, source.instance
    if ours.id == theirs.id or "shm" not in ours.transports:
        return False
    if ours.role == "prefill" or theirs.role == "decode":
        return False
    overlaps = reshard(ours.model.spec, theirs.layout, ours.layout, rank.rank)
    return any(each.source.shard.rank == source.rank for each in overlaps)


def _most_pool_tokens(instance: InstanceConfig, is_too_many: Callable[[int], bool]) -> int:
    """The largest `--kv-cache-tokens` that fits, in whole blocks. 0 if none does."""
    step = instance.cache.block_size
    return step * bisect_left(range(step, step * _MOST_BLOCKS, step), True, key=is_too_many)


def _describe_ranks(machine: Machine) -> str:
    count = len(machine.ranks)
    return f"{count} rank{'s' * (count > 1)} and {'their' if count > 1 else 'its'} KV"


def _describe_limit(machine: Machine) -> str:
    limit = size(machine.memory.limit_bytes)
    if machine.memory.is_from_cgroup:
        return f"the cgroup limit of {limit} on {machine.name}"
    return f"the {limit} of {machine.name}"


def _fixes_for_weights(machine: Machine) -> str:
    """Only those that could be enough."""
    first, limit = machine.ranks[0].instance, machine.memory.limit_bytes
    model, fixes = first.model.spec, ["add memory", "split the model over machines with Ray"]
    if model.any_quantization is None:
        for way, scheme in _SMALLER_WEIGHTS.items():
            if footprint.weight_bytes(replace(model, quantization=scheme), first.dtype) < limit:
                fixes.append(way)
                break
    return f"{', '.join(fixes[:-1])}, or {fixes[-1]}"


def _fixes(machine: Machine) -> str:
    fixes = ["add memory", "lower --max-num-seqs"]
    if len({each.instance.id for each in machine.ranks}) > 1:
        fixes.append("run one instance with --mode colocated")
    first = machine.ranks[0].instance
    if first.backend == "native" and len({each.instance.layout for each in machine.ranks}) > 1:
        fixes.append("give every role the same layout, so that they share their weights")
    if any(each.instance.layout.dp > 1 for each in machine.ranks):
        fixes.append("lower the data parallel size, since each group has a KV pool")
    if first.model.spec.any_quantization is None:
        fixes.append("use --quantization int8")
    return f"{', '.join(fixes[:-1])}, or {fixes[-1]}"
