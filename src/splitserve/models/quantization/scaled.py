"""Matrices that are codes times scales: FP8, symmetric integers, MXFP4 and NVFP4.

Each tensor is named after the weight, with one of these ends:

    end             writer              holds
    (none)          most                a code in each byte, or two of FP4
    _packed         compressed-tensors  FP4 in bytes, or integers made unsigned in 32-bit words
    _blocks         gpt-oss             FP4, as [outputs, inputs / 32, 16]
    _scale          most                a scale for each block of outputs and inputs
    _scale_inv      DeepSeek            the same: it multiplies too
    _scales         gpt-oss             the same
    _scale_2        ModelOpt            what multiplies all of NVFP4's scales
    _global_scale   compressed-tensors  what divides them

The first of two codes in a byte is its low half. Scales of one byte, other than NVFP4's, are
exponents (E8M0).
"""

import numpy as np
from numpy.typing import NDArray

from splitserve.models.block_quantized import BlockQuantized, Factor
from splitserve.models.loader.named import NamedTensors
from splitserve.models.loader.stores import TensorInfo, numpy_dtype
from splitserve.models.loader.tensors import Module
from splitserve.models.quantization.encodings import BY_CODES, FP4
from splitserve.models.quantization.ggml import halved_powers_of_two
from splitserve.models.spec import Scheme
from splitserve.models.weights import WeightArray

_E4M3 = "float8_e4m3fn"
_EXPONENTS = ("uint8", "float8_e8m0fnu")


class ScaledReader:
    """Implements `Reader`."""

    def __init__(self, scheme: Scheme, tensors: NamedTensors, module: Module) -> None:
        self._scheme, self._store, self._first = scheme, tensors, module
        self._encoding = BY_CODES[scheme.codes]
        self._outputs, self._inputs = module.rows.stop, len(module.weight.inputs)
        self.tensors: dict[str, TensorInfo] = {}
        self._codes = self._expect_codes()
        self._scales = self._expect_scales()
        self._global = None
        if scheme.codes == "nvfp4":
            ends = ["_global_scale" if self._codes.endswith("_packed") else "_scale_2"]
            self._global = self._expect(ends, self._whole_row_shapes(), ["float32"])

    def read(self, module: Module, rows: range, columns: range) -> BlockQuantized:
        span = self._scheme.span or self._inputs
        scales = self._by_row(module, self._scales, rows, -(-self._inputs // span))
        if self._global:
            whole = self._by_row(module, self._global, rows, 1)
            halved = 0.5 / whole if self._global.endswith("_global_scale") else whole / 2
            factors: tuple[Factor, ...] = Factor(halved, self._inputs), Factor(scales, span)
        elif scales.itemsize == 1:
            halved = halved_powers_of_two(scales.view(np.uint8))
            factors = (Factor(halved if self._encoding is FP4 else halved + halved, span),)
        else:
            factors = (Factor(scales, span),)
        return BlockQuantized(self._encoding, self._blocks(module, rows), columns, factors)

    def _blocks(self, module: Module, rows: range) -> NDArray[np.uint8]:
        stored = self._store.read_own(module, module.path + self._codes, rows)
        count = -(-self._inputs // self._encoding.block_size)
        codes = stored.reshape(len(rows), -1).view(np.uint8)[:, :count, None]
        if stored.dtype == np.int32 and self._scheme.bits == 8:
            return codes ^ np.uint8(128)
        return codes

    def _by_row(self, module: Module, end: str, rows: range, spans: int) -> WeightArray:
        grid = self._store.read_own(module, module.path + end).reshape(-1, spans)
        height = self._scheme.height if len(grid) > 1 else self._outputs
        values = grid[np.arange(rows.start, rows.stop, rows.step) // height]
        return values.astype(numpy_dtype(self.tensors[end].dtype), copy=False)

    def _expect_codes(self) -> str:
        codes, outputs, inputs = self._scheme.codes, self._outputs, self._inputs
        if codes == "mxfp4" and self._has("_blocks"):
            return self._expect(["_blocks"], [(outputs, -(-inputs // 32), 16)], ["uint8"])
        if self._first.transposed:
            raise self._store.refusal(
                f"{self._first.values} is quantised and stored transposed, which is not "
                "supported; use the model's unquantised checkpoint"
            )
        if self._encoding is FP4:
            return self._expect(["", "_packed"], [(outputs, -(-inputs // 2))], ["uint8"])
        if codes == "int4" or (codes == "int8" and self._has("_packed")):
            words = -(-inputs * self._scheme.bits // 32)
            return self._expect(["_packed"], [(outputs, words)], ["int32"])
        return self._expect([""], [(outputs, inputs)], [_E4M3 if codes == "fp8" else "int8"])

    def _expect_scales(self) -> str:
        scheme, ends = self._scheme, ["_scale", "_scale_inv"]
        if scheme.span is None:
            return self._expect(ends, self._whole_row_shapes(), ["float32"])
        rows, spans = -(-self._outputs // scheme.height), -(-self._inputs // scheme.span)
        shapes = [(rows, spans), (rows, 1, spans, 1)]  # the second is ModelOpt's
        if scheme.height > 1:
            return self._expect(ends[::-1], shapes, ["float32", *_EXPONENTS])
        narrow = ("float32", "bfloat16", "float16", *_EXPONENTS)
        dtypes = {"nvfp4": (_E4M3,), "mxfp4": _EXPONENTS}.get(scheme.codes, narrow)
        return self._expect(["_scales"] if self._has("_blocks") else ends, shapes, [*dtypes])

    def _whole_row_shapes(self) -> list[tuple[int, ...]]:
        """By channel or by tensor."""
        return [(self._outputs, 1), (self._outputs,), (1, 1), (1,), ()]

    def _has(self, end: str) -> bool:
        return self._first.values + end in self._store

    def _expect(self, ends: list[str], shapes: list[tuple[int, ...]], dtypes: list[str]) -> str:
        """Of each list, what the checkpoint has, or else the first, which its refusal names."""
        module, end = self._first, next(filter(self._has, ends), ends[0])
        experts = (len(module.fused),) if module.fused else ()
        shapes = [experts + shape for shape in shapes]
        found = self._store.info(module.values + end) if self._has(end) else TensorInfo((), "")
        end = (module.values + end).removeprefix(module.path)
        self.tensors[end] = TensorInfo(
            found.shape if found.shape and found.shape in shapes else shapes[0],
            found.dtype if found.dtype in dtypes else dtypes[0],
        )
        return end
