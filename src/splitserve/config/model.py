"""The number formats that a model can run in."""

from typing import Literal

DType = Literal["bfloat16", "float16", "float32"]
KVQuantization = Literal["fp8", "int8"]
DTYPE_BYTES: dict[DType, int] = {"bfloat16": 2, "float16": 2, "float32": 4}

QuantizationMethod = Literal[
    "int8", "fp8", "awq", "gptq", "compressed-tensors", "fbgemm_fp8", "modelopt", "mxfp4", "gguf"
]
