"""Programmatic dependent launch: on Hopper, a kernel starts while the one before it still runs.

That hides the gaps between a decode step's many short kernels. A kernel takes part by having the
constant `OVERLAP`. It must wait before it writes anything or reads what a kernel wrote, and it must
wait at least once, since the next kernel counts on everything before it being complete.
"""

import triton
import triton.language as tl
from triton.language.extra import cuda


@triton.jit
def start_next_kernel(OVERLAP: tl.constexpr) -> None:
    if OVERLAP:
        cuda.gdc_launch_dependents()


@triton.jit
def wait_for_last_kernel(OVERLAP: tl.constexpr) -> None:
    if OVERLAP:
        cuda.gdc_wait()
