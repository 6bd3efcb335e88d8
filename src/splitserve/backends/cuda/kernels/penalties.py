"""Rule 2 of `Backend.sample`, from token counts that stay on the device.

A slot of counts has a word for each token: twice its times in the output, plus 1 if the prompt has
it. A step's `histories` is a `HISTORY` record for each row with penalties, and then their tokens,
as `known_token` takes them.
"""

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from splitserve.backends.cuda.device import Device
from splitserve.backends.cuda.kernels.rows import known_token
from splitserve.backends.cuda.kernels.sampling import PARAMS_WORDS, load_float
from splitserve.backends.cuda.kernels.tiles import parts, power_of_two

HISTORY = np.dtype(
    [
        ("row", "i4"),
        ("slot", "i4"),
        ("origin", "i4"),  # the token at a position is `histories[origin + position]`
        ("counted", "i4"),  # the slot has the positions before this one. At 0 it holds anything
        ("settled", "i4"),  # it gains those before this one. Only one of its rows may add any
        ("end", "i4"),  # the rest count for this row alone
        ("prompt_length", "i4"),
    ]
)
_WORDS = tl.constexpr(HISTORY.itemsize // 4)


@triton.jit
def _count_tokens(
    counts: tl.tensor, histories: tl.tensor, VOCAB: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    record = histories + _WORDS * tl.program_id(0)
    slot = counts + tl.load(record + 1).to(tl.int64) * VOCAB
    tokens = histories + tl.load(record + 2)
    counted, settled, prompt_length = tl.load(record + 3), tl.load(record + 4), tl.load(record + 6)
    if (counted == 0) & (settled > 0):
        for column in range(0, VOCAB, COLUMNS):
            each = column + tl.arange(0, COLUMNS)
            tl.store(slot + each, 0, mask=each < VOCAB)
    tl.debug_barrier()  # one thread adds to what another has cleared
    for first in range(counted, settled, COLUMNS):
        position = first + tl.arange(0, COLUMNS)
        is_new, is_prompt = position < settled, position < prompt_length
        word = slot + tl.load(tokens + position, mask=is_new, other=0)
        tl.atomic_or(word, 1, mask=is_new & is_prompt, sem="relaxed")
        tl.atomic_add(word, 2, mask=is_new & ~is_prompt, sem="relaxed")


@triton.jit
def _apply_penalties(
    logits: tl.tensor,
    counts: tl.tensor,
    histories: tl.tensor,
    sampling_params: tl.tensor,
    sampled: tl.tensor,
    VOCAB: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    record = histories + _WORDS * tl.program_id(1)
    row, slot = tl.load(record).to(tl.int64), tl.load(record + 1).to(tl.int64)
    tokens, settled = histories + tl.load(record + 2), tl.load(record + 4)
    prompt_length = tl.load(record + 6)
    token = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    word = tl.load(counts + slot * VOCAB + token, mask=token < VOCAB, other=0)
    word = tl.where(settled > 0, word, 0)
    for position in range(settled, tl.load(record + 5)):
        last = known_token(tl.load(tokens + position), sampled)
        word = tl.where(token == last, tl.where(position < prompt_length, word | 1, word + 2), word)

    params = sampling_params + PARAMS_WORDS * row
    repetition, times = load_float(params + 6), word >> 1
    cost = tl.where(times > 0, load_float(params + 7) + load_float(params + 8) * times, 0.0)
    scores = logits + row * VOCAB + token
    score = tl.load(scores, mask=word > 0, other=0.0)
    score = tl.where(score > 0, score / repetition, score * repetition)
    tl.store(scores, score - cost, mask=word > 0)


def apply_penalties(
    device: Device,
    logits: Tensor,
    counts: Tensor,
    histories: Tensor,
    records: int,
    sampling_params: Tensor,
    sampled: Tensor,
) -> None:
    """Bring `counts` up to date, and penalise. `sampled` has the last step's tokens."""
    vocab = logits.shape[1]
    columns = min(max(power_of_two(vocab), 256), 2048)  # a token of its own for each thread
    sizes = {"VOCAB": vocab, "COLUMNS": columns, "num_warps": 8}
    device.launch(_count_tokens, (records,), counts, histories, **sizes)
    device.launch(
        _apply_penalties,
        (parts(vocab, columns), records),
        *(logits, counts, histories, sampling_params, sampled),
        **sizes,
    )
