"""Writing and reading KV pages in plain torch, whether they are exact or quantised."""

from typing import NamedTuple

import torch
from torch import Tensor

from splitserve.backends.base import BackendSetup
from splitserve.models.cache_groups import SCALE_BYTES, KVCacheSpec, LatentCacheSpec

CODE_TYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
LARGEST_CODES = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0}
SMALLEST_SCALE = 1e-30


def hadamard(size: int) -> Tensor:
    """An orthogonal matrix of ones, minus ones and zeros, but for its scale.

    Keys have a few channels far larger than the rest, which would leave the rest few int8 levels.
    This spreads each over the head. Queries take it too, so no score changes.
    """
    if size % 2:
        return torch.eye(size)
    half, pair, mixed = size // 2, torch.tensor([[1.0, 1.0], [1.0, -1.0]]), torch.ones(1, 1)
    while half % (2 * len(mixed)) == 0:
        mixed = torch.kron(pair, mixed)
    return torch.kron(pair, torch.kron(torch.eye(half // len(mixed)), mixed))


def quantize(x: Tensor, codes: torch.dtype) -> tuple[Tensor, Tensor]:
    """The codes of each vector along the last axis, and its bfloat16 scale."""
    largest = x.abs().amax(-1, keepdim=True)
    scales = (largest / LARGEST_CODES[codes]).clamp(min=SMALLEST_SCALE).bfloat16()
    # Rounding the scale moves the largest value by less than half a level, so none overflows.
    levels = x / scales.float()
    return (levels if codes.is_floating_point else levels.round()).to(codes), scales


class Pages(NamedTuple):
    """One part of a layer's pages: keys, values, latent vectors or rotary keys."""

    values: Tensor  # [blocks, heads, slots, size]
    scales: Tensor | None  # [blocks, heads, slots, 1]

    @classmethod
    def of_layer(
        cls, setup: BackendSetup, layer: int, spec: KVCacheSpec | LatentCacheSpec
    ) -> list["Pages"]:
        slot, slots = setup.cache_slot(layer), setup.block_size
        pages = torch.from_numpy(setup.kv_of(slot.group))[:, slot.layer]
        dtype = CODE_TYPES[spec.quantization] if spec.quantization else getattr(torch, setup.dtype)
        values = pages.view(dtype)[..., : slots * spec.token_values]
        if isinstance(spec, KVCacheSpec):
            parts = torch.unflatten(values, 2, (2, slots, -1)).unbind(2)
        else:
            parts = torch.unflatten(values, 2, (slots, -1)).tensor_split([spec.rank], 3)
        if not spec.quantization:
            return [cls(part, None) for part in parts]
        scales = pages[..., -slots * SCALE_BYTES :].view(torch.bfloat16)
        return list(map(cls, parts, torch.unflatten(scales, 2, (slots, 2)).chunk(2, 3)))

    def write(self, blocks: Tensor, slots: Tensor, x: Tensor) -> None:
        """`x` is `[tokens, heads, size]`."""
        if self.scales is not None:
            x, self.scales[blocks, :, slots] = quantize(x, self.values.dtype)
        self.values[blocks, :, slots] = x.to(self.values.dtype)

    def read(self, blocks: Tensor, slots: Tensor) -> Tensor:
        x = self.values[blocks, :, slots].float()
        return x if self.scales is None else x * self.scales[blocks, :, slots]
