"""Putting weights on a device, and the matmuls that they take part in."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from splitserve.backends.cuda import kernel_checks
from splitserve.backends.cuda.device import Device
from splitserve.backends.cuda.expert_checks import check_experts
from splitserve.backends.cuda.expert_weights import load_experts
from splitserve.backends.cuda.host_arrays import copy_source
from splitserve.backends.cuda.kernels.dense import DENSE_COUNTS, dense_matmul
from splitserve.backends.cuda.kernels.experts import Experts
from splitserve.backends.cuda.kernels.matmul import PackedMatmul, warm_up_counts
from splitserve.backends.cuda.kernels.routing import Router
from splitserve.backends.cuda.packing import pack
from splitserve.backends.cuda.self_check import KernelCheck
from splitserve.models import ops
from splitserve.models.weights import (
    Dense,
    GroupQuantized,
    LinearWeights,
    WeightArray,
    Weights,
    can_stack,
)

Matmul = Callable[[Tensor], Tensor]


class DeviceWeights:
    def __init__(self, device: Device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self.checks: dict[str, KernelCheck] = {}
        self._warm_ups: dict[str, tuple[Matmul, int, list[int]]] = {}

    def load(self, dtype: torch.dtype, *parts: WeightArray) -> Tensor:
        """One under another. They go straight to their places, so the device holds no spare."""
        sizes = [len(part) for part in parts]
        shape = (sum(sizes), *parts[0].shape[1:])
        whole = torch.empty(shape, dtype=dtype, device=self._device.place)
        for place, part in zip(whole.split(sizes), parts, strict=True):  # type: ignore[no-untyped-call]
            place.copy_(copy_source(part, whole.device))
        return whole

    def matmul(self, parts: Sequence[LinearWeights], max_rows: int) -> Matmul:
        """Their outputs side by side: in one matmul if their formats allow it."""
        if not can_stack(parts):
            matmuls = [self.matmul([part], max_rows) for part in parts]
            return lambda x: torch.cat([matmul(x) for matmul in matmuls], dim=1)
        biases = [part.bias for part in parts if part.bias is not None]
        assert len(biases) in (0, len(parts))
        bias = self.load(self._dtype, *biases) if biases else None
        match parts[0].matrix:
            case Dense():
                values = (p.matrix.values for p in parts if isinstance(p.matrix, Dense))
                return self.dense(self.load(self._dtype, *values), bias, max_rows)
            case GroupQuantized():
                matrices = [p.matrix for p in parts if isinstance(p.matrix, GroupQuantized)]
                matrix = pack(matrices, self._device.place)
                matmul, shape = (
                    PackedMatmul(self._device, matrix, bias),
                    (matrix.outputs, matrix.inputs),
                )
                form = [getattr(each, "shape", each) for each in vars(matrix).values()]
                name, counts = f"a {matrix.bits}-bit matmul", warm_up_counts(max_rows)
                return self._register(name, form, matmul, matrix.floats, bias, shape, counts)

    def dense(self, weight: Tensor, bias: Tensor | None, max_rows: int) -> Matmul:
        matmul, (outputs, inputs) = partial(dense_matmul, self._device, weight, bias), weight.shape
        counts = sorted({min(count, max_rows) for count in DENSE_COUNTS})
        shape, floats = (outputs, inputs), weight.__getitem__
        return self._register("a matmul", [], matmul, floats, bias, shape, counts)

    def experts(self, weights: Weights, op: ops.Experts, max_rows: int) -> Experts:
        device, dtype = self._device, self._dtype
        matrix, bias = weights.linear(op.router)
        assert isinstance(matrix, Dense)
        correction = weights.floats(op.correction_bias) if op.correction_bias else None
        stored = bias, correction, weights.floats(op.scales) if op.scales else None
        vectors = [None if each is None else self.load(torch.float32, each) for each in stored]
        router = Router(op.routing, op.held, self.load(dtype, matrix.values), *vectors)
        gate_and_up = load_experts(weights, [op.gate, op.up], dtype, device.place)
        [down] = load_experts(weights, [op.down], dtype, device.place)
        experts = Experts(device, router, gate_and_up, down, op.activation)

        def run(x: Tensor) -> Tensor:
            blocks, load = x.new_zeros(len(x), dtype=torch.int32), x.new_zeros(2, dtype=torch.int64)
            return experts(x, blocks, load)

        counts, forms = experts.warm_up_counts(max_rows), [m.form for m in (*gate_and_up, down)]
        absent = [each is None for each in stored]
        key = f"experts {op.routing, op.held, op.activation, absent, forms, counts}"
        self._warm_ups[key] = run, len(op.router.inputs), counts
        self.checks[key] = partial(check_experts, experts, counts)
        return experts

    def warm_up(self) -> None:
        """A matmul's kernels depend on its rows, so a few steps would not compile all."""
        for matmul, inputs, counts in self._warm_ups.values():
            for count in counts:
                matmul(torch.zeros(count, inputs, dtype=self._dtype, device=self._device.place))

    def _register(
        self,
        name: str,
        form: list[object],
        matmul: Matmul,
        floats: Callable[[slice], Tensor],
        bias: Tensor | None,
        shape: tuple[int, int],
        counts: list[int],
    ) -> Matmul:
        """Matmuls that agree in all but their values share their kernels."""
        name = f"{name} by {shape[0]} x {shape[1]} weights"
        key = f"{name} {form} {counts} {bias is None}"
        self._warm_ups[key] = matmul, shape[1], counts
        self.checks[key] = partial(
            kernel_checks.matmul,
            self._device,
            name,
            matmul,
            floats,
            bias,
            shape,
            counts,
            self._dtype,
        )
        return matmul
