"""The tiles of attention's kernels."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import triton
from packaging.version import Version

from splitserve.backends.cuda.device import Device
from splitserve.backends.cuda.kernels.tiles import dot_size
from splitserve.models.ops import AttentionParams

# Gluon changes between Triton's releases, so it is used only with those that it was checked on.
_HAS_KNOWN_GLUON = Version(triton.__version__).release[:2] <= (3, 9)
_WGMMA_ROWS = 64


@dataclass(frozen=True, kw_only=True)
class AttentionTiling:
    rows: int
    keys: int
    warps: int
    stages: int
    programs_per_processor: int
    fewest_keys: int
    on_hopper: bool = False  # for the kernel in `attention_hopper.py`


def most_rows(device: Device, head_dim: int, dtype: torch.dtype) -> int:
    """A program's sums live in registers. float32 has no matrix units, and needs more of them."""
    columns = dot_size(head_dim)
    if columns == 512:  # only `wgmma` leaves the queries in shared memory
        return _WGMMA_ROWS if dtype.itemsize == 2 and device.capability == 90 else dot_size(1)
    return dot_size(min(128, (16384 if dtype.itemsize == 2 else 4096) // columns))


def attention_tilings(
    device: Device, params: AttentionParams, dtype: torch.dtype, rope_dim: int = 0
) -> tuple[AttentionTiling, AttentionTiling]:
    """For decoding and for prefill. With `rope_dim`, for latent pages."""
    columns = dot_size(params.cache.head_dim)
    row_bytes, fewest_rows = (columns + rope_dim) * dtype.itemsize, dot_size(params.group_size)
    key_bytes = row_bytes * (1 if rope_dim else 2)

    def fitted(rows: int, most_keys: int) -> dict[str, Any]:
        """As many keys at a time as shared memory holds, with the next tile loading meanwhile."""
        if (rows, columns, rope_dim) == (_WGMMA_ROWS, 512, 0):  # three stages would hold 16 keys
            return {"rows": rows, "keys": 32, "warps": 8, "stages": 2}
        warps = 8 if rows * row_bytes >= 16384 else 4
        buffers = 3 if device.capability >= 90 else 2  # of three stages; the third is for `wgmma`
        for keys in (most_keys, most_keys // 2):
            if rows * row_bytes + keys * (buffers * key_bytes + 4 * rows) < device.shared_bytes:
                break
        keys = dot_size(keys)
        stages = 3 if rows * row_bytes + 2 * keys * key_bytes < device.shared_bytes else 2
        return {"rows": rows, "keys": keys, "warps": warps, "stages": stages}

    keys = dot_size(min(128 // dtype.itemsize, 32768 // key_bytes))
    decode = AttentionTiling(**fitted(fewest_rows, keys), programs_per_processor=6, fewest_keys=128)
    prefill = AttentionTiling(
        **fitted(max(fewest_rows, most_rows(device, columns, dtype)), keys),
        programs_per_processor=2,
        fewest_keys=1024,
    )
    if device.capability == 80 and dtype.itemsize == 4 and columns == 64:  # or it would spill
        prefill = replace(prefill, keys=16)
    if params.cache.quantization:  # codes are widened in registers, and on sm_80 by hand
        fewer = 4 if device.capability == 80 else 2
        prefill = replace(prefill, keys=dot_size(prefill.keys // fewer))
    if device.capability == 89 and params.cache.quantization == "fp8":  # or it would spill
        decode = replace(decode, keys=dot_size(decode.keys // 2))
    if rope_dim:  # a split's partial sums are as large as hundreds of its keys
        decode = replace(decode, programs_per_processor=2, fewest_keys=256)
    is_usual = dtype.itemsize == 2 and params.cache.head_dim in (64, 128) and prefill.rows == 128
    is_plain = not rope_dim and not params.cache.quantization
    if device.capability == 90 and is_usual and is_plain and _HAS_KNOWN_GLUON:
        prefill = replace(prefill, keys=128, warps=8, on_hopper=True)
    return decode, prefill
