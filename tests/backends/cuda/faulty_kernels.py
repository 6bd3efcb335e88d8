"""One matmul, launched so as to have each fault that `machine_code.py` looks for."""

from functools import partial

import torch
import triton
import triton.language as tl


@triton.jit
def _matmul(out, codes, x, steps, TOKENS: tl.constexpr, LEFT_RUNNING: tl.constexpr):
    row, token = tl.arange(0, 64), tl.arange(0, TOKENS)
    sums = tl.full([64, TOKENS], 0.0, tl.float32)
    for step in range(steps):
        left = tl.load(codes + step * 4096 + row[:, None] * 64 + row[None, :])
        right = tl.load(x + step * 4096 + token[None, :] * 64 + row[:, None])
        if LEFT_RUNNING:
            sums = tl.dot(left.to(right.dtype), right, sums)
        else:
            sums += tl.dot(left.to(right.dtype), right) * step
    tl.store(out + token[None, :] * 64 + row[:, None], sums.to(tl.bfloat16))


def _launch(device, steps=32, tokens=16, left_running=False, **options):
    tensors = [torch.empty(16, dtype=t) for t in (torch.bfloat16, torch.uint8, torch.bfloat16)]
    device.launch(_matmul, (1,), *tensors, steps, tokens, left_running, **options)


CASES = {
    "sound": partial(_launch, num_stages=4),
    "spills": partial(_launch, tokens=64, maxnreg=64),
    "unbuffered": partial(_launch, num_stages=1),
    "single-buffered": partial(_launch, num_stages=2),
    # ptxas serialises this only if the loop may have no turn at all.
    "serialised": partial(_launch, left_running=True),
    "left-running": partial(_launch, left_running=True, steps=tl.constexpr(32), num_stages=4),
}
