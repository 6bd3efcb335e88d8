"""Kernels that treat each token alone: norm with residual, and activation."""

from collections.abc import Mapping

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitserve.backends.cuda.device import Device
from splitserve.backends.cuda.kernels.dependent_launch import (
    start_next_kernel,
    wait_for_last_kernel,
)
from splitserve.backends.cuda.kernels.tiles import parts, tile_of
from splitserve.models.ops import ActivationKind, ClampedSwiGLU, NormKind


@triton.jit
def known_token(token: tl.tensor, sampled: tl.tensor) -> tl.tensor:
    """A negative token `-1 - row` stands for the one that the last step sampled in that row."""
    last = tl.load(sampled + (-1 - token), mask=token < 0, other=0)
    # A row with no token ends its request, but the step planned behind it still runs.
    return tl.where(token < 0, tl.maximum(last, 0), token)


@triton.jit(do_not_specialize=["count"])
def _add_and_norm(
    out: tl.tensor,
    residual: tl.tensor,
    addend: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    EPSILON: tl.constexpr,
    CENTRED: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    start_next_kernel(OVERLAP)
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None].to(tl.int64)
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < count) & (column < WIDTH)
    at = row * WIDTH + column
    scale = tl.load(weight + column, mask=column < WIDTH, other=0.0)
    wait_for_last_kernel(OVERLAP)
    residual += row * stride + column
    x = tl.load(residual, mask=inside, other=0.0).to(tl.float32)
    if addend is not None:
        x += tl.load(addend + at, mask=inside, other=0.0).to(tl.float32)
        tl.store(residual, x.to(residual.dtype.element_ty), mask=inside)
    if CENTRED:
        x = tl.where(inside, x - tl.sum(x, 1)[:, None] / WIDTH, 0.0)
    x *= tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + EPSILON)
    x *= scale
    if bias is not None:
        x += tl.load(bias + column, mask=column < WIDTH, other=0.0)
    tl.store(out + at, x.to(out.dtype.element_ty), mask=inside)


def add_and_norm(
    device: Device,
    out: Tensor,
    residual: Tensor,
    addend: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    kind: NormKind,
    epsilon: float,
) -> None:
    """Add to `residual` in place, and normalise it into `out`, which may be itself."""
    count, width = residual.shape
    tile = tile_of(width, 4096, whole_rows=True)
    device.launch(
        _add_and_norm,
        (parts(count, tile.rows),),
        *(out, residual, addend, weight, bias, residual.stride(0), count),
        EPSILON=epsilon,
        CENTRED=kind == "layer",
        WIDTH=width,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        OVERLAP=device.overlaps_kernels,
        num_warps=8 if tile.columns <= 8192 else 16,
    )


@triton.jit
def activated(
    x: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr, ALPHA: tl.constexpr
) -> tl.tensor:
    """The activation of the gate `x`, times `up`. A NaN in either is kept."""
    if ACTIVATION == "silu":
        x = x / (1 + tl.exp(-x))
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        # (1 + tanh(u)) / 2 is the logistic function of 2u.
        x = x / (1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
    elif ACTIVATION == "clamped_swiglu":
        x = tl.where(x > LIMIT, LIMIT, x)
        x = x / (1 + tl.exp(-ALPHA * x))
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + 1
    elif ACTIVATION == "sigmoid":
        x = 1 / (1 + tl.exp(-x))
    elif ACTIVATION == "soft_cap":
        # Near zero the two terms of tanh cancel, so its series is taken there.
        u = x / LIMIT
        series = x * (1 - u * u * (1 / 3 - u * u * (2 / 15)))
        x = tl.where(tl.abs(u) < 0.1, series, LIMIT - 2 * LIMIT / (1 + tl.exp(2 * u)))
    else:
        tl.static_assert(ACTIVATION == "relu")
        x = tl.where(x < 0, 0.0, x)
    return x * up


def activation_constants(activation: ActivationKind | ClampedSwiGLU) -> dict[str, object]:
    if isinstance(activation, ClampedSwiGLU):
        limit, alpha = float(activation.limit), activation.alpha
        return {"ACTIVATION": "clamped_swiglu", "LIMIT": limit, "ALPHA": alpha}
    return {"ACTIVATION": activation, "LIMIT": None, "ALPHA": None}


@triton.jit(do_not_specialize=["count"])
def _activate(
    out: tl.tensor,
    gates: tl.tensor,
    ups: tl.tensor,
    count: tl.tensor,
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    UP_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    start_next_kernel(OVERLAP)
    wait_for_last_kernel(OVERLAP)
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None].to(tl.int64)
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (row < count) & (column < WIDTH)
    x, up = tl.load(gates + row * GATE_STRIDE + column, mask=inside, other=0.0).to(tl.float32), 1.0
    if ups is not None:
        up = tl.load(ups + row * UP_STRIDE + column, mask=inside, other=0.0).to(tl.float32)
    x = activated(x, up, ACTIVATION, LIMIT, ALPHA)
    tl.store(out + row * WIDTH + column, x.to(out.dtype.element_ty), mask=inside)


def activate(
    device: Device, projected: Tensor, activation: ActivationKind | ClampedSwiGLU, *, gated: bool
) -> Tensor:
    """If `gated`, each row holds the gate and then the values that it multiplies."""
    gates, ups = projected.chunk(2, dim=1) if gated else (projected, None)
    return _activated(device, gates, ups, activation_constants(activation), projected.dtype)


def gate(device: Device, gates: Tensor, values: Tensor) -> Tensor:
    """`sigmoid(gates) * values`"""
    constants = {"ACTIVATION": "sigmoid", "LIMIT": None, "ALPHA": None}
    return _activated(device, gates, values, constants, values.dtype)


def soft_cap(device: Device, x: Tensor, cap: float) -> Tensor:
    """`cap * tanh(x / cap)`, in float32."""
    constants = {"ACTIVATION": "soft_cap", "LIMIT": float(cap), "ALPHA": None}
    return _activated(device, x, None, constants, torch.float32)


def _activated(
    device: Device,
    gates: Tensor,
    ups: Tensor | None,
    constants: Mapping[str, object],
    dtype: torch.dtype,
) -> Tensor:
    count, width = gates.shape
    out = gates.new_empty(count, width, dtype=dtype)
    tile = tile_of(width, 2048)
    device.launch(
        _activate,
        (parts(count, tile.rows), parts(width, tile.columns)),
        *(out, gates, ups, count),
        **constants,
        GATE_STRIDE=gates.stride(0),
        UP_STRIDE=0 if ups is None else ups.stride(0),
        WIDTH=width,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        OVERLAP=device.overlaps_kernels,
    )
    return out
