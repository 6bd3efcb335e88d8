"""The self-check of the kernels that use the KV pool; see `kernel_checks.py`."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from splitserve.backends.cuda.device import Device
from splitserve.backends.cuda.kernel_checks import TOKENS, ints, noise
from splitserve.backends.cuda.kernels import kv_codes, kv_pages
from splitserve.backends.cuda.kernels.attention import Attention
from splitserve.backends.cuda.kernels.delta_rule import DeltaRule
from splitserve.backends.cuda.kernels.latent_attention import LatentAttention
from splitserve.backends.cuda.kernels.tiles import parts
from splitserve.backends.cuda.self_check import KernelCase
from splitserve.backends.cuda.state_list import SPAN_TOKENS
from splitserve.backends.cuda.work_list import ChunkArrays, WorkPlanner
from splitserve.backends.fusion import AcrossHeads
from splitserve.backends.reference.pages import Pages, hadamard, quantize
from splitserve.models import ops
from splitserve.protocol.step import NULL_BLOCK

# By the type of a page's codes: a few times what rounding to them costs.
_CODE_TOLERANCE = {torch.int8: 0.03, torch.uint8: 0.07}


def _parts(kv: Tensor, rank: int = 0) -> list[Pages]:
    """Its keys and its values, or with `rank`, its latent vectors and its rotary keys."""
    values = kv.view(torch.float8_e4m3fn) if kv.dtype == torch.uint8 else kv
    both = values[:, :, 0].tensor_split([rank], 3) if rank else values.unbind(2)
    if not (offset := kv_codes.scales_offset(kv)):
        return [Pages(each, None) for each in both]
    shape, strides = (*kv.shape[:2], kv.shape[3], 4), (*kv.stride()[:2], 4, 1)
    scales = kv.as_strided(shape, strides, int(kv.storage_offset()) + offset)
    return list(map(Pages, both, scales.view(torch.bfloat16).chunk(2, 3)))


def _fill(device: Device, pages: list[Pages]) -> None:
    width = max(each.values.shape[3] for each in pages)
    x = noise(device, torch.float32, 2, *pages[0].values.shape[:3], width)
    for (values, scales), each in zip(pages, x, strict=True):
        part = each[..., : values.shape[3]]
        if scales is not None:
            part, scales[...] = quantize(part, values.dtype)
        values.copy_(part)


def _read(pages: Pages) -> Tensor:
    return pages.values.float() * (1 if pages.scales is None else pages.scales)


def _rotated(x: Tensor, cos_sin: Tensor) -> Tensor:
    """`[tokens, heads, size]`, by a row of `cos_sin` for each token."""
    (low, high), (cos, sin) = x.float().chunk(2, -1), cos_sin[:, None].chunk(2, -1)
    still = (0, low.shape[-1] - cos.shape[-1])
    cos, sin = functional.pad(cos, still, value=1.0), functional.pad(sin, still)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def rotation(
    device: Device,
    heads: kv_pages.Heads,
    width: int,
    dtype: torch.dtype,
    kv: Tensor,
    cos_sin: Tensor | None,
    norms: Tensor | None,
    eps: float,
    across: AcrossHeads | None = None,
) -> Iterator[KernelCase]:
    blocks, table_heads, _, block_size, size = kv.shape
    tables = max(1, heads.keys // table_heads)
    room = blocks // tables * block_size
    count = min(TOKENS, room, TOKENS if cos_sin is None else len(cos_sin))
    positions = ints(device, range(count))
    where = blocks - 1 - positions // block_size * tables - ints(device, range(tables))[:, None]
    qkv = noise(device, dtype, count + 1, width // size, size)
    q, k, rest = qkv[:count].float().tensor_split([heads.queries, heads.queries + heads.keys], 1)
    v = k if heads.keys_as_values else rest[:, : heads.keys]
    if heads.value_norm:
        v = functional.rms_norm(v, [size], eps=eps)
    both = torch.cat([q, k], 1)
    if norms is not None and across:
        sums = q.square().sum((1, 2)), k.flatten(1)[:, across.repeated_keys :].square().sum(1)
        q = q * (sums[0] / across.query_width + eps).rsqrt()[:, None, None]
        k = k * (sums[1] / across.key_width + eps).rsqrt()[:, None, None]
        both = torch.cat([q, k], 1) * norms.view(-1, size)
    elif norms is not None:
        scaled = zip((q, k), norms.view(-1, size), strict=False)  # with no keys, there is one norm
        both = torch.cat([functional.rms_norm(x, [size], scale, eps) for x, scale in scaled], 1)
    both = both if cos_sin is None else _rotated(both, cos_sin[:count])
    if kv.dtype == torch.int8:
        both = both @ (matrix := hadamard(size).to(device.place))
        both[:, : heads.queries] /= matrix[0].square().sum()
    # The last row is padding, which must not overwrite the first.
    padded = functional.pad(positions, (0, 1)), functional.pad(where, (0, 1), value=NULL_BLOCK)

    def run() -> Tensor:
        rotated, means = qkv.clone(), None
        kv.zero_()
        flat = rotated.flatten(1)
        if across:
            widths = heads.queries * size, heads.keys * size
            means = kv_pages.mean_squares(device, flat, *widths, across)
        kv_pages.rotate_and_store(device, flat, kv, cos_sin, *padded, norms, eps, means, heads)
        held = torch.stack([_read(each) for each in _parts(kv)], 2)
        stored = torch.cat([held[each, :, :, positions % block_size] for each in where], 1)
        return torch.cat([rotated[:count, : heads.queries], *stored[:, : heads.keys].unbind(2)], 1)

    tolerance = _CODE_TOLERANCE.get(kv.dtype, 0)
    yield KernelCase("RoPE and storing KV", run, torch.cat([both, v], 1), tolerance=tolerance)


def _steps(planner: WorkPlanner, block_size: int) -> Iterator[tuple[str, ChunkArrays, int]]:
    """Each has whole spans, and one that is split. Also gives the length of its tables."""
    for name, split in (("decode", planner.decode), ("prefill", planner.prefill)):
        few = 1 if name == "decode" else planner.decode_tokens + 1
        counts = [few, max(few, split.span_tokens), few] + [3 * split.span_tokens] * (few > 1)
        starts = [0, 21, 4 * split.fewest_keys + 3, 2 * split.tile_keys + 5][: len(counts)]
        entries = parts(sum(starts + counts), block_size) + 4
        yield name, ChunkArrays.of(counts, starts, block_size), entries


def attention(
    device: Device,
    attend: Attention,
    params: ops.AttentionParams,
    width: int,
    dtype: torch.dtype,
    kv: Tensor,
    has_sinks: bool = False,
) -> Iterator[KernelCase]:
    """A few blocks stand for long contexts, since a table may name a block many times."""
    blocks, _, _, block_size, head_dim = kv.shape
    heads, random = len(params.heads), np.random.default_rng(0)
    kv_head_of = ints(device, (params.group_offset + np.arange(heads)) // params.group_size)
    _fill(device, _parts(kv))
    held = torch.stack([_read(each) for each in _parts(kv)], 2)
    # About as heavy as a few dozen keys, so that a sink which is counted twice shows.
    sinks = noise(device, torch.float32, heads).clamp(-1, 1) + 4 if has_sinks else None
    for name, chunks, entries in _steps(attend.planner, block_size):
        tables = ints(device, random.integers(blocks, size=(attend.table_count, entries)))
        qkv = noise(device, dtype, int(chunks.tokens.sum()), width // head_dim, head_dim)
        qkv /= max(1.0, params.scale * head_dim**0.5)  # or one key would take all the weight
        expected = []
        for row, count, start, table in np.stack(chunks, axis=1).tolist():
            seen = torch.arange(start + count, device=device.place)
            pages = [
                held[each[table + seen // block_size], :, :, seen % block_size] for each in tables
            ]
            keys, values = torch.cat(pages, 1).unbind(2)
            ages = seen[start:, None] - seen
            hidden = (ages < 0) | (ages >= (params.cache.window or len(seen)))
            queries = qkv[row : row + count, :heads].float()
            scores = torch.einsum("qhd,khd->hqk", queries, keys[:, kv_head_of].float())
            scores = (scores * params.scale).masked_fill(hidden, -torch.inf)
            if sinks is not None:
                scores = torch.cat([scores, sinks[:, None, None].expand(-1, count, 1)], -1)
            weights = scores.softmax(-1)[..., : len(seen)]
            expected.append(torch.einsum("hqk,khd->qhd", weights, values[:, kv_head_of].float()))
        work = attend.planner.on_device(device, chunks)
        run = partial(
            attend, qkv.flatten(1), kv, tables, work, prefill=name == "prefill", sinks=sinks
        )
        yield KernelCase(f"{name} attention", partial(_by_head, run, head_dim), torch.cat(expected))


def _by_head(run: Callable[[], Tensor], head_dim: int) -> Tensor:
    out = run()
    return out.view(len(out), -1, head_dim)


def latent_attention(attend: LatentAttention, before: int, kv: Tensor) -> Iterator[KernelCase]:
    """The latent vector is projected after `before` other values.

    The matrices are noise, since real ones can make scores so sharp that rounding decides them.
    """
    device, params, planner = attend.device, attend.params, attend.attention.planner
    dtype, tolerance = attend.key_up.dtype, _CODE_TOLERANCE.get(kv.dtype, 0)
    (heads, key_dim, rank), (_, _, _, block_size, width) = attend.key_up.shape, kv.shape
    key_up, value_up = (
        noise(device, dtype, *each.shape) * rank**-0.5 for each in (attend.key_up, attend.value_up)
    )
    norm = 1 + noise(device, torch.float32, rank) / 4
    attend = replace(attend, key_up=key_up, value_up=value_up, norm=norm)
    for name, chunks, entries in _steps(planner, block_size):
        # Each token's own blocks must be apart from the others, which a table names many times.
        tokens, random = int(chunks.tokens.sum()), np.random.default_rng(0)
        spare = parts(tokens, block_size) + 2 * len(chunks.tokens)
        pool = kv.new_empty(4 + spare, kv.stride(0)).as_strided(
            (4 + spare, *kv.shape[1:]), kv.stride()
        )
        _fill(device, pages := _parts(pool, rank))
        row = np.arange(tokens)
        positions = row + (chunks.starts - chunks.rows).repeat(chunks.tokens)
        own = chunks.tables.repeat(chunks.tokens) + positions // block_size
        listed = random.integers(4, size=entries)
        listed[np.unique(own)] = 4 + np.arange(len(np.unique(own)))
        tables, blocks = ints(device, listed), ints(device, listed[own])
        turned = ints(device, positions)
        angles = noise(device, torch.float32, int(positions.max()) + 1, (width - rank) // 2)
        attend = replace(attend, cos_sin=torch.cat([angles.cos(), angles.sin()], 1))
        queries = noise(device, dtype, tokens, heads * (key_dim + width - rank))
        latent = noise(device, dtype, tokens, before + width)[:, before:]

        cache, cos_sin = torch.cat([_read(each)[:, 0] for each in pages], 2), attend.cos_sin[turned]
        vector = functional.rms_norm(latent[:, :rank].float(), [rank], norm, attend.norm_eps)
        key_rope = _rotated(latent[:, None, rank:], cos_sin)[:, 0]
        new = [vector, key_rope]
        if tolerance:
            rounded = (Pages(*quantize(each, pages[0].values.dtype)) for each in new)
            new = list(map(_read, rounded))
        cache[blocks, turned % block_size] = torch.cat(new, 1)
        plain, rope = (
            x.float().view(tokens, heads, -1) for x in queries.tensor_split([heads * key_dim], 1)
        )
        absorbed = torch.einsum("qhd,hdr->qhr", plain, key_up.float()) * params.scale
        q, expected = torch.cat([absorbed, _rotated(rope, cos_sin) * params.rope_scale], 2), []
        for first, count, start, table in np.stack(chunks, axis=1).tolist():
            seen = torch.arange(start + count, device=device.place)
            cached = cache[tables[table + seen // block_size], seen % block_size]
            hidden = (seen[start:, None] < seen)[:, None]
            scores = (q[first : first + count] @ cached.T).masked_fill(hidden, -torch.inf)
            expected.append(scores.softmax(2) @ cached[:, :rank])
        values = torch.einsum("qhr,hdr->qhd", torch.cat(expected), value_up.float())
        where = turned, blocks, tables, planner.on_device(device, chunks)
        run = partial(attend, queries, latent, pool, *where, prefill=name == "prefill")
        by_head = partial(_by_head, run, values.shape[2])
        yield KernelCase(f"{name} latent attention", by_head, values, tolerance=tolerance)


def delta_rule(rule: DeltaRule, page: int, dtype: torch.dtype) -> Iterator[KernelCase]:
    """Each run starts from a copy of the states, since it advances them. The last row is padding.

    The weights are noise, since a real head may forget so fast that its state would not show.
    """
    device, spec, heads = rule.device, rule.params.cache, rule.params.heads
    floats, value_heads = partial(noise, device, torch.float32), heads * spec.value_heads
    taps, rates = floats(*rule.taps.shape) / 2, floats(2 * value_heads) / 2 - 1.5
    rule = replace(rule, taps=taps, rates=rates, norm=1 + floats(spec.value_dim) / 4)
    steps = {
        "decode": ([1, 2], [0, 9], [0, 1]),
        "prefill": ([SPAN_TOKENS + 9, 11], [5, 0], [SPAN_TOKENS + 2, 0]),
    }
    for name, (counts, starts, snapshots) in steps.items():
        chunks, blocks = ChunkArrays.of(counts, starts, 1), rule.planner.blocks
        tables = ints(device, np.random.default_rng(0).permutation(3 * blocks))
        pages = floats(3 * blocks, heads, page)
        projected = noise(
            device, dtype, sum(counts) + 1, len(rule.taps.T) + value_heads * spec.value_dim
        )
        logits = noise(device, dtype, sum(counts) + 1, 2 * value_heads)
        before, results, states = _states(pages, tables), [], list[Tensor]()
        for row, count, start, snapshot in zip(chunks.rows, counts, starts, snapshots, strict=True):
            rows, state = slice(row, row + count), before[len(states)] * (start > 0)
            result, after = _plain_delta_rule(rule, projected[rows], logits[rows], state)
            results.append(result.flatten(1))
            states += [after(count), after(snapshot)] if snapshot else [after(count)]
        work = rule.planner.on_device(device, chunks, snapshots)
        run = partial(rule, projected, logits, tables=tables, work=work, prefill=name == "prefill")

        left = partial(_states_left, run, pages, tables, states[0].shape[1])
        ours, expected = partial(_results, run, pages, value_heads), torch.cat(results)
        yield KernelCase(f"the delta rule in {name}", ours, _as_rows(expected, value_heads))
        yield KernelCase(f"the delta rule's states in {name}", left, torch.stack(states))


def _results(run: Callable[..., Tensor], pages: Tensor, heads: int) -> Tensor:
    return _as_rows(run(pages=pages.clone())[:-1], heads)


def _as_rows(results: Tensor, heads: int) -> Tensor:
    """A row for each head. One token's may be nearly zero, and the norm then magnifies rounding."""
    return results.view(len(results), heads, -1).transpose(0, 1).flatten(1)


def _states_left(run: Callable[..., Tensor], pages: Tensor, tables: Tensor, used: int) -> Tensor:
    run(pages=(advanced := pages.clone()))
    return _states(advanced, tables)[..., :used]


def _states(pages: Tensor, tables: Tensor) -> Tensor:
    """`[two states and a snapshot, key heads, numbers]`"""
    return pages[tables.view(3, -1)].transpose(1, 2).flatten(2)


def _plain_delta_rule(
    rule: DeltaRule, projected: Tensor, logits: Tensor, numbers: Tensor
) -> tuple[Tensor, Callable[[int], Tensor]]:
    """One chunk's results, and its state's `numbers` after any count of its tokens."""
    spec, heads, tokens = rule.params.cache, rule.params.heads, len(projected)
    size, kept = spec.value_heads * spec.key_dim * spec.value_dim, spec.conv_size - 1
    end, channels = size + kept * spec.channels, heads * spec.channels

    def by_key_head(x: Tensor) -> Tensor:
        each = (
            x[:, :channels]
            .float()
            .tensor_split([heads * spec.key_dim, 2 * heads * spec.key_dim], 1)
        )
        return torch.cat([part.view(len(x), heads, -1) for part in each], 2)

    earlier = numbers[:, size:end].view(heads, kept, spec.channels).transpose(0, 1)
    history, taps = torch.cat([earlier, by_key_head(projected)]), by_key_head(rule.taps)
    x = functional.silu((history.unfold(0, spec.conv_size, 1) * taps.permute(1, 2, 0)).sum(3))
    q, k, v = x[:, :, None, None].tensor_split([spec.key_dim, 2 * spec.key_dim], 4)
    q, k = (each * (each.square().sum(4, keepdim=True) + 1e-6).rsqrt() for each in (q, k))
    v = v.reshape(tokens, heads, spec.value_heads, 1, spec.value_dim)
    beta, decay = logits.float().view(tokens, 2, heads, -1, 1, 1).unbind(1)
    log_rate, bias = rule.rates.view(2, heads, -1, 1, 1)
    decay = (-log_rate.exp() * functional.softplus(decay + bias)).exp()
    states, results = [numbers[:, :size].view(heads, -1, spec.key_dim, spec.value_dim)], []
    for token in range(tokens):
        state = states[-1] * decay[token]
        states.append(state + k[token].mT * beta[token].sigmoid() * (v[token] - k[token] @ state))
        results.append(q[token] @ states[-1] * spec.key_dim**-0.5)
    out = functional.rms_norm(torch.stack(results), [spec.value_dim], rule.norm, rule.params.eps)

    def after(count: int) -> Tensor:
        last = history[count : count + kept].transpose(0, 1)
        return torch.cat([states[count].flatten(1), last.flatten(1)], 1)

    return out.flatten(1) * functional.silu(projected[:, channels:].float()), after
