"""Matmuls with float weights. cuBLAS takes all but those of a few tokens.

With few tokens a matmul only streams its weights, and a step loses its time in the gaps between
kernels. This kernel starts during those before it, and has its first weights fetched meanwhile.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from splitserve.backends.cuda.device import Device
from splitserve.backends.cuda.kernels.dependent_launch import (
    start_next_kernel,
    wait_for_last_kernel,
)
from splitserve.backends.cuda.kernels.tiles import parts


@triton.jit
def _prefetch(at: tl.tensor) -> None:
    """Into the L2 cache."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; // $0", "=r,l", [at], dtype=tl.int32, is_pure=False, pack=1
    )


@triton.jit(do_not_specialize=["count"])
def _multiply_dense(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    count: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LINES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    start_next_kernel(OVERLAP)
    output = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    rows = weight + tl.minimum(output, OUTPUTS - 1).to(tl.int64) * INPUTS
    if OVERLAP and LINES:
        _prefetch(rows + tl.minimum(64 * tl.arange(0, LINES), INPUTS - 1)[None, :])
    wait_for_last_kernel(OVERLAP)
    token, within = tl.arange(0, TOKENS)[None, :], tl.arange(0, COLUMNS)
    sums = tl.full([ROWS, TOKENS], 0.0, tl.float32)
    for first in range(0, INPUTS, COLUMNS):
        column = first + within
        weights = tl.load(rows + column[None, :], mask=column[None, :] < INPUTS, other=0.0)
        inside = (token < count) & (column[:, None] < INPUTS)
        values = tl.load(x + token * INPUTS + column[:, None], mask=inside, other=0.0)
        sums = tl.dot(weights, values, sums)
    if bias is not None:
        sums += tl.load(bias + output, mask=output < OUTPUTS, other=0.0).to(tl.float32)
    inside = (token < count) & (output < OUTPUTS)
    tl.store(out + token * OUTPUTS + output, sums.to(out.dtype.element_ty), mask=inside)


@dataclass(frozen=True, kw_only=True)
class DenseTiling:
    tokens: int
    rows: int
    columns: int
    warps: int
    stages: int
    lines: int  # of 128 bytes, that are prefetched from each row


DENSE_COUNTS = (1, 16, 17)  # matmuls of these many tokens take each kernel, and cuBLAS


def dense_tiling(device: Device, weight: Tensor, count: int) -> DenseTiling | None:
    """None where cuBLAS is as fast."""
    if not device.overlaps_kernels or weight.itemsize != 2 or not 0 < count <= 16:
        return None
    return DenseTiling(tokens=16, rows=32, columns=256, warps=4, stages=4, lines=16)


def dense_matmul(device: Device, weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    """`x @ weight.T + bias`, for a contiguous `x`."""
    (outputs, inputs), count = weight.shape, len(x)
    if (tiling := dense_tiling(device, weight, count)) is None:
        return functional.linear(x, weight, bias)
    out = x.new_empty(count, outputs)
    device.launch(
        _multiply_dense,
        (parts(outputs, tiling.rows),),
        *(out, x, weight, bias, count),
        OUTPUTS=outputs,
        INPUTS=inputs,
        TOKENS=tiling.tokens,
        ROWS=tiling.rows,
        COLUMNS=tiling.columns,
        LINES=tiling.lines,
        OVERLAP=device.overlaps_kernels,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return out
