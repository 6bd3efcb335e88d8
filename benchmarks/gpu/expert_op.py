"""The experts op alone, under the loads with which aiconfigurator timed vLLM's.

`balanced` deals tokens to experts in turn. `power_law_A` draws each expert's share from a power law
of exponent A, and is the mean of five draws; ours come from another generator than theirs.
vLLM's time starts from the chosen experts. Ours also has the router's matmul and the choice.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks.gpu.bench import DTYPE
from splitserve.backends.cuda.device import Device
from splitserve.backends.cuda.kernels.experts import Experts
from splitserve.backends.cuda.kernels.grouped_matmul import ExpertMatrices
from splitserve.backends.cuda.kernels.routing import Router
from splitserve.models.layers.experts import ExpertsSpec

_DRAWS = 5
_CHOSEN_LOGIT = 4.0


def random_experts(device: Device, spec: ExpertsSpec, hidden: int) -> Experts:
    """Their router's logits are a token's first values."""
    count, like = spec.routing.count, {"dtype": getattr(torch, DTYPE), "device": device.place}

    def matrices(outputs: int, inputs: int) -> ExpertMatrices:
        values = torch.empty(count, outputs, inputs, **like).normal_(0, inputs**-0.5)
        return ExpertMatrices(values, None)

    router = Router(spec.routing, range(count), torch.eye(count, hidden, **like))
    both, down = matrices(2 * spec.size, hidden), matrices(hidden, spec.size)
    return Experts(device, router, [both], down, spec.activation)


def expert_calls(experts: Experts, tokens: int, load: str) -> list[Callable[[], torch.Tensor]]:
    """One for each draw. They can be captured."""
    weight, top_k = experts.router.weight, experts.router.routing.top_k
    (count, hidden), random = weight.shape, np.random.default_rng(0)
    if load == "balanced":
        draws = [_balanced(tokens, count, top_k)]
    else:
        exponent = float(load.removeprefix("power_law_"))
        draws = [_power_law(random, tokens, count, top_k, exponent) for _ in range(_DRAWS)]
    blocks, totals = weight.new_zeros(tokens).int(), weight.new_zeros(2).long()
    calls = []
    for chosen in draws:
        x = weight.new_empty(tokens, hidden).normal_()
        x[:, :count] = 0
        x.scatter_(1, torch.from_numpy(chosen).to(x.device), _CHOSEN_LOGIT)
        calls.append(partial(experts, x, blocks, totals))
    return calls


def _balanced(tokens: int, count: int, top_k: int) -> NDArray[np.int64]:
    stride = -(-count // top_k)
    first = np.arange(tokens) * max(stride, tokens) // tokens
    return (first[:, None] + stride * np.arange(top_k)) % count


def _power_law(
    random: np.random.Generator, tokens: int, count: int, top_k: int, exponent: float
) -> NDArray[np.int64]:
    pairs, power = tokens * top_k, 1 - exponent
    least, most = (1, 0.8 * tokens) if pairs > count else (0.01, 2)
    shares = random.uniform(*sorted([least**power, most**power]), count) ** (1 / power)
    sizes = np.minimum(np.round(pairs * shares / shares.sum()), tokens).astype(np.int64)
    # What rounding and the cap leave over goes to, or comes from, the least used experts.
    while missing := pairs - sizes.sum():
        able = [each for each in sizes.argsort() if 0 <= sizes[each] + np.sign(missing) <= tokens]
        sizes[able[: abs(missing)]] += np.sign(missing)
    # No expert has more pairs than there are tokens, so none lands twice in a row of the result.
    return np.ascontiguousarray(np.arange(count).repeat(sizes).reshape(top_k, tokens).T)
