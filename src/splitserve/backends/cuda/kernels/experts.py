"""A layer's experts, in five kernels: the router, routing, gate and up, down, and the weighted sum.

The host never learns the routes. Every launch depends only on the number of tokens, so a CUDA
graph serves any routing.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from splitserve.backends.cuda.device import Device
from splitserve.backends.cuda.kernels import rows
from splitserve.backends.cuda.kernels.expert_tilings import ExpertTilings, expert_tilings
from splitserve.backends.cuda.kernels.grouped_matmul import ExpertMatrices, grouped_matmul
from splitserve.backends.cuda.kernels.routing import Router, Routes, combine, route
from splitserve.models.ops import ActivationKind, ClampedSwiGLU


@dataclass(frozen=True)
class Experts:
    device: Device
    router: Router
    gate_and_up: Sequence[ExpertMatrices]  # in one, unless their formats differ
    down: ExpertMatrices
    activation: ActivationKind | ClampedSwiGLU

    def __call__(
        self, x: Tensor, blocks: Tensor, load: Tensor, router_x: Tensor | None = None
    ) -> Tensor:
        """This rank's part of the sum. `route` describes the arguments."""
        return self.apply(x, self.route(x if router_x is None else router_x, blocks, load))

    def route(self, x: Tensor, blocks: Tensor, load: Tensor) -> Routes:
        return route(self.device, x, self.router, blocks, load, self.tilings(len(x)))

    def apply(self, x: Tensor, routes: Routes) -> Tensor:
        device, tilings = self.device, self.tilings(len(x))
        up = partial(grouped_matmul, device, x, routes=routes, tiling=tilings.up)
        if len(self.gate_and_up) == 1:
            inner = up(self.gate_and_up[0], activation=self.activation, follows_routing=True)
        else:
            both = torch.cat([up(each, follows_routing=True) for each in self.gate_and_up], dim=1)
            inner = rows.activate(device, both, self.activation, gated=True)
        down = grouped_matmul(device, inner, self.down, routes, tilings.down, follows_routing=False)
        return combine(device, down, routes)

    def tilings(self, count: int) -> ExpertTilings:
        weight, matrices = self.router.weight, (*self.gate_and_up, self.down)
        is_packed = not all(isinstance(each.matrix, Tensor) for each in matrices)
        share = self.router.routing.top_k / len(weight)
        return expert_tilings(self.device, count, share, weight.dtype, is_packed=is_packed)

    def warm_up_counts(self, most: int) -> list[int]:
        """Steps of these many tokens launch every kernel that one of up to `most` can."""
        counts = [min(most, (1 << power) + 1) for power in range(most.bit_length())]
        return sorted({self.tilings(count): count for count in reversed([1, *counts])}.values())
