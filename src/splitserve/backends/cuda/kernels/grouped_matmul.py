"""One matmul over all of a rank's experts, each with the tokens that were routed to it.

A program takes a tile of one expert's pairs and of its outputs, and finds which from the experts'
counts. The grid is the most that any routing could need, and the programs left over end at once.
"""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from splitserve.backends.cuda.device import Device
from splitserve.backends.cuda.kernels.dependent_launch import (
    start_next_kernel,
    wait_for_last_kernel,
)
from splitserve.backends.cuda.kernels.expert_tilings import ProductTiling
from splitserve.backends.cuda.kernels.float_sums import float_sums, prefetch_rows
from splitserve.backends.cuda.kernels.fp8 import fp8_sums, to_fp8
from splitserve.backends.cuda.kernels.matmul import reordered, stages_for
from splitserve.backends.cuda.kernels.packed_sums import matrix_arguments, packed_sums, takes_fours
from splitserve.backends.cuda.kernels.routing import Routes
from splitserve.backends.cuda.kernels.rows import activated, activation_constants
from splitserve.backends.cuda.kernels.tiles import parts, power_of_two
from splitserve.backends.cuda.packing import DeviceMatrix
from splitserve.models.ops import ActivationKind, ClampedSwiGLU


@triton.jit
def _find_tile(
    counts: tl.tensor,
    EXPERTS: tl.constexpr,
    EXPERT_TILE: tl.constexpr,
    TOKENS: tl.constexpr,
    OUTPUT_TILES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's expert, its place among that expert's programs, and the expert's pairs."""
    each = tl.arange(0, EXPERT_TILE)
    # Past the L1 cache, which only a wait for the last kernel is sure to refresh.
    sizes = tl.load(counts + each, mask=each < EXPERTS, other=0, cache_modifier=".cg")
    programs = (sizes + (TOKENS - 1)) // TOKENS * OUTPUT_TILES
    place = tl.program_id(0) - (tl.cumsum(programs, 0) - programs)
    is_mine = (place >= 0) & (place < programs)
    return (
        tl.sum(tl.where(is_mine, each, 0)),
        tl.sum(tl.where(is_mine, place, 0)),
        tl.sum(tl.where(is_mine, sizes, 0)),
    )


@triton.jit(do_not_specialize=["count", "slices", "groups"])
def _multiply_grouped(
    out: tl.tensor,
    x: tl.tensor,
    bias: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    count: tl.tensor,
    outputs: tl.constexpr,
    INPUTS: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERT_TILE: tl.constexpr,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LINES: tl.constexpr,
    FOLLOWS_ROUTING: tl.constexpr,
    INTERPRETED: tl.constexpr,
    OVERLAP: tl.constexpr,
    weight: tl.tensor = None,
    codes: tl.tensor = None,
    words: tl.tensor = None,
    scales: tl.tensor = None,
    unit_groups: tl.tensor = None,
    slices: tl.tensor = None,
    groups: tl.tensor = None,
    GROUP_UNITS: tl.constexpr = None,
    BITS: tl.constexpr = None,
    UNIT: tl.constexpr = None,
    FORMAT: tl.constexpr = None,
    STAGES: tl.constexpr = None,
    FOURS: tl.constexpr = None,
    ACTIVATION: tl.constexpr = None,
    LIMIT: tl.constexpr = None,
    ALPHA: tl.constexpr = None,
) -> None:
    # The next product starts only once the routes are complete. So it can read them, and fetch
    # its first weights, while this one runs.
    if FOLLOWS_ROUTING:
        wait_for_last_kernel(OVERLAP)
    start_next_kernel(OVERLAP)
    WIDTH: tl.constexpr = outputs if ACTIVATION is None else outputs // 2
    RESULTS: tl.constexpr = OUTPUTS if ACTIVATION is None else OUTPUTS // 2
    OUTPUT_TILES: tl.constexpr = (WIDTH + RESULTS - 1) // RESULTS
    expert, place, size = _find_tile(counts, EXPERTS, EXPERT_TILE, TOKENS, OUTPUT_TILES)
    if size == 0:
        wait_for_last_kernel(OVERLAP)
        return
    # Neighbouring programs take the same weights, so that all but one find them in the cache.
    token_tiles = (size + (TOKENS - 1)) // TOKENS
    member = place % token_tiles * TOKENS + tl.arange(0, TOKENS)
    first, live = place // token_tiles * RESULTS, member < size
    pair = tl.load(members + expert * count + member, mask=live, other=0, cache_modifier=".cg")
    rows = x + (pair // PAIRS_PER_ROW).to(tl.int64) * INPUTS
    index, expert = tl.arange(0, OUTPUTS), expert.to(tl.int64)
    # Eight gates and then their values, in turn, which puts the two of a result in one thread.
    output = first + (index if ACTIVATION is None else index // 16 * 8 + index % 8)
    if WIDTH % RESULTS:
        output = tl.minimum(output, WIDTH - 1)
    if ACTIVATION is not None:
        output += index // 8 % 2 * WIDTH
    if codes is None:
        weights = weight + expert * (outputs * INPUTS) + output * INPUTS
        prefetch_rows(weights, 0, INPUTS, LINES)
        wait_for_last_kernel(OVERLAP)
        sums = float_sums(rows, live, weights, 0, INPUTS, INPUTS, COLUMNS, INTERPRETED)
    else:
        codes += expert * slices * (outputs * UNIT // 4)
        words += expert * groups * outputs
        if scales is not None:
            scales += expert * groups * outputs
        if unit_groups is not None:
            unit_groups += expert * slices * (8 // BITS)
        wait_for_last_kernel(OVERLAP)
        if x.dtype.element_ty == tl.uint8:
            sums = fp8_sums(
                *(rows, live, INPUTS, output, 0, slices, codes, words, unit_groups, outputs),
                *(GROUP_UNITS, UNIT, FORMAT, STAGES, INTERPRETED),
            )
        else:
            sums = packed_sums(
                *(rows, live, INPUTS, output, 0, slices),
                *(codes, words, scales, unit_groups, outputs),
                *(GROUP_UNITS, BITS, UNIT, FORMAT, STAGES, FOURS, INTERPRETED),
            )
    if bias is not None:
        sums += tl.load(bias + expert * outputs + output).to(tl.float32)[:, None]
    if ACTIVATION is not None:
        gate, up = sums.reshape(OUTPUTS // 16, 2, 8, TOKENS).permute(0, 2, 3, 1).split()
        sums = activated(gate, up, ACTIVATION, LIMIT, ALPHA).reshape(RESULTS, TOKENS)
    column = (first + tl.arange(0, RESULTS))[:, None]
    to = out + pair[None, :].to(tl.int64) * WIDTH + column
    tl.store(to, sums.to(out.dtype.element_ty), mask=live[None, :] & (column < WIDTH))


@dataclass(frozen=True)
class ExpertMatrices:
    """One matrix of each expert that a rank holds."""

    matrix: Tensor | DeviceMatrix  # float weights are [experts, outputs, inputs]
    bias: Tensor | None  # [experts, outputs]

    @property
    def shape(self) -> tuple[int, ...]:
        """Its experts, outputs and inputs."""
        if isinstance(matrix := self.matrix, Tensor):
            return tuple(matrix.shape)
        return len(matrix.codes), matrix.outputs, matrix.inputs

    @property
    def form(self) -> list[object]:
        """All that its kernels are compiled for."""
        matrix = self.matrix.shape if isinstance(self.matrix, Tensor) else self.matrix.form
        return [matrix, self.bias is None]

    @property
    def fp8_arithmetic(self) -> bool:
        return isinstance(self.matrix, DeviceMatrix) and self.matrix.fp8_arithmetic

    def floats(self, expert: int, outputs: slice) -> Tensor:
        if isinstance(self.matrix, Tensor):
            return self.matrix[expert, outputs].float()
        return self.matrix.expert(expert).floats(outputs)


def grouped_matmul(
    device: Device,
    x: Tensor,
    matrices: ExpertMatrices,
    routes: Routes,
    tiling: ProductTiling,
    activation: ActivationKind | ClampedSwiGLU | None = None,
    *,
    follows_routing: bool,
) -> Tensor:
    """A row for each pair, left unwritten if its expert is not here.

    `x` has a row for each token, or for each pair. With an `activation`, each matrix is a gate
    above the values that it multiplies. Without `follows_routing`, another product with these
    routes must have been queued.
    """
    (experts, outputs, _), pairs = matrices.shape, routes.experts.numel()
    arguments: dict[str, Any] = {"weight": matrices.matrix, "outputs": outputs}
    stages, out = tiling.stages, x.new_empty(pairs, outputs // 2 if activation else outputs)
    if isinstance(matrix := matrices.matrix, DeviceMatrix):
        arguments = matrix_arguments(matrix) | {"FOURS": takes_fours(device, x.dtype)}
        arguments |= {"slices": matrix.codes.shape[1], "groups": matrix.words.shape[1]}
        if matrix.order is not None:
            x = reordered(device, x, matrix.order, routes.experts)
        if matrix.fp8_arithmetic:
            x = to_fp8(device, x, matrix)
        stages = arguments["STAGES"] = stages_for(matrix, stages)
    if activation:
        arguments |= activation_constants(activation)
    # Each expert in use may end in a tile that is not full, and none has more pairs than tokens.
    count, used = len(routes.experts), min(experts, pairs)
    token_tiles = min(used + (pairs - used) // tiling.tokens, used * parts(count, tiling.tokens))
    device.launch(
        _multiply_grouped,
        (token_tiles * parts(outputs, tiling.outputs),),
        *(out, x, matrices.bias, routes.counts, routes.members, count),
        **arguments,
        INPUTS=x.shape[1],
        PAIRS_PER_ROW=pairs // len(x),
        EXPERTS=experts,
        EXPERT_TILE=power_of_two(experts),
        TOKENS=tiling.tokens,
        OUTPUTS=tiling.outputs,
        COLUMNS=tiling.inputs,
        LINES=tiling.lines * device.overlaps_kernels,
        FOLLOWS_ROUTING=follows_routing,
        INTERPRETED=device.interpreted,
        OVERLAP=device.overlaps_kernels,
        num_warps=tiling.warps,
        num_stages=stages,
        maxnreg=tiling.registers,
    )
    return out
