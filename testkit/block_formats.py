"""Random matrices in each block-quantised format, with weights of about a given size."""

from dataclasses import replace

import ml_dtypes
import numpy as np

from splitserve.models.block_quantized import BlockQuantized, Factor
from splitserve.models.quantization import encodings
from splitserve.models.quantization.ggml import GGML_TYPES, halved_powers_of_two

SAFETENSORS_FORMATS = ("FP8 by channel", "FP8 by block", "INT8 by channel", "FP4 MX", "FP4 NV")
FORMATS = (*GGML_TYPES, *SAFETENSORS_FORMATS)
_FLOAT16_STARTS = {
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2)),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q6_K": (208,),
}


def ggml_rows(name, outputs, inputs, rng, size=0.05):
    """`[outputs, bytes]` as a GGUF file has them. `inputs` is a whole number of blocks."""
    kind = GGML_TYPES[name]
    shape = outputs, inputs // kind.encoding.block_size, kind.encoding.block_bytes
    blocks = rng.integers(0, 256, shape, np.uint8)
    rows = blocks.reshape(outputs, -1)
    if name == "MXFP4":
        blocks[..., 0] = 125 + round(np.log2(size)) + rng.integers(0, 2, shape[:2])
        return rows
    halves = [blocks[..., at : at + 2].view(np.float16) for at in _FLOAT16_STARTS.get(name, (0,))]
    for half in halves:
        half[:] = rng.uniform(0.5, 1.5, half.shape) * rng.choice((-1, 1), half.shape)
    gain = size / kind.matrix(rows, range(inputs)).floats().std()
    for half in halves:
        half *= gain
    return rows


def random_matrix(name, outputs, inputs, rng, size=0.05):
    """Its stored rows are padded to whole blocks."""
    if name in GGML_TYPES:
        stored = inputs + -inputs % GGML_TYPES[name].encoding.block_size
        return GGML_TYPES[name].matrix(ggml_rows(name, outputs, stored, rng, size), range(inputs))
    encoding = getattr(encodings, name.split()[0])
    blocks = rng.integers(0, 256, (outputs, -(-inputs // encoding.block_size), 1), np.uint8)
    if encoding is encodings.FP8:
        blocks[blocks & 127 == 127] = 0  # NaN

    def factor(span, dtype=np.float32):
        return Factor(rng.uniform(0.5, 1.5, (outputs, -(-inputs // span))).astype(dtype), span)

    if name == "FP4 MX":
        exponents = rng.integers(0, 2, (outputs, -(-inputs // 32))) + 125 + round(np.log2(size))
        scales = Factor(halved_powers_of_two(exponents.astype(np.uint8)), 32)
        return BlockQuantized(encoding, blocks, range(inputs), (scales,))
    first = factor(128 if name == "FP8 by block" else inputs)
    second = (factor(16, ml_dtypes.float8_e4m3fn),) if name == "FP4 NV" else ()
    matrix = BlockQuantized(encoding, blocks, range(inputs), (first, *second))
    gain = np.float32(size / matrix.floats().std())
    return replace(matrix, scales=(Factor(first.values * gain, first.span), *second))
