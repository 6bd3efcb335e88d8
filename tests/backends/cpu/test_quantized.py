"""Matmuls and lookups in every block-quantised format, against the format's own floats."""

import os
from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal

from splitserve.backends.cpu import _native
from splitserve.backends.cpu.packing import pack
from splitserve.models.weights import LinearWeights
from splitserve.protocol.step import Chunk
from testkit.block_formats import FORMATS, ggml_rows, random_matrix
from tests.backends.cpu.single_rank import relative_error

_MOST_ROWS = 80  # more than a block of rows


class Packed:
    """One matrix, in a program that multiplies by it and looks its rows up."""

    def __init__(self, matrix, isa="portable", dtype="float32"):
        limits = _native.Limits(
            vocab_size=matrix.outputs,
            positions=_MOST_ROWS,
            max_num_batched_tokens=_MOST_ROWS,
            max_num_seqs=1,
            max_logit_rows=1,
            blocks=1,
            block_size=_MOST_ROWS,
            windows=[_MOST_ROWS],
            state_blocks=[0],
        )
        pool, fd = _native.ThreadPool(1), os.memfd_create("weights")
        self._program = program = _native.Program(isa, _native.DType[dtype], limits, pool)
        try:
            packer = _native.Packer(fd, _native.DType[dtype], pool)
            [self.size_bytes] = pack(packer, [LinearWeights(matrix)], gated=False)
            packer.finish()
            self._weights = program.map_weights(fd, os.fstat(fd).st_size).matrix(self.size_bytes)
        finally:
            os.close(fd)
        self._width = len(matrix.inputs)

    def record_matmul(self):
        program, weights = self._program, self._weights
        self._input = program.rows(self._width, False)
        self._output = program.rows(weights.outputs, False)
        operands = program.operands(self._width, False)
        program.normalise(self._input, _native.Norm([], [], 0.0, False), operands)
        if weights.has_order:
            unordered, operands = operands, program.operands(weights.inputs, False)
            program.reorder(unordered, weights, operands)
        program.project(operands, weights, False, self._output)
        return self

    def times(self, rows):
        self._input.array()[: len(rows)] = rows
        self._program.run([Chunk(0, 0, [0] * len(rows), [[0]], [])])
        return self._output.array()[: len(rows)].copy()

    def look_up(self, indices):
        output = self._program.rows(self._width, False)
        self._program.embed(self._weights, 0, 1.0, None, output)
        self._program.run([Chunk(0, 0, indices, [[0]], [])])
        return output.array()[: len(indices)].copy()


def cut_matrices(name, rng):
    """Whole, as ranks cut it at a strip, and as they cut it anywhere."""
    matrix = random_matrix(name, 70, 512, rng)
    return [replace(matrix, inputs=x) for x in (range(288), range(208, 309), range(219, 290))]


def test_a_lookup_gives_exactly_the_formats_values(isa):
    rng, indices = np.random.default_rng(0), [0, 17, 40, 69]
    for name in FORMATS:
        for matrix in cut_matrices(name, rng):
            found = Packed(matrix, isa).look_up(indices)
            assert_array_equal(found, matrix.floats()[indices], f"{name} {matrix.inputs}")


def test_every_format_multiplies_and_a_row_has_the_same_bits_in_any_batch(isa, dtype):
    rng = np.random.default_rng(1)
    for name in FORMATS:
        for matrix, count in zip(cut_matrices(name, rng), (7, 13, _MOST_ROWS), strict=True):
            rows = rng.normal(size=(count, len(matrix.inputs))).astype(bfloat16).astype("f4")
            packed = Packed(matrix, isa, dtype).record_matmul()
            together = packed.times(rows)
            error = relative_error(together, rows.astype("f8") @ matrix.floats().T)
            is_exact = dtype == "float32" or name.startswith("FP8")
            assert error < (1e-6 if is_exact else 8e-3), (name, matrix.inputs)
            for few in (1, 2, 4, 7):
                assert_array_equal(packed.times(rows[-few:]), together[-few:], name)


@pytest.mark.parametrize("byte", [0x00, 0x7F, 0x80, 0xFF])
def test_the_largest_codes_times_the_largest_activations_do_not_saturate(isa, byte):
    rng = np.random.default_rng(2)
    for name in ("Q2_K", "Q3_K", "Q4_0", "Q5_0", "Q6_K", "Q8_0", "IQ4_NL", "MXFP4"):
        matrix = random_matrix(name, 16, 32, rng)
        matrix = replace(matrix, blocks=np.full_like(matrix.blocks, byte))
        rows = np.array([[1.0] * 32, [-1.0] * 32], np.float32)
        found = Packed(matrix, isa, "bfloat16").record_matmul().times(rows)
        assert_allclose(found, rows @ matrix.floats().T, atol=1e-4, err_msg=name)


def test_a_nan_or_an_infinity_reaches_every_output_of_its_row_alone(isa):
    rng = np.random.default_rng(3)
    for name in ("Q4_K", "Q6_K", "Q8_0"):
        rows = rng.normal(size=(6, 64)).astype("f4")
        rows[0, 3], rows[1, 40], rows[2, 63], rows[3], rows[4] = np.nan, np.inf, -np.inf, 0, 1e-42
        packed = Packed(random_matrix(name, 16, 64, rng), isa, "bfloat16").record_matmul()
        found = packed.times(rows)
        assert not np.isfinite(found[:3]).any()
        assert not found[3:5].any()
        assert np.isfinite(found[5]).all()


def test_codes_may_be_stored_transposed_as_in_awq():
    matrix = replace(
        random_matrix("INT8 by channel", 70, 50, np.random.default_rng(6)), inputs=range(3, 48)
    )
    transposed = replace(matrix, blocks=np.asfortranarray(matrix.blocks))
    assert_array_equal(Packed(transposed).look_up(list(range(70))), matrix.floats())


def test_packed_weights_are_about_the_size_of_the_files():
    rng = np.random.default_rng(4)
    for name in (name for name in FORMATS if " " not in name):
        ratio = (
            Packed(random_matrix(name, 64, 1024, rng)).size_bytes
            / ggml_rows(name, 64, 1024, rng).size
        )
        assert 1 <= ratio < (1.2 if name == "Q2_K" else 1.07), name


def test_fp8_weights_with_a_nan_are_refused():
    matrix = random_matrix("FP8 by channel", 20, 40, np.random.default_rng(5))
    matrix.blocks[19, 39] = 0xFF
    with pytest.raises(ValueError, match="include a NaN"):
        Packed(matrix)
