"""Whole models whose weights are block-quantised, each in a format of its own."""

import pytest

from splitserve.models.layers.mlp import MLPSpec
from tests.backends.cases import ODD, experts
from tests.backends.compare import check_alone
from tests.backends.sandwich import SandwichModel
from tests.backends.synthetic import Blocks


def applies_to(target):
    return target.name.startswith("native")


def _formats(**names):
    return {weight: Blocks(name) for weight, name in names.items()}


MODELS = {
    "stacks-and-tables": SandwichModel(
        _formats(tokens="Q6_K", query="Q4_K", key="Q4_K", value="Q5_0", attention_out="FP4 NV")
        | _formats(gate="IQ4_XS", up="IQ4_XS", down="Q2_K", input_tokens="Q5_1"),
        ODD | {"tied_embeddings": True},
        windows=(None, None),
        per_layer_size=21,
    ),
    "experts": SandwichModel(
        _formats(query="Q8_0", key="Q8_0", value="Q8_0", head="FP8 by channel")
        | _formats(expert_gate="Q3_K", expert_up="FP8 by block", expert_down="MXFP4"),
        experts=experts(3, size=96, shared=MLPSpec(size=64, activation="silu", gated=True)),
    ),
}


@pytest.mark.parametrize("case", MODELS)
def test_a_model_may_mix_formats_and_be_cut_inside_their_blocks(start, dtype, case):
    check_alone(start(MODELS[case], tp=2, pool_tokens=64), MODELS[case], dtype, [21, 1, 2])
