"""Each kernel beside the plain torch that defines it, at a model's own widths and with its weights.

A case launches the very kernel that a step does, so nothing is compiled for the check alone.
`mixer_checks.py` and `expert_checks.py` have the rest.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from splitserve.backends.cuda.device import Device, upload
from splitserve.backends.cuda.kernels import kv_pages, rows
from splitserve.backends.cuda.kernels.embedding import embed
from splitserve.backends.cuda.kernels.fp8 import LEAST_RANGE
from splitserve.backends.cuda.packing import DeviceMatrix
from splitserve.backends.cuda.sampler import DeviceSampler
from splitserve.backends.cuda.self_check import KernelCase
from splitserve.backends.reference.activations import ACTIVATIONS
from splitserve.backends.reference.sampler import sample_row
from splitserve.models import ops
from splitserve.protocol.kv_pool import PoolShape
from splitserve.protocol.request import Sampling
from splitserve.protocol.step import SamplingMetadata

TOKENS = 37  # fills no tile exactly
_OUTPUTS_AT_ONCE = 4096  # bounds the memory for weights in float32


def noise(device: Device, dtype: torch.dtype, *shape: int) -> Tensor:
    generator = torch.Generator(device.place).manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, dtype=dtype, device=device.place)


def ints(device: Device, values: Sequence[int] | np.ndarray) -> Tensor:
    return upload(device, np.array(values, np.int32))


def _floats(matrix: Tensor | DeviceMatrix, outputs: slice | Tensor) -> Tensor:
    return matrix[outputs].float() if isinstance(matrix, Tensor) else matrix.floats(outputs)


def as_multiplied(x: Tensor, matrix: Tensor | DeviceMatrix) -> Tensor:
    """In float32, with the rounding that FP8 arithmetic gives it, if `matrix` has that."""
    if isinstance(matrix, Tensor) or not matrix.fp8_arithmetic:
        return x.float()
    order = matrix.whole_order()
    units = x.float()[:, order].where(order >= 0, 0.0).view(len(x), -1, matrix.unit)
    largest = units.abs().amax(2, keepdim=True).clamp(min=LEAST_RANGE)
    scales = largest / largest.frexp().mantissa / 256
    rounded = (units / scales).to(torch.float8_e4m3fn).float() * scales
    return rounded.flatten(1)[:, order.argsort()[-matrix.inputs :]]


def embedding(
    device: Device,
    table: Tensor | DeviceMatrix,
    first_token: int,
    learned: Tensor | None,
    scale: float,
    dtype: torch.dtype,
) -> Iterator[KernelCase]:
    size = len(table) if isinstance(table, Tensor) else table.outputs
    entries = np.random.default_rng(0).integers(size, size=TOKENS)
    token_ids = ints(device, first_token + entries)
    positions = ints(device, entries % (1 if learned is None else len(learned)))
    expected = _floats(table, token_ids - first_token) * scale
    if learned is not None:
        expected += learned[positions]
    placeholders = token_ids.clone()
    placeholders[::2] = -1 - torch.arange(0, TOKENS, 2)

    def run() -> Tensor:
        out = torch.empty_like(expected, dtype=dtype)
        embed(device, out, table, first_token, learned, placeholders, positions, token_ids, scale)
        return out

    yield KernelCase("embeddings", run, expected)


def norm(
    device: Device,
    kind: ops.NormKind,
    eps: float,
    scale: Tensor,
    bias: Tensor | None,
    read: torch.dtype,
    added: torch.dtype | None,
    written: torch.dtype,
) -> Iterator[KernelCase]:
    stream = noise(device, read, TOKENS, len(scale)) + 0.5

    def run(addend: Tensor | None) -> Tensor:
        residual, out = stream.clone(), torch.empty_like(stream, dtype=written)
        rows.add_and_norm(device, out, residual, addend, scale, bias, kind, eps)
        return torch.stack([out.float(), residual.float()])

    for addend in (None, stream.flip(0).to(added)) if added else (None,):
        summed = stream.float() + (0 if addend is None else addend)
        if kind == "rms":
            expected = functional.rms_norm(summed, scale.shape, scale, eps)
        else:
            expected = functional.layer_norm(summed, scale.shape, scale, bias, eps)
        yield KernelCase(f"{kind} norm", partial(run, addend), torch.stack([expected, summed]))


def activation(
    device: Device, kind: ops.ActivationKind, width: int, gated: bool, dtype: torch.dtype
) -> Iterator[KernelCase]:
    x = noise(device, dtype, TOKENS, width * (1 + gated))
    expected = ACTIVATIONS[kind](x[:, :width].float()) * (x[:, width:] if gated else 1)
    yield KernelCase(kind, partial(rows.activate, device, x, kind, gated=gated), expected)


def gate(device: Device, width: int, stride: int, dtype: torch.dtype) -> Iterator[KernelCase]:
    gates, values = (
        noise(device, dtype, TOKENS, stride)[:, -width:],
        noise(device, dtype, TOKENS, width),
    )
    expected = gates.float().sigmoid() * values
    yield KernelCase("attention's gate", partial(rows.gate, device, gates, values), expected)


def soft_cap(device: Device, cap: float, width: int, dtype: torch.dtype) -> Iterator[KernelCase]:
    x = cap * noise(device, dtype, 3, width)
    expected = cap * (x.float() / cap).tanh()
    yield KernelCase("the soft cap", partial(rows.soft_cap, device, x, cap), expected)


def matmul(
    device: Device,
    name: str,
    multiply: Callable[[Tensor], Tensor],
    matrix: Tensor | DeviceMatrix,
    bias: Tensor | None,
    shape: tuple[int, int],
    counts: Sequence[int],
    dtype: torch.dtype,
) -> Iterator[KernelCase]:
    outputs, inputs = shape
    x = noise(device, dtype, max(counts), inputs)
    pieces = (slice(at, at + _OUTPUTS_AT_ONCE) for at in range(0, outputs, _OUTPUTS_AT_ONCE))
    wide = as_multiplied(x, matrix)
    expected = torch.cat([wide @ _floats(matrix, piece).T for piece in pieces], dim=1)
    if bias is not None:
        expected += bias
    for count in counts:
        yield KernelCase(
            f"{name} of {count} tokens", partial(multiply, x[:count]), expected[:count]
        )


def page_copy(device: Device, page_bytes: int) -> Iterator[KernelCase]:
    shape = PoolShape(5, 3, 2, page_bytes)
    source = noise(device, torch.float32, shape.size_bytes // 4).view(torch.int32).view(5, -1)
    order, blocks = ints(device, [3, 0, 4, 1, 2]), ints(device, range(5))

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
