"""How a layer's router picks each token's experts, and weighs them."""

from typing import Literal

import msgspec


class Routing(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """From a row of the router's logits, in float32:

    1. The scores are their softmax over all the experts, or the sigmoid of each.
    2. Add any correction bias. It decides the choice, and is no part of the weights.
    3. Experts form `groups` equal runs. Keep the `top_groups` whose best two sum highest.
    4. Choose the best `top_k` experts that are left. In a tie, the lowest number wins.
    5. Their weights are their scores, divided by `sum + 1e-20` if `renormalise`, times `scale`.
    """

    count: int
    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    correction_bias: bool = False
    groups: int = 1
    top_groups: int = 1
    renormalise: bool = True
    scale: float = 1.0
