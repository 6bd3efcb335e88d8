"""The encodings of safetensors checkpoints, whose scales are tensors of their own."""

import math

from splitserve.models.block_quantized import BitField, Encoding

SIGNED_BYTES = (*range(128), *range(-128, 0))
# Twice the values of FP4 (E2M1), which makes them whole numbers. So its scales are halved.
DOUBLED_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def _e4m3(code: int) -> float:
    exponent, mantissa = code >> 3 & 15, code & 7
    size = math.ldexp(mantissa + 8 * bool(exponent), max(exponent, 1) - 10)
    return math.nan if code & 127 == 127 else -size if code >> 7 else size


FP8 = Encoding("FP8", 1, 1, (BitField(0, 8),), tuple(map(_e4m3, range(256))))
INT8 = Encoding("INT8", 1, 1, (BitField(0, 8),), SIGNED_BYTES)
FP4 = Encoding("FP4", 2, 1, (BitField(0, 4),), DOUBLED_FP4)
INT4 = Encoding("INT4", 2, 1, (BitField(0, 4),), tuple(range(-8, 8)))

BY_CODES = {"fp8": FP8, "int8": INT8, "int4": INT4, "mxfp4": FP4, "nvfp4": FP4}  # `Scheme.codes`
