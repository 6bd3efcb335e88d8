"""The self-check of a layer's experts, with its own weights; see `kernel_checks.py`."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from splitserve.backends.cuda.kernel_checks import as_multiplied, noise
from splitserve.backends.cuda.kernels.experts import Experts
from splitserve.backends.cuda.kernels.grouped_matmul import ExpertMatrices
from splitserve.backends.cuda.kernels.routing import Router
from splitserve.backends.cuda.packing import DeviceMatrix
from splitserve.backends.cuda.self_check import KernelCase
from splitserve.backends.reference.experts import Expert, mix, route
from splitserve.protocol.step import NULL_BLOCK

# How far rounding may move a score, and its sum with a correction bias, as shares of each.
_SCORE_ERROR, _SUM_ERROR = 1e-3, 1e-6
# The last bit of an activation may decide which way it rounds to FP8, whose steps are up to 1/8.
_FP8_TOLERANCE = 0.1


def check_experts(experts: Experts, counts: Sequence[int]) -> Iterator[KernelCase]:
    """A token whose choice rounding could change is made padding, which must give zeros."""
    router = experts.router
    x = noise(experts.device, router.weight.dtype, 2 * max(counts) + 8, router.weight.shape[1])
    logits = functional.linear(x.float(), router.weight.float(), router.bias)
    is_sure = _is_sure(logits, router)
    # A step of one token takes the first, so those that are sure begin.
    first = int(is_sure.int().argmax().clamp(max=max(counts)))
    x, logits, is_sure = (each[first:][: max(counts)].clone() for each in (x, logits, is_sure))
    is_sure[2::7] = False
    held = {number: _expert(experts, index) for index, number in enumerate(router.held)}
    choice = route(logits, router.routing, router.correction, router.scales)
    expected = mix(x.float(), choice, held, experts.activation).where(is_sure[:, None], 0.0)
    x[~is_sure] = torch.nan
    blocks, load = torch.where(is_sure, 0, NULL_BLOCK).int(), x.new_zeros(2, dtype=torch.int64)
    tolerance = _FP8_TOLERANCE if experts.down.fp8_arithmetic else 0.0
    for count in counts:
        run = partial(experts, x[:count], blocks, load)
        name = f"{len(held)} experts with {count} tokens"
        yield KernelCase(name, run, expected[:count], tolerance=tolerance)


def _expert(experts: Experts, index: int) -> Expert:
    def multiply(matrices: ExpertMatrices, outputs: slice, x: Tensor) -> Tensor:
        bias = None if matrices.bias is None else matrices.bias[index, outputs].float()
        if isinstance(matrix := matrices.matrix, DeviceMatrix):
            x = as_multiplied(x, matrix.expert(index))
        return functional.linear(x, matrices.floats(index, outputs), bias)

    columns, (gate, *_, up) = experts.down.shape[2], [*experts.gate_and_up] * 2
    return Expert(
        partial(multiply, gate, slice(columns)),
        partial(multiply, up, slice(-columns, None)),
        partial(multiply, experts.down, slice(None)),
    )


def _is_sure(logits: Tensor, router: Router) -> Tensor:
    """For each row, whether it keeps its experts when every error goes against them."""
    routing = router.routing
    scores = logits.softmax(1) if routing.scoring == "softmax" else logits.sigmoid()
    merit = scores if router.correction is None else scores + router.correction
    error = _SCORE_ERROR * scores + _SUM_ERROR * merit.abs() + torch.finfo(merit.dtype).tiny
    bounds = torch.stack([merit, merit - error, merit + error])
    bounds = bounds.view(3, len(merit), routing.groups, -1)
    is_sure = torch.ones_like(merit[:, 0], dtype=torch.bool)
    if routing.top_groups < routing.groups:
        is_kept, is_sure = _best(bounds.topk(2).values.sum(3), routing.top_groups)
        bounds = bounds.where(is_kept[..., None], -torch.inf)
    return is_sure & _best(bounds.flatten(2), routing.top_k)[1]


def _best(bounds: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Which are the best, and whether the least that they can be is above all of the rest."""
    merit, least, most = bounds
    is_best = torch.zeros_like(merit, dtype=torch.bool).scatter(1, merit.topk(count).indices, True)
    worst_kept = least.where(is_best, torch.inf).amin(1)
    return is_best, worst_kept > most.where(~is_best, -torch.inf).amax(1)
