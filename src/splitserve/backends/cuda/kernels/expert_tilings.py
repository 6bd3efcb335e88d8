"""The tiles of the experts' kernels. They follow from a step's tokens, never its routing."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from splitserve.backends.cuda.device import Device
from splitserve.backends.cuda.kernels.packed_sums import has_wgmma
from splitserve.backends.cuda.kernels.tiles import power_of_two


class ProductTiling(NamedTuple):
    tokens: int
    outputs: int
    inputs: int  # of float weights; packed ones go a slice at a time
    warps: int
    stages: int
    lines: int = 0  # of 128 bytes, that are prefetched from each row of float weights

    @property
    def registers(self) -> int | None:
        """For each thread. With no limit, ptxas aims lower for a small tile, and spills."""
        return 128 if self.tokens * self.outputs <= 2048 else None


@dataclass(frozen=True)
class ExpertTilings:
    router: ProductTiling
    router_splits: int
    routed_rows: int  # that one program chooses experts for
    up: ProductTiling
    down: ProductTiling


def expert_tilings(
    device: Device, count: int, share: float, dtype: torch.dtype, *, is_packed: bool
) -> ExpertTilings:
    """For `count` tokens, of which the average expert gets `share`."""
    count = power_of_two(count)
    rows, tile = count * share, ProductTiling
    if dtype.itemsize == 4:  # it has no matrix units, and needs more registers
        only = tile(16, 64, 32, 4, 3)
        return ExpertTilings(only, 4, 8, only, only)
    router = tile(64, 32, 64, 4, 4), 2, 8
    if count <= 256:  # the interpreter's time goes by programs
        router = tile(16, 16, 128, 2, 3, 4), 8, 8 if device.interpreted else 1
    if count <= 16 or rows <= 4:
        up, down = tile(16, 64, 128, 4, 4), tile(16, 64, 128, 4, 3, 4)
        if is_packed:
            up = down = tile(16, 128, 64, 4, 5)
    elif rows <= 32 or not has_wgmma(device):
        up = down = tile(32, 128, 64, 4, 4) if is_packed else tile(64, 128, 64, 4, 3)
    elif is_packed:
        up = down = tile(128, 128, 64, 8, 4)
    else:
        up, down = tile(128, 256, 64, 8, 4), tile(128, 128, 64, 8, 3)
    return ExpertTilings(*router, up, down)
