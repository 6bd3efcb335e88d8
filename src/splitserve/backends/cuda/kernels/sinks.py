"""An attention sink: one more score in a head's softmax, which has no value."""

import triton
import triton.language as tl


@triton.jit
def add_sink(
    sink: tl.tensor, best: tl.tensor, total: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The new best score and sum of weights, and the factor for the weighted values.

    Of the items that share a span, only the one with a row's own key may add that row's.
    """
    sink *= 1.4426950408889634  # scores are powers of two
    new_best = tl.maximum(best, sink)
    shrink = tl.exp2(best - new_best)
    return new_best, total * shrink + tl.exp2(sink - new_best), shrink
