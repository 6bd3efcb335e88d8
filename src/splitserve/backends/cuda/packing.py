"""The layout of a quantised matrix on a device.

Inputs are sorted by group, and each group is padded to whole *units* of 16, 32 or 64 inputs. So a
kernel needs one scale for each output of a unit, however the checkpoint's groups were cut or
scattered. A *slice* is the units that share bytes: four with 2 bits, two with 4, and one with 8.

`block_format.py` has what differs for a `BlockQuantized` matrix, whose groups are its finest spans.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from splitserve.backends.cuda.block_format import (
    HIGH_BITS_IN_A_SLICE,
    BlockFormat,
    BlockPacker,
    is_fp8,
    low_bits,
)
from splitserve.backends.cuda.host_arrays import copy_source
from splitserve.backends.cuda.kernels.tiles import parts
from splitserve.models.block_quantized import BlockQuantized
from splitserve.models.weights import GroupQuantized, WeightFormat

PADDING = -1  # in `DeviceMatrix.order`
ZERO_MASK = 0x1FF

_UNITS = (64, 32, 16)
_FP8_UNITS = (128, 64, 32)
_SPARE_FOR_A_WIDER_UNIT = 1.07
_CODES_AT_ONCE = 1 << 25


@dataclass(frozen=True, kw_only=True)
class DeviceMatrix:
    """For a layer's experts, each tensor has a further first axis."""

    bits: int
    inputs: int  # before padding
    codes: Tensor  # uint8 [slices, outputs, unit], each unit in the order of `_interleaved`
    # int32 [groups, outputs]: a float32 scale with the zero point in place of its last nine bits.
    # Those are clear in any scale that was stored in 16 bits. With a `format`, see there.
    words: Tensor
    scales: Tensor | None  # float32 [groups, outputs], only if some scale needs those bits
    order: Tensor | None  # int32, the input at each place; None if each is at its own
    unit_groups: Tensor | None  # int32 [units]; None if each group has `group_units` of them
    group_units: int
    format: BlockFormat | None = None

    @property
    def fp8_arithmetic(self) -> bool:
        return self.format is not None and self.format.fp8_arithmetic

    @property
    def form(self) -> list[object]:
        """All that its kernels are compiled for."""
        return [getattr(each, "shape", each) for each in vars(self).values()]

    @property
    def outputs(self) -> int:
        return self.codes.shape[-2]

    @property
    def unit(self) -> int:
        return self.codes.shape[-1]

    def expert(self, index: int) -> "DeviceMatrix":
        tensors: dict[str, Any] = {
            name: each[index] for name, each in vars(self).items() if isinstance(each, Tensor)
        }
        return replace(self, **tensors)

    def whole_scales(self) -> Tensor:
        return (self.words & ~ZERO_MASK).view(torch.float32) if self.scales is None else self.scales

    def whole_unit_groups(self) -> Tensor:
        if self.unit_groups is not None:
            return self.unit_groups
        return self._count(len(self.codes) * 8 // self.bits) // self.group_units

    def whole_order(self) -> Tensor:
        if self.order is not None:
            return self.order
        places = self._count(len(self.codes) * 8 // self.bits * self.unit)
        return places.where(places < self.inputs, PADDING)

    def _count(self, stop: int) -> Tensor:
        return torch.arange(stop, dtype=torch.int32, device=self.codes.device)

    def floats(self, outputs: slice | Tensor) -> Tensor:
        """Those rows of the matrix that it stands for, in plain torch."""
        stored_at = _interleaved(np.arange(self.unit, dtype=np.int32), self.unit).argsort()
        shared, mask = self.codes[:, outputs].transpose(0, 1), (1 << self.bits) - 1
        codes = torch.stack([shared >> at & mask for at in range(0, 8, self.bits)], dim=2)
        groups, words = self.whole_unit_groups(), self.words[:, outputs]
        if self.format:
            values = self.format.floats(codes, self.bits, words, groups)
        else:
            zeros, scales = words & ZERO_MASK, self.whole_scales()[:, outputs]
            values = (codes.flatten(1, 2) - zeros.T[:, groups, None]) * scales.T[:, groups, None]
        by_place = values[..., stored_at.tolist()].flatten(1)
        if self.order is None:
            return by_place[:, : self.inputs]
        return by_place[:, self.order.argsort()[-self.inputs :]]


class _Layout(NamedTuple):
    """What follows from the inputs' groups alone."""

    unit: int
    held: NDArray[np.int32]  # the groups that have an input here
    sources: Tensor  # the input of each code, as they are stored
    order: Tensor | None
    unit_groups: Tensor | None
    group_units: int


def pack(
    matrices: Sequence[WeightFormat], place: torch.device, *, has_fp8: bool = False
) -> DeviceMatrix:
    """Quantised ones, one under another. Each must stack with the first.

    With `has_fp8`, a matrix in FP8 is to be multiplied in FP8.
    """
    return _pack(matrices, _layout(matrices[0], place, has_fp8), has_fp8)


def pack_experts(
    experts: Iterable[Sequence[WeightFormat]], place: torch.device, *, has_fp8: bool = False
) -> DeviceMatrix:
    """As `pack` for each in turn, along a new first axis. They must agree in format and shape."""
    packed: list[DeviceMatrix] = []
    last_groups = np.empty(0, np.int32)
    for matrices in experts:
        if not np.array_equal(groups := _groups(matrices[0]), last_groups):
            unit = packed[0].unit if packed else None
            layout, last_groups = _layout(matrices[0], place, has_fp8, unit), groups
        packed.append(_pack(matrices, layout, has_fp8))
        assert packed[-1].format == packed[0].format

    def stacked(tensors: list[Tensor], padding: int = 0) -> Tensor:
        """With act-order, a shard of each expert has groups of its own sizes."""
        if len({each.shape for each in tensors}) == 1:
            return torch.stack(tensors)
        return pad_sequence(tensors, batch_first=True, padding_value=padding)

    first = packed[0]
    scales = order = unit_groups = None
    if any(each.scales is not None for each in packed):
        scales = stacked([each.whole_scales() for each in packed])
    if any(each.order is not None for each in packed):
        order = stacked([each.whole_order() for each in packed], PADDING)
    form = first.codes.shape, first.group_units
    if any(m.unit_groups is not None or (m.codes.shape, m.group_units) != form for m in packed):
        unit_groups = stacked([each.whole_unit_groups() for each in packed])
    return replace(
        first,
        codes=stacked([each.codes for each in packed]),
        words=stacked([each.words for each in packed]),
        scales=scales,
        order=order,
        unit_groups=unit_groups,
        group_units=first.group_units if unit_groups is None else 1,
    )


def _to_device(values: NDArray[np.generic], place: torch.device) -> Tensor:
    return torch.from_numpy(np.array(values, order="C")).to(place)


def _finest_span(matrix: BlockQuantized) -> int:
    return min(each.span for each in matrix.scales)


def _groups(matrix: WeightFormat) -> NDArray[np.int32]:
    if isinstance(matrix, GroupQuantized):
        return matrix.groups
    assert isinstance(matrix, BlockQuantized)
    inputs = matrix.trimmed().inputs
    return np.arange(inputs.start, inputs.stop, dtype=np.int32) // _finest_span(matrix)


def _bits_and_units(matrix: WeightFormat, has_fp8: bool) -> tuple[int, Sequence[int]]:
    """Its bits in `DeviceMatrix.codes`, and the units that it may have."""
    if isinstance(matrix, GroupQuantized):
        return matrix.bits, _UNITS
    assert isinstance(matrix, BlockQuantized)
    bits = low_bits(matrix.encoding)
    if high_bits := matrix.encoding.bits - bits:
        return bits, [HIGH_BITS_IN_A_SLICE // high_bits // (8 // bits)]
    return bits, _FP8_UNITS if has_fp8 and is_fp8(matrix) else _UNITS


def _layout(
    matrix: WeightFormat, place: torch.device, has_fp8: bool, unit: int | None = None
) -> _Layout:
    groups, (bits, choices) = _groups(matrix), _bits_and_units(matrix, has_fp8)
    held, counts = np.unique(groups, return_counts=True)
    unit = unit or _widest_unit(counts, choices)
    units = -(-counts // unit)
    spare = (0, -units.sum() % (8 // bits))  # to fill the last slice
    if (units == 1).all():  # empty groups keep it regular
        held, units = np.pad(held, spare, "edge"), np.pad(units, spare, "edge")
        counts = np.pad(counts, spare)
    else:
        units[-1] += spare[1]
    order = np.full(units.sum() * unit, PADDING, np.int32)
    padding_before = np.cumsum(units * unit - counts) - (units * unit - counts)
    order[np.arange(len(groups)) + padding_before.repeat(counts)] = groups.argsort(kind="stable")
    is_in_order = np.array_equal(order[: len(groups)], np.arange(len(groups)))
    is_regular = (units[:-1] == units[0]).all() and units[-1] <= units[0]
    unit_groups = np.arange(len(held), dtype=np.int32).repeat(units)
    return _Layout(
        unit=unit,
        held=held,
        sources=_to_device(_interleaved(order.clip(0), unit), place),
        order=None if is_in_order else _to_device(order, place),
        unit_groups=None if is_regular else _to_device(unit_groups, place),
        group_units=int(units[0]),
    )


def _pack(matrices: Sequence[WeightFormat], layout: _Layout, has_fp8: bool) -> DeviceMatrix:
    if blocks := [each.trimmed() for each in matrices if isinstance(each, BlockQuantized)]:
        return _pack_blocks(blocks, layout, has_fp8 and is_fp8(blocks[0]))
    return _pack_groups([each for each in matrices if isinstance(each, GroupQuantized)], layout)


def _pack_blocks(matrices: Sequence[BlockQuantized], layout: _Layout, in_fp8: bool) -> DeviceMatrix:
    """The file's own bytes go to the device, a few rows at a time, and are rearranged there."""
    first, sources, unit = matrices[0], layout.sources, layout.unit
    packer = BlockPacker(matrices, layout.held * _finest_span(first), sources, unit, in_fp8)
    bits, outputs = low_bits(first.encoding), sum(each.outputs for each in matrices)
    codes = sources.new_empty(len(sources) * bits // 8 // unit, outputs, unit, dtype=torch.uint8)
    words = sources.new_empty(packer.word_rows, outputs)
    done, count = 0, parts(_CODES_AT_ONCE, len(sources))
    for matrix in matrices:
        for at in range(0, matrix.outputs, count):
            units, their_words = packer(matrix.map_rows(itemgetter(slice(at, at + count))))
            codes[:, done : done + len(units)] = _joined(units)
            words[:, done : done + len(units)] = their_words.T
            done += len(units)
    return DeviceMatrix(
        bits=bits,
        inputs=len(first.inputs),
        codes=codes,
        words=words,
        scales=None,
        order=layout.order,
        unit_groups=layout.unit_groups,
        group_units=layout.group_units,
        format=packer.format,
    )


def _pack_groups(matrices: Sequence[GroupQuantized], layout: _Layout) -> DeviceMatrix:
    scales = np.concatenate([each.scales[:, layout.held] for each in matrices]).T
    zeros = np.concatenate([each.zeros[:, layout.held] for each in matrices]).T
    scale_bits, place = scales.view(np.int32), layout.sources.device
    return DeviceMatrix(
        bits=matrices[0].bits,
        inputs=len(matrices[0].groups),
        codes=_packed_codes(matrices, layout.sources, layout.unit),
        words=_to_device(scale_bits & ~ZERO_MASK | zeros, place),
        scales=_to_device(scales, place) if (scale_bits & ZERO_MASK).any() else None,
        order=layout.order,
        unit_groups=layout.unit_groups,
        group_units=layout.group_units,
    )


def _widest_unit(counts: NDArray[np.intp], choices: Sequence[int]) -> int:
    padded = {unit: (-(-counts // unit)).sum() * unit for unit in choices}
    allowed = _SPARE_FOR_A_WIDER_UNIT * min(padded.values())
    return next(unit for unit in choices if padded[unit] <= allowed)


def _interleaved(order: NDArray[np.int32], unit: int) -> NDArray[np.int32]:
    """Four threads share a row of a matrix unit's operand, and take two inputs each in turn.

    So each gets a quarter of a unit's bytes in one load, with a pair in bytes 0 and 2, or 1 and 3.
    """
    return order.reshape(-1, unit // 16, 2, 4, 2).transpose(0, 3, 1, 4, 2).ravel()


def _joined(units: Tensor) -> Tensor:
    """From `[outputs, slices, units in a slice, unit]` to `[slices, outputs, unit]`."""
    joined, count = units[:, :, 0], units.shape[2]
    for part in range(1, count):
        joined = joined | units[:, :, part] << part * 8 // count
    return joined.transpose(0, 1)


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
            packed[:, done : done + len(rows)] = _joined(codes)
            done += len(rows)
    return packed
