"""Finding a recurrent state in its pages, and its chunks in the lists of `state_list.py`.

A key head's numbers are a `[key_dim, value_dim]` matrix for each of its value heads, and then the
convolution's last inputs, the oldest first. Each input is a query, a key and the values.
"""

import triton
import triton.language as tl

from splitserve.backends.cuda.state_list import STATE_FIELDS

_STATE_FIELDS = tl.constexpr(STATE_FIELDS)


@triton.jit
def read_item(items: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, ...]:
    item = items + _STATE_FIELDS * (1 + index)
    row, tokens, start = tl.load(item).to(tl.int64), tl.load(item + 1), tl.load(item + 2)
    return row, tokens, start, tl.load(item + 3), tl.load(item + 4), tl.load(item + 5)


@triton.jit
def state_at(
    pages: tl.tensor,
    block_stride: tl.tensor,
    table: tl.tensor,
    number: tl.tensor,
    is_wanted: tl.tensor,
    PAGE: tl.constexpr,
) -> tl.tensor:
    """The address of each `number` of the key head whose page in block 0 is `pages`."""
    block = tl.load(table + number // PAGE, mask=is_wanted, other=0)
    return pages + (block.to(tl.int64) * block_stride + number % PAGE)
