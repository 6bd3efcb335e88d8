"""Every family and weight format in bfloat16, as published checkpoints run, on two threads."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from splitserve import LLM
from splitserve.models.loader.source import find_model
from splitserve.models.quantization.int8 import quantize
from testkit.checkpoints import SMOLLM
from tests.backends.compare import check_alone, check_together
from tests.models.cases import MODELS, NATIVE, PACKED, WINDOW, values
from tests.support.features import Checker, cases, generate
from tests.support.packing import Recipe, pack_checkpoint
from tests.support.ranks import Ranks


def check_logits(model, twin):
    check_together(Ranks(NATIVE, model, "bfloat16", threads=2), twin, "bfloat16", [3, 4 * WINDOW])
    divided = Ranks(NATIVE, model, "bfloat16", tp=3, pp=2, threads=2)
    check_alone(divided, twin, "bfloat16", [2 * WINDOW, 7, 1])


def check_features(model, twin, **options):
    """`twin` has the weights that `model` stands for, in a form that transformers loads."""
    chosen = cases(twin)
    with LLM(model, mode="split", threads=2, max_num_batched_tokens=23, **options) as llm:
        assert llm.status().dtype == "bfloat16"
        results = generate(llm, chosen)
    Checker(twin, "bfloat16").assert_all_right(chosen, results)


def saved_in_bfloat16(original, folder):
    from transformers import AutoModelForCausalLM

    shutil.copytree(original, folder)
    AutoModelForCausalLM.from_pretrained(original, dtype="bfloat16").save_pretrained(folder)
    return folder


def rounded_to_int8(original, folder):
    """A float32 checkpoint of the values that `--quantization int8` gives a Llama's weights."""
    shutil.copytree(original, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = {
        name: values(quantize(t, range(t.shape[1]))) if name.endswith("_proj.weight") else t
        for name, t in load_file(f"{original}/model.safetensors").items()
    }
    floats = {name: np.ascontiguousarray(t, np.float32) for name, t in tensors.items()}
    save_file(floats, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("name", MODELS)
def test_a_family_gives_transformers_logits(saved, name):
    check_logits(saved(name), saved(name))


@pytest.mark.parametrize("name", PACKED)
def test_a_packed_checkpoint_gives_transformers_logits(packed, name):
    check_logits(*packed(name))


# `tests/end_to_end/test_default_dtype.py` has Llama, on real weights.
@pytest.mark.parametrize(
    "name",
    ["qwen3"]
    + [pytest.param(n, marks=pytest.mark.heavy) for n in ("mistral", "qwen2", "opt-350m", "gpt2")],
)
def test_every_feature_is_right_in_a_family(saved, name, tmp_path):
    model = saved_in_bfloat16(saved(name), tmp_path / name)
    check_features(model, model)


@pytest.mark.heavy
@pytest.mark.parametrize(
    "recipe",
    [None, Recipe("awq", group_size=64), Recipe(group_size=64, act_order=True)],
    ids=["int8", "awq", "gptq"],
)
def test_every_feature_is_right_on_quantised_real_weights(tmp_path, recipe):
    original = find_model(SMOLLM).folder
    if recipe:
        check_features(*pack_checkpoint(original, tmp_path, recipe))
    else:
        check_features(SMOLLM, rounded_to_int8(original, tmp_path / "twin"), quantization="int8")
    shutil.rmtree(tmp_path)
