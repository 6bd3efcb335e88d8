"""What the conformance suite can't show of the experts: padding, ties, tilings and the load."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from splitserve.backends.cuda.expert_checks import check_experts
from splitserve.backends.cuda.kernels.experts import Experts
from splitserve.backends.cuda.kernels.grouped_matmul import ExpertMatrices
from splitserve.backends.cuda.kernels.routing import Router
from splitserve.backends.cuda.packing import pack_experts
from splitserve.backends.cuda.self_check import _TOLERANCE, _run_case
from splitserve.backends.reference.experts import route
from splitserve.errors import ConfigError
from splitserve.models.ops import ClampedSwiGLU
from splitserve.models.routing import Routing
from splitserve.protocol.expert_load import ExpertLoad
from splitserve.protocol.step import NULL_BLOCK, Chunk, StepPlan
from tests.backends.cases import EXPERTS
from tests.backends.cuda.test_matmul import columns
from tests.backends.cuda.workload import start_worker
from tests.backends.synthetic import Packing
from tests.support.devices import make_device

GROUPED = Routing(count=512, top_k=10, scoring="sigmoid", groups=8, top_groups=3, scale=2.5)


def experts_of(device, routing, dtype, *, held=None, hidden=48, size=40, packing=None):
    held, random = held or range(routing.count), np.random.default_rng(0)

    def floats(*shape):
        values = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
        return (values * shape[-1] ** -0.5).to(device.place, dtype)

    def shard(outputs, inputs, seed):
        """With act-order, each expert's has groups of its own sizes."""
        form = packing if packing.order is None else replace(packing, order=seed)
        return columns(form.matrix(random, outputs, 2 * inputs, inputs**-0.5), slice(inputs))

    def matrices(outputs, inputs):
        if packing is None:
            return ExpertMatrices(floats(len(held), outputs, inputs), floats(len(held), outputs))
        shards = ([shard(outputs, inputs, number)] for number in held)
        return ExpertMatrices(pack_experts(shards, device.place), None)

    router = Router(routing, held, floats(routing.count, hidden))
    both, down = matrices(2 * size, hidden), matrices(hidden, size)
    return Experts(device, router, [both], down, ClampedSwiGLU(1.702, 1.5))


def check(experts, counts):
    for case in check_experts(experts, counts):
        assert case.expected.any(), "no token was routed"
        _run_case(experts.device, case, _TOLERANCE[experts.router.weight.dtype])


def routes_of(experts, x, blocks=None):
    blocks = torch.tensor(blocks or [0] * len(x), dtype=torch.int32, device=x.device)
    load = blocks.new_zeros(2, dtype=torch.int64)
    return experts.route(x, blocks, load), load.tolist()


@pytest.mark.parametrize("packing", [None, Packing(4, 32, order=0)], ids=["float", "int4"])
def test_every_tiling_gives_the_same_result(device, packing):
    routing = Routing(count=4, top_k=2)
    experts = experts_of(device, routing, torch.bfloat16, held=range(1, 3), packing=packing)
    check(experts, experts.warm_up_counts(300))


def test_the_most_experts_are_chosen_as_the_reference_does_and_ties_go_to_the_lowest(device):
    experts = experts_of(device, GROUPED, torch.float32, held=range(100, 300), hidden=16, size=16)
    weight = experts.router.weight
    weight.copy_((8 * weight).round() / 8)  # so that the logits are exact, and many are equal
    x = torch.eye(8, 16, device=device.place)
    x[7] = 0
    chosen = route(x @ weight.T, GROUPED)
    routes, _ = routes_of(experts, x)
    is_held = (chosen.experts >= 100) & (chosen.experts < 300)
    assert torch.equal(routes.experts, (chosen.experts - 100).where(is_held, -1).int())
    torch.testing.assert_close(routes.weights, chosen.weights)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_padding_goes_to_no_expert_and_a_row_of_any_values_to_real_ones(device, scoring, value):
    routing = Routing(count=6, top_k=3, scoring=scoring, groups=3, top_groups=2)
    x = torch.full((3, 48), value, device=device.place)
    experts = experts_of(device, routing, torch.float32)
    routes, load = routes_of(experts, x, [NULL_BLOCK, 5, NULL_BLOCK])
    padding, real, _ = routes.experts.tolist()
    assert padding == [-1] * 3
    assert len(set(real) & set(range(6))) == 3
    assert (load, routes.counts.sum()) == ([3, 3], 3)


def test_the_self_check_passes_a_router_whose_experts_nearly_tie_and_names_a_wrong_one(device):
    experts = experts_of(device, Routing(count=4, top_k=1), torch.float32)
    weight, launch = experts.router.weight, device.launch
    weight[1] = weight[0]

    def favouring(amount):
        def biased(kernel, grid, *arguments, **constants):
            launch(kernel, grid, *arguments, **constants)
            if kernel.__name__ == "_router_logits":
                arguments[0][0, :, 1::2] += amount

        return biased

    device.launch = favouring(1e-4)
    check(experts, [24])
    device.launch = favouring(0.5)
    with pytest.raises(ConfigError, match="the kernel for 4 experts with 24 tokens"):
        check(experts, [24])


def test_the_load_counts_neither_padding_nor_the_start(device):
    model = EXPERTS["all-chosen"]
    worker = start_worker(device, model, "float32", step_tokens=16, max_seqs=2)
    assert worker.backend.expert_load() == ExpertLoad()
    worker.step(StepPlan([], [], [Chunk(0, 0, [7] * 11, [[1]], [])]))
    device.compute.fence()()
    assert worker.backend.expert_load() == ExpertLoad(tokens=33, reads=3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "packing"),
    [(torch.bfloat16, None), (torch.bfloat16, Packing(4, 128)), (torch.float16, Packing(8, 32, 0))],
    ids=["float", "int4", "int8-scattered"],
)
def test_experts_of_a_real_size_are_right_and_give_the_same_bits_each_time(dtype, packing):
    shape = {"held": range(8, 24), "hidden": 2048, "size": 768, "packing": packing}
    experts = experts_of(make_device("gpu"), Routing(count=32, top_k=4), dtype, **shape)
    check(experts, [*experts.warm_up_counts(4096), 4096])
    [case] = check_experts(experts, [3000])
    assert all(torch.equal(case.run(), case.run()) for _ in range(5))
