"""Running a rank's kernels against plain torch before it serves, and remembering that they passed.

A compiler or a driver can make a kernel wrong on one kind of GPU alone, and nothing else would show
it. `kernel_checks.py` has the cases.
"""

import hashlib
import logging
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from splitserve.backends.cuda.device import Device
from splitserve.errors import ConfigError

logger = logging.getLogger("splitserve")

# A row's error over its length. Rounding costs a fraction of this, and one wrong term far more.
_TOLERANCE = {torch.float32: 2e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}


class KernelCase(NamedTuple):
    kernel: str  # as an error names it
    run: Callable[[], Tensor]  # may be called many times
    expected: Tensor  # rows lie along its last axis; integers must match exactly
    can_be_captured: bool = True
    tolerance: float = 0.0  # if it needs more than its dtype's


# Makes its cases one at a time, so that only one holds memory.
KernelCheck = Callable[[], Iterable[KernelCase]]


def run_self_check(device: Device, checks: Mapping[str, KernelCheck], dtype: torch.dtype) -> None:
    """Each key of `checks` describes all that its kernels are compiled for."""
    record = _record_of_a_pass(device, [str(dtype), *checks])
    if record.exists():
        return
    is_complete = True
    for check in checks.values():
        for case in check():
            _run_case(device, case, _TOLERANCE[dtype])
            is_complete &= bool(case.expected.isfinite().all())  # a checkpoint may hold NaN
        device.memory()  # which gives back what its graphs took
    logger.info("the kernels match plain torch on %s", device.versions)
    if is_complete:
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(f"{device.versions}\n")


def _record_of_a_pass(device: Device, shapes: list[str]) -> Path:
    """Beside the compiled kernels. Any change to this package's code asks for a new check."""
    digest = hashlib.sha256(repr((device.versions, triton.__version__, shapes)).encode())
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return Path(triton.knobs.cache.dir, "splitserve-self-check", digest.hexdigest())


def _run_case(device: Device, case: KernelCase, tolerance: float) -> None:
    def compare(result: Tensor, how: str) -> None:
        if wrong := _wrong_rows(result, case.expected, max(tolerance, case.tolerance)):
            raise ConfigError(
                f"the self-check failed: the kernel for {case.kernel}, run {how}, differs from "
                f"plain torch in {wrong} of {case.expected[..., 0].numel()} rows on "
                f"{device.versions} and Triton {triton.__version__}; install another version of "
                "torch and Triton, or use --device cpu, and please report this"
            )

    compare(result := case.run(), "eagerly")
    if case.can_be_captured:

        def run_into_result() -> None:
            result.copy_(case.run())

        replay = device.capture(run_into_result)
        result.fill_(1)
        replay()
        compare(result, "in a CUDA graph")


def _wrong_rows(result: Tensor, expected: Tensor, tolerance: float) -> int:
    if not expected.is_floating_point():
        return int((result != expected).any(-1).sum())
    error, length = (result.float() - expected).norm(dim=-1), expected.norm(dim=-1)
    return int((~(error <= tolerance * length) & length.isfinite()).sum())
