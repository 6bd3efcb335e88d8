"""The gated delta rule after its projections: the convolution, the recurrence, and the norm.

It advances states in place, so a step's lists must be run exactly once.
"""

import sys
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitserve.backends.cuda.device import Device
from splitserve.backends.cuda.kernels.convolution import convolve
from splitserve.backends.cuda.kernels.dependent_launch import (
    start_next_kernel,
    wait_for_last_kernel,
)
from splitserve.backends.cuda.kernels.recurrence import recur, scan_spans, solve_spans
from splitserve.backends.cuda.kernels.tiles import dot_size, parts, power_of_two, tile_of
from splitserve.backends.cuda.state_list import SPAN_TOKENS, StateLists, StatePlanner
from splitserve.models.ops import DeltaRuleParams

_DECODE_TOKENS = 8
_VALUES = 32  # the columns of a state that one program takes


@triton.jit(do_not_specialize=["count"])
def _norm_and_gate(
    out: tl.tensor,
    results: tl.tensor,
    gates: tl.tensor,
    weight: tl.tensor,
    count: tl.tensor,
    EPSILON: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    start_next_kernel(OVERLAP)
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]  # one head of one token
    column = tl.arange(0, COLUMNS)[None, :]
    inside, at = (row < count) & (column < WIDTH), row.to(tl.int64) * WIDTH + column
    scale = tl.load(weight + column, mask=column < WIDTH, other=0.0)
    wait_for_last_kernel(OVERLAP)
    x = tl.load(results + at, mask=inside, other=0.0)
    gates += (row // HEADS).to(tl.int64) * GATE_STRIDE + row % HEADS * WIDTH + column
    gate = tl.load(gates, mask=inside, other=0.0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + EPSILON) * scale
    tl.store(out + at, (x * gate / (1 + tl.exp(-gate))).to(out.dtype.element_ty), mask=inside)


def state_planner(device: Device, blocks: int, dtype: torch.dtype) -> StatePlanner:
    # Spans pay only with matrix units, which float32 lacks. The interpreter's time goes by steps.
    has_spans = dtype.itemsize == 2 or device.interpreted
    return StatePlanner(blocks, _DECODE_TOKENS if has_spans else sys.maxsize)


@dataclass(frozen=True)
class DeltaRule:
    """Its weights are float32."""

    device: Device
    params: DeltaRuleParams
    planner: StatePlanner
    taps: Tensor  # [taps, the channels of the queries, the keys and the values]
    rates: Tensor  # each value head's `log_rate`, and then each one's `decay_bias`
    norm: Tensor

    def __call__(
        self,
        projected: Tensor,
        logits: Tensor,
        pages: Tensor,
        tables: Tensor,
        work: StateLists[Tensor],
        *,
        prefill: bool,
    ) -> Tensor:
        """A row of `projected` is queries, keys, values and gates; of `logits`, betas and decays.

        `pages` are one layer's float32 `[blocks, key heads, a page's numbers]`. `prefill` says
        whether that list may have items.
        """
        device, spec, heads = self.device, self.params.cache, self.params.heads
        tokens, value_heads = len(projected), heads * spec.value_heads
        states = pages, pages.stride(0), tables
        shape = {"HEADS": heads, "GROUP": spec.value_heads, "OVERLAP": device.overlaps_kernels}
        shape |= {"KEY_DIM": spec.key_dim, "VALUE_DIM": spec.value_dim}
        paged = shape | {"PAGE": pages.shape[2], "BLOCKS": self.planner.blocks}
        paged |= {"PAGE_STRIDE": pages.stride(1)}

        qkv = projected.new_empty(tokens, heads * spec.channels)
        device.launch(
            convolve,
            (heads, self._programs(tokens, heads)),
            *(qkv, projected, self.taps, work.spans, *states),
            **paged,
            TAPS=spec.conv_size,
            SPAN=SPAN_TOKENS,
            TOKENS=power_of_two(max(16 if device.interpreted else 4, spec.conv_size - 1)),
            PARTS=power_of_two(2 + spec.value_heads),
            COLUMNS=power_of_two(max(spec.key_dim, spec.value_dim)),
            num_warps=8,
        )

        results = qkv.new_empty(tokens, value_heads, spec.value_dim, dtype=torch.float32)
        slices, tile = parts(spec.value_dim, _VALUES), {"KEYS": dot_size(spec.key_dim)}
        if prefill and self.planner.decode_tokens < sys.maxsize:
            matrices = qkv.new_empty(tokens, value_heads, 2, SPAN_TOKENS)
            log_decays, spans = results.new_empty(tokens, value_heads), parts(tokens, SPAN_TOKENS)
            # The interpreter would multiply bfloat16's bit patterns as integers.
            widen = device.interpreted and qkv.dtype == torch.bfloat16
            device.launch(
                solve_spans,
                (value_heads, self._programs(spans, value_heads)),
                *(matrices, log_decays, qkv, logits, self.rates, work.spans),
                **shape,
                SPAN=SPAN_TOKENS,
                LEVELS=SPAN_TOKENS.bit_length() - 1,
                KEYS=32,
                PRECISION="tf32" if qkv.itemsize == 2 else "ieee",
                WIDEN=widen,
            )
            device.launch(
                scan_spans,
                (slices, value_heads, self._programs(spans, slices * value_heads)),
                *(results, qkv, matrices, log_decays, work.prefill, *states),
                **paged | tile,
                SPAN=SPAN_TOKENS,
                VALUES=_VALUES,
                WIDEN=widen,
            )
        device.launch(
            recur,
            (slices, value_heads, self._programs(tokens, slices * value_heads)),
            *(results, qkv, logits, self.rates, work.decode, *states),
            **paged | tile,
            VALUES=_VALUES,
        )
        return self._gated(results, projected[:, qkv.shape[1] :])

    def _programs(self, items: int, each: int) -> int:
        """For a list of up to that many items, of `each` programs. They take the items in turn."""
        return min(items, parts(16 * self.device.processors, each))

    def _gated(self, results: Tensor, gates: Tensor) -> Tensor:
        tokens, heads, width = results.shape
        out, tile = gates.new_empty(tokens, heads * width), tile_of(width, 2048, whole_rows=True)
        self.device.launch(
            _norm_and_gate,
            (parts(tokens * heads, tile.rows),),
            *(out, results, gates, self.norm, tokens * heads),
            EPSILON=self.params.eps,
            GATE_STRIDE=gates.stride(0),
            HEADS=heads,
            WIDTH=width,
            ROWS=tile.rows,
            COLUMNS=tile.columns,
            OVERLAP=self.device.overlaps_kernels,
        )
        return out
