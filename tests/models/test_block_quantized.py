import gguf
import ml_dtypes
import numpy as np
import pytest

from splitserve.models.quantization.encodings import DOUBLED_FP4, FP8
from splitserve.models.quantization.ggml import GGML_TYPES
from testkit.block_formats import FORMATS, ggml_rows, random_matrix


@pytest.mark.parametrize("name", GGML_TYPES)
def test_a_ggml_type_has_the_bits_of_the_gguf_library(name):
    rows = ggml_rows(name, 5, 768, np.random.default_rng(0))
    expected = gguf.dequantize(rows, gguf.GGMLQuantizationType[name])
    assert 0.02 < expected.std() < 0.2
    assert np.array_equal(GGML_TYPES[name].matrix(rows, range(768)).floats(), expected)


def test_the_levels_of_fp8_and_fp4_are_those_of_ml_dtypes():
    codes = np.arange(256, dtype=np.uint8)
    fp8 = codes.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    assert np.array_equal(FP8.levels, fp8, equal_nan=True)
    fp4 = codes[:16].view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    assert np.array_equal(DOUBLED_FP4, 2 * fp4)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("inputs", [range(96), range(300, 530), range(517, 700)])
def test_any_rows_and_columns_keep_their_values(name, inputs):
    whole = random_matrix(name, 6, 700, np.random.default_rng(1))
    part = type(whole)(whole.encoding, whole.blocks, inputs, whole.scales, whole.offsets)
    part = part.map_rows(lambda rows: rows[[4, 1]])
    expected = whole.floats()[[4, 1], inputs.start : inputs.stop]
    assert np.array_equal(part.floats(), expected)
    assert np.array_equal(part.trimmed().floats(), expected)
    assert part.trimmed().blocks.size < part.blocks.size
