"""Weights keep their values, whatever type and strides they arrive in."""

import os

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_array_equal

from splitserve.backends.cpu import _native
from splitserve.protocol.step import Chunk

TYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": bfloat16}


def packed_and_read_back(table, dtype):
    rows, width = table.shape
    limits = _native.Limits(
        vocab_size=rows,
        positions=rows,
        max_num_batched_tokens=rows,
        max_num_seqs=1,
        max_logit_rows=1,
        blocks=1,
        block_size=rows,
        windows=[rows],
        state_blocks=[0],
    )
    pool, fd = _native.ThreadPool(2), os.memfd_create("weights")
    program = _native.Program("portable", _native.DType[dtype], limits, pool)
    part = (table.view(f"u{table.itemsize}"), _native.DType[table.dtype.name], None)
    packer = _native.Packer(fd, _native.DType[dtype], pool)
    offset = packer.pack([part], gated=False)
    packer.finish()
    matrix = program.map_weights(fd, os.fstat(fd).st_size).matrix(offset)
    os.close(fd)
    output = program.rows(width, per_logit_row=False)
    program.embed(matrix, 0, 1.0, None, output)
    program.run([Chunk(0, 0, list(range(rows)), [[0]], [])])
    return output.array()


def converted(table, dtype):
    with np.errstate(invalid="ignore", over="ignore"):
        return table.astype(np.float32).astype(TYPES[dtype]).astype(np.float32)


@pytest.mark.parametrize("source", ["float16", "bfloat16"])
def test_every_16_bit_value_converts_as_in_numpy(source, dtype):
    table = np.arange(1 << 16, dtype=np.uint16).view(TYPES[source]).reshape(256, 256)
    assert_array_equal(packed_and_read_back(table, dtype), converted(table, dtype))


def test_float32_rounds_to_nearest_with_ties_to_even():
    high = np.arange(1 << 16, dtype=np.uint32)[:, None] << 16
    table = (high | np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)).view(np.float32)
    table = table.reshape(768, 512)
    assert_array_equal(packed_and_read_back(table, "bfloat16"), converted(table, "bfloat16"))


@pytest.mark.parametrize("source", TYPES)
def test_any_strides_and_alignment_will_do(source, dtype):
    table = np.random.default_rng(0).normal(size=(67, 301)).astype(TYPES[source])
    unaligned = np.frombuffer(b"\0" + table.tobytes(), table.dtype, offset=1).reshape(table.shape)
    for view in (table.T, table[3:40, 5:270], table[::-2, ::3], unaligned):
        assert_array_equal(packed_and_read_back(view, dtype), converted(view, dtype))
