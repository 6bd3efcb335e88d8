"""Checkpoints with experts: each way to store them, what is refused, and dummy weights."""

import json
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from splitserve.backends.reference import backend
from splitserve.errors import ModelError
from splitserve.models.loader.checkpoint import open_weights
from splitserve.models.loader.source import find_model
from splitserve.models.loader.stores import SafetensorsStore
from splitserve.models.weights import Dense
from testkit.checkpoints import VOCAB_SIZE, make_model
from tests.backends.compare import check_alone, tokens
from tests.models.cases import BACK_ENDS, MODELS, NATIVE, TRITON, WINDOW, linear, loaded, values
from tests.models.conftest import Folder
from tests.support.ranks import REFERENCE, Ranks

FAMILIES = ["granitemoe", "mixtral", "qwen3-moe", "gpt-oss", "minimax-m2"]
CHUNKS = [2 * WINDOW, 7, 1]
UP = "model.layers.1.mlp.experts.6.up_proj"


@pytest.mark.parametrize("target", BACK_ENDS)
@pytest.mark.parametrize("name", FAMILIES)
def test_whole_experts_on_each_rank_give_transformers_logits_in_bfloat16(saved, name, target):
    ranks = Ranks(target, saved(name), "bfloat16", tp=3, expert_parallel=True)
    check_alone(ranks, saved(name), "bfloat16", CHUNKS)


@pytest.mark.parametrize("target", TRITON)
@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_with_experts_gives_transformers_logits_with_triton(saved, name, target):
    check_alone(Ranks(target, saved(name)), saved(name), "float32", [WINDOW + 2, 1])


@pytest.mark.parametrize("name", FAMILIES)
def test_a_tiny_model_uses_every_expert_of_every_layer(saved, name):
    """Or the comparisons with transformers would leave some of them out."""
    ranks, choices = routed(saved(name), tokens(100))
    assert [len(np.unique(each)) for each in choices] == [ranks.spec.experts.routing.count] * 3


def routed(model, prompt):
    """The ranks, and each layer's `[tokens, top_k]` experts."""
    ranks = Ranks(REFERENCE, model)
    with mock.patch.object(backend, "mix", wraps=backend.mix) as mix:
        ranks.logits(prompt, [len(prompt)])
    return ranks, [call.args[1].experts.numpy() for call in mix.call_args_list]


@pytest.mark.parametrize("name", ["granitemoe", "mixtral", "qwen3-moe", "minimax-m2"])
def test_experts_load_as_transformers_holds_them_too(saved, name, tmp_path):
    model_type, keys = MODELS[name]
    fused = make_model(tmp_path, model_type, fused=True, **keys)
    for folder in (fused, saved(name)):
        names = SafetensorsStore([Path(folder, "model.safetensors")]).tensors
        assert any(each.endswith("gate_up_proj") for each in names) == (folder == fused)
    check_alone(Ranks(NATIVE, fused, tp=2), saved(name), "float32", CHUNKS)


def test_int8_quantises_the_experts_and_not_the_router(saved):
    weights = loaded(saved("granitemoe"), quantization="int8").load()
    assert linear(weights, "expert_up", 1, experts=range(3, 4)).matrix.bits == 8
    assert isinstance(linear(weights, "router", 1).matrix, Dense)


def test_finding_a_model_reads_one_expert_of_each_layer(packed):
    with mock.patch.object(
        SafetensorsStore, "read", autospec=True, side_effect=SafetensorsStore.read
    ) as read:
        find_model(packed("gptq-experts-and-router")[0])
    names = [call.args[1] for call in read.call_args_list]
    assert {name.split(".")[5] for name in names if ".experts." in name} == {"0"}


@pytest.fixture
def gptq_experts(packed, tmp_path):
    return Folder(packed("gptq-experts-and-router")[0], tmp_path / "model")


def without_an_expert(tensors):
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(UP)}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (without_an_expert, "lack layers.1.mlp.experts.6.up_proj"),
        (
            lambda ts: without_an_expert(ts) | {f"{UP}.weight": np.zeros((64, 96), np.float32)},
            "and layers.1.mlp.experts.6.up_proj is quantised; use a checkpoint that quantises all",
        ),
        (
            lambda ts: ts | {f"{UP}.scales".replace("6", "8"): ts[f"{UP}.scales"]},
            "hold 'layers.1.mlp.experts.8.up_proj.scales'",
        ),
    ],
    ids=["missing", "in floats", "extra"],
)
def test_one_wrong_expert_is_refused_by_name(gptq_experts, change, cause):
    gptq_experts.rewrite(change)
    assert cause in gptq_experts.refusal()


def test_an_experts_groups_are_checked_as_it_loads(gptq_experts):
    gptq_experts.rewrite(lambda ts: ts | {f"{UP}.g_idx": np.full(96, 3, np.int32)})
    weights = open_weights(find_model(gptq_experts.path))
    with pytest.raises(ModelError, match="names a group beyond its 3"):
        linear(weights, "expert_up", 1, experts=range(6, 7))


def test_fused_experts_that_the_config_miscounts_are_refused_with_both_shapes(saved, tmp_path):
    folder = Folder(saved("granitemoe"), tmp_path / "model")
    folder.configure(intermediate_size=64)
    assert "has shape [5, 192, 96], and config.json calls for [5, 128, 96]" in folder.refusal()


@pytest.mark.parametrize("quantization", [None, "gptq"])
def test_dummy_experts_differ_and_are_the_same_in_every_layout(saved, quantization):
    model = loaded(saved("gpt-oss"), dummy_weights=True, quantization=quantization)
    first, second = (linear(model.load(), "expert_up", 0, experts=range(n, n + 1)) for n in (0, 1))
    assert not np.array_equal(values(first.matrix), values(second.matrix))
    whole = Ranks(NATIVE, model).logits(tokens(9), [8, 1])
    for expert_parallel in (False, True):
        divided = Ranks(NATIVE, model, tp=3, expert_parallel=expert_parallel)
        np.testing.assert_allclose(divided.logits(tokens(9), [8, 1]), whole, atol=1e-4)


@pytest.mark.parametrize("family", ["qwen3_moe", "minimax_m2"])
def test_dummy_weights_spread_a_prompt_over_the_experts(tmp_path, family):
    keys = {"model_type": family, "vocab_size": VOCAB_SIZE, "num_hidden_layers": 12}
    keys |= {"hidden_size": 512, "num_attention_heads": 8, "head_dim": 64, "num_local_experts": 16}
    keys |= {"intermediate_size": 32, "moe_intermediate_size": 32, "num_experts_per_tok": 4}
    (tmp_path / "config.json").write_text(json.dumps(keys))
    _, choices = routed(loaded(tmp_path, dummy_weights=True), list(range(256)))
    loads = np.array([np.bincount(each.ravel(), minlength=16) for each in choices])
    assert loads.min() > 64 / 2  # the mean is 64, and chance alone spreads it by 7
    assert loads.max() < 64 * 1.5
