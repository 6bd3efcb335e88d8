"""The layout of a quantised matrix on a device.

Inputs are sorted by group, and each group is padded to whole *units* of 16, 32 or 64 inputs. So a
kernel needs one scale for each output of a unit, however the checkpoint's groups were cut or
scattered. A *slice* is the units that share bytes: two with 4 bits, and one with 8.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from splitserve.backends.cuda.host_arrays import copy_source
from splitserve.backends.cuda.kernels.tiles import parts
from splitserve.models.weights import GroupQuantized

PADDING = -1  # in `DeviceMatrix.order`
ZERO_MASK = 0x1FF

_UNITS = (64, 32, 16)
_SPARE_FOR_A_WIDER_UNIT = 1.07
_CODES_AT_ONCE = 1 << 25


@dataclass(frozen=True, kw_only=True)
class DeviceMatrix:
    bits: int
    inputs: int  # before padding
    codes: Tensor  # uint8 [slices, outputs, unit], each unit in the order of `_interleaved`
    # int32 [groups, outputs]: a float32 scale with the zero point in place of its last nine bits.
    # Those are clear in any scale that was stored in 16 bits.
    words: Tensor
    scales: Tensor | None  # float32 [groups, outputs], only if some scale needs those bits
    order: Tensor | None  # int32, the input at each place; None if each is at its own
    unit_groups: Tensor | None  # int32 [units]; None if each group has `group_units` of them
    group_units: int

    @property
    def outputs(self) -> int:
        return self.codes.shape[1]

    @property
    def unit(self) -> int:
        return self.codes.shape[2]

    def floats(self, outputs: slice) -> Tensor:
        """Those rows of the matrix that it stands for, in plain torch."""
        codes = self.codes[:, outputs]
        parts = [codes & 15, codes >> 4] if self.bits == 4 else [codes]
        units = torch.stack(parts, dim=1).flatten(0, 1)
        groups = self.unit_groups
        if groups is None:
            groups = torch.arange(len(units), device=codes.device) // self.group_units
        words = self.words[:, outputs]
        scales = (words & ~ZERO_MASK).view(torch.float32)
        scales = scales if self.scales is None else self.scales[:, outputs]
        values = (units - (words & ZERO_MASK)[groups, :, None]) * scales[groups, :, None]
        by_place = values.transpose(0, 1).flatten(1)
        if self.order is None:
            return by_place[:, : self.inputs]
        return by_place[:, self.order.argsort()[-self.inputs :]]


def pack(matrices: Sequence[GroupQuantized], place: torch.device) -> DeviceMatrix:
    """One under another. Each must stack with the first."""
    bits, groups = matrices[0].bits, matrices[0].groups
    held, counts = np.unique(groups, return_counts=True)
    unit = _widest_unit(counts)
    units = -(-counts // unit)
    units[-1] += units.sum() % (8 // bits)  # to fill the last slice
    order = np.full(units.sum() * unit, PADDING, np.int32)
    padding_before = np.cumsum(units * unit - counts) - (units * unit - counts)
    order[np.arange(len(groups)) + padding_before.repeat(counts)] = groups.argsort(kind="stable")
    is_in_order = np.array_equal(order[: len(groups)], np.arange(len(groups)))
    is_regular = (units[:-1] == units[0]).all() and units[-1] <= units[0]

    scales = np.concatenate([each.scales[:, held] for each in matrices]).T
    zeros = np.concatenate([each.zeros[:, held] for each in matrices]).T
    scale_bits = scales.view(np.int32)

    def to_device(values: NDArray[np.generic]) -> Tensor:
        return torch.from_numpy(np.array(values, order="C")).to(place)

    return DeviceMatrix(
        bits=bits,
        inputs=len(groups),
        codes=_packed_codes(matrices, to_device(_interleaved(order.clip(0), unit)), unit),
        words=to_device(scale_bits & ~ZERO_MASK | zeros),
        scales=to_device(scales) if (scale_bits & ZERO_MASK).any() else None,
        order=None if is_in_order else to_device(order),
        unit_groups=None
        if is_regular
        else to_device(np.arange(len(held), dtype="i4").repeat(units)),
        group_units=int(units[0]),
    )


def _widest_unit(counts: NDArray[np.intp]) -> int:
    padded = {unit: (-(-counts // unit)).sum() * unit for unit in _UNITS}
    allowed = _SPARE_FOR_A_WIDER_UNIT * min(padded.values())
    return next(unit for unit in _UNITS if padded[unit] <= allowed)


def _interleaved(order: NDArray[np.int32], unit: int) -> NDArray[np.int32]:
    """Four threads share a row of a matrix unit's operand, and take two inputs each in turn.

    So each gets a quarter of a unit's bytes in one load, with a pair in bytes 0 and 2, or 1 and 3.
    """
    return order.reshape(-1, unit // 16, 2, 4, 2).transpose(0, 3, 1, 4, 2).ravel()


def _packed_codes(matrices: Sequence[GroupQuantized], order: Tensor, unit: int) -> Tensor:
    """A few rows at a time, so that the device never holds much unpacked."""
    per_byte = 8 // matrices[0].bits
    slices, outputs = len(order) // (per_byte * unit), sum(len(each.codes) for each in matrices)
    packed = order.new_empty(slices, outputs, unit, dtype=torch.uint8)
    done, count = 0, parts(_CODES_AT_ONCE, len(order))
    for matrix in matrices:
        for first in range(0, len(matrix.codes), count):
            rows = copy_source(matrix.codes[first : first + count], order.device)
            codes = rows.to(order.device).index_select(1, order).view(-1, slices, per_byte, unit)
            joined = codes[:, :, 0] | (codes[:, :, 1] << 4) if per_byte == 2 else codes[:, :, 0]
            packed[:, done : done + len(rows)] = joined.transpose(0, 1)
            done += len(rows)
    return packed
