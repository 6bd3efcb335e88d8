"""Each kernel beside the plain torch that defines it, at a model's own widths and with its weights.

A case launches the very kernel that a step does, so nothing is compiled for the check alone.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from splitserve.backends.cuda.device import Device, upload
from splitserve.backends.cuda.kernels import kv_pages, rows
from splitserve.backends.cuda.kernels.attention import Attention
from splitserve.backends.cuda.kernels.tiles import parts
from splitserve.backends.cuda.sampler import DeviceSampler
from splitserve.backends.cuda.self_check import KernelCase
from splitserve.backends.cuda.work_list import ChunkArrays
from splitserve.backends.fusion import AcrossHeads
from splitserve.backends.reference.activations import ACTIVATIONS
from splitserve.backends.reference.sampler import sample_row
from splitserve.models import ops
from splitserve.protocol.kv_pool import PoolShape
from splitserve.protocol.request import Sampling
from splitserve.protocol.step import NULL_BLOCK, SamplingMetadata

_TOKENS = 37  # fills no tile exactly
_OUTPUTS_AT_ONCE = 4096  # bounds the memory for weights in float32


def noise(device: Device, dtype: torch.dtype, *shape: int) -> Tensor:
    generator = torch.Generator(device.place).manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, dtype=dtype, device=device.place)


def _ints(device: Device, values: Sequence[int] | np.ndarray) -> Tensor:
    return upload(device, np.array(values, np.int32))


def embedding(
    device: Device,
    table: Tensor,
    first_token: int,
    learned: Tensor | None,
    scale: float,
    dtype: torch.dtype,
) -> Iterator[KernelCase]:
    entries = np.random.default_rng(0).integers(len(table), size=_TOKENS)
    token_ids = _ints(device, first_token + entries)
    positions = _ints(device, entries % (1 if learned is None else len(learned)))
    expected = table[token_ids - first_token].float() * scale
    if learned is not None:
        expected += learned[positions]
    placeholders = token_ids.clone()
    placeholders[::2] = -1 - torch.arange(0, _TOKENS, 2)

    def run() -> Tensor:
        out = torch.empty_like(expected, dtype=dtype)
        rows.embed(
            device, out, table, first_token, learned, placeholders, positions, token_ids, scale
        )
        return out

    yield KernelCase("embeddings", run, expected)


def norm(
    device: Device, op: ops.Norm, scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Iterator[KernelCase]:
    stream = noise(device, torch.float32, _TOKENS, len(scale)) + 0.5

    def run(addend: Tensor | None) -> Tensor:
        residual = stream.clone()
        out = residual if op.in_place else torch.empty_like(residual, dtype=dtype)
        rows.add_and_norm(device, out, residual, addend, scale, bias, op.kind, op.eps)
        return torch.stack([out.float(), residual])

    for addend in (None, stream.flip(0).to(dtype)):
        summed = stream if addend is None else stream + addend
        if op.kind == "rms":
            expected = functional.rms_norm(summed, scale.shape, scale, op.eps)
        else:
            expected = functional.layer_norm(summed, scale.shape, scale, bias, op.eps)
        both = torch.stack([expected, expected if op.in_place else summed])
        yield KernelCase(f"{op.kind} norm", partial(run, addend), both)


def activation(
    device: Device, kind: ops.ActivationKind, width: int, gated: bool, dtype: torch.dtype
) -> Iterator[KernelCase]:
    x = noise(device, dtype, _TOKENS, width * (1 + gated))
    expected = ACTIVATIONS[kind](x[:, :width].float()) * (x[:, width:] if gated else 1)
    yield KernelCase(kind, partial(rows.activate, device, x, kind, gated=gated), expected)


def matmul(
    device: Device,
    name: str,
    multiply: Callable[[Tensor], Tensor],
    matrix: Callable[[slice], Tensor],
    bias: Tensor | None,
    shape: tuple[int, int],
    counts: Sequence[int],
    dtype: torch.dtype,
) -> Iterator[KernelCase]:
    """`matrix` gives some of the weights' rows as floats."""
    outputs, inputs = shape
    x = noise(device, dtype, max(counts), inputs)
    pieces = (slice(at, at + _OUTPUTS_AT_ONCE) for at in range(0, outputs, _OUTPUTS_AT_ONCE))
    expected = torch.cat([x.float() @ matrix(piece).float().T for piece in pieces], dim=1)
    if bias is not None:
        expected += bias
    for count in counts:
        yield KernelCase(
            f"{name} of {count} tokens", partial(multiply, x[:count]), expected[:count]
        )


def rotation(
    device: Device,
    heads: int,
    kv: Tensor,
    cos_sin: Tensor | None,
    norms: Tensor | None,
    eps: float,
    across: AcrossHeads | None = None,
) -> Iterator[KernelCase]:
    blocks, kv_heads, _, block_size, head_dim = kv.shape
    count = min(_TOKENS, (blocks - 1) * block_size, _TOKENS if cos_sin is None else len(cos_sin))
    positions = _ints(device, range(count))
    where = blocks - 1 - positions // block_size
    qkv = noise(device, kv.dtype, count + 1, heads + 2 * kv_heads, head_dim)
    expected = qkv[:count].to(torch.float32, copy=True)
    queries_and_keys = expected[:, : heads + kv_heads]
    if norms is not None and across:
        queries, keys = queries_and_keys.flatten(1).tensor_split([heads * head_dim], 1)
        for part, first, width in (
            (queries, 0, across.query_width),
            (keys, across.repeated_keys, across.key_width),
        ):
            part.mul_((part[:, first:].square().sum(1, keepdim=True) / width + eps).rsqrt())
        queries_and_keys *= norms.view(-1, head_dim)
    elif norms is not None:
        for part, scale in zip(
            queries_and_keys.tensor_split([heads], 1), norms.chunk(2), strict=True
        ):
            part.copy_(functional.rms_norm(part, scale.shape, scale, eps))
    if cos_sin is not None:
        (cos, sin), (x, y) = cos_sin[:count, None].chunk(2, -1), queries_and_keys.chunk(2, -1)
        queries_and_keys.copy_(torch.cat([x * cos - y * sin, y * cos + x * sin], -1))
    # The last row is padding, which must not overwrite the first.
    padded = functional.pad(positions, (0, 1)), functional.pad(where, (0, 1), value=NULL_BLOCK)

    def run() -> Tensor:
        rotated = qkv.clone()
        kv.zero_()
        flat = rotated.flatten(1)
        means = kv_pages.mean_squares(device, flat, heads * head_dim, across) if across else None
        kv_pages.rotate_and_store(device, flat, kv, cos_sin, *padded, norms, eps, means)
        return torch.cat(
            [rotated[:count, :heads], *kv[where, :, :, positions % block_size].unbind(2)], 1
        )

    yield KernelCase("RoPE and storing KV", run, expected)


def attention(
    device: Device,
    attend: Attention,
    params: ops.AttentionParams,
    kv: Tensor,
    has_sinks: bool = False,
) -> Iterator[KernelCase]:
    """A few blocks stand for long contexts, since a table may name a block many times."""
    blocks, kv_heads, _, block_size, head_dim = kv.shape
    heads, random = len(params.heads), np.random.default_rng(0)
    kv_head_of = _ints(device, (params.group_offset + np.arange(heads)) // params.group_size)
    kv.copy_(noise(device, kv.dtype, *kv.shape))
    # About as heavy as a few dozen keys, so that a sink which is counted twice shows.
    sinks = noise(device, torch.float32, heads).clamp(-1, 1) + 4 if has_sinks else None
    for name, split in (("decode", attend.planner.decode), ("prefill", attend.planner.prefill)):
        # Each step has whole spans, and one that is split.
        few = 1 if name == "decode" else attend.planner.decode.span_tokens + 1
        counts = [few, max(few, split.span_tokens), few] + [3 * split.span_tokens] * (few > 1)
        starts = [0, 21, 4 * split.fewest_keys + 3, 2 * split.tile_keys + 5][: len(counts)]
        chunks = ChunkArrays.of(counts, starts, block_size)
        tables = _ints(
            device, random.integers(blocks, size=parts(sum(starts + counts), block_size) + 4)
        )
        qkv = noise(device, kv.dtype, sum(counts), heads + 2 * kv_heads, head_dim)
        expected = []
        for row, count, start, table in np.stack(chunks, axis=1).tolist():
            seen = torch.arange(start + count, device=device.place)
            keys, values = kv[tables[table + seen // block_size], :, :, seen % block_size].unbind(2)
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


def page_copy(device: Device, page_bytes: int) -> Iterator[KernelCase]:
    shape = PoolShape(5, 3, 2, page_bytes)
    source = noise(device, torch.float32, shape.size_bytes // 4).view(torch.int32).view(5, -1)
    order, blocks = _ints(device, [3, 0, 4, 1, 2]), _ints(device, range(5))

    def run() -> Tensor:
        target = torch.zeros_like(source)
        ends = (
            kv_pages.PoolPages(source.data_ptr(), shape, order),
            kv_pages.PoolPages(target.data_ptr(), shape, blocks),
        )
        kv_pages.copy_pages(device, *ends, shape, bus=False)
        return target

    yield KernelCase("copying KV pages", run, source[order])


def sampling(device: Device, vocab_size: int) -> Iterator[KernelCase]:
    rules = {
        "greedy sampling": Sampling(),
        "sampling": Sampling(temperature=1.2, seed=1),
        "top-p": Sampling(temperature=1.2, top_p=0.3, seed=2),
        "top-k": Sampling(temperature=3.0, top_k=5, seed=3),
        "min-p": Sampling(temperature=1.5, min_p=0.3, seed=4),
        "penalties": Sampling(repetition_penalty=3.0, frequency_penalty=1.0),
    }
    logits = 2 * noise(device, torch.float32, 4, vocab_size)
    on_host = logits.cpu().numpy()
    likeliest = np.argsort(on_host)[:, -8:].tolist()

    def run(samples: list[SamplingMetadata]) -> Tensor:
        outputs = DeviceSampler(device, *logits.shape)(logits.clone(), samples, [])
        return torch.tensor([[-1 if each.token_id is None else each.token_id] for each in outputs])

    for name, rule in rules.items():
        samples = [SamplingMetadata(rule, 8, 4, each * rule.needs_history) for each in likeliest]
        expected = torch.tensor([[each.token_id] for each in map(sample_row, on_host, samples)])
        yield KernelCase(name, partial(run, samples), expected, can_be_captured=False)
