"""Every family and weight format in bfloat16, as published checkpoints run, on two threads."""

import functools
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from splitserve import LLM, SamplingParams
from splitserve.models.loader.source import find_model
from splitserve.models.quantization.int8 import quantize
from testkit.checkpoints import SMOLLM, VOCAB_SIZE, random_prompt
from testkit.oracle import Oracle, oracle
from tests.backends.compare import check_alone, check_together, tokens_for
from tests.models.cases import MODELS, NATIVE, PACKED, WINDOW, values
from tests.support.features import Case, Checker, cases, generate
from tests.support.packing import Recipe, pack_checkpoint
from tests.support.ranks import Ranks


def check_logits(model, twin):
    check_together(Ranks(NATIVE, model, "bfloat16", threads=2), twin, "bfloat16", [3, 4 * WINDOW])
    divided = Ranks(NATIVE, model, "bfloat16", tp=3, pp=2, threads=2)
    check_alone(divided, twin, "bfloat16", [2 * WINDOW, 7, 1])


def check_features(model, twin, load=oracle, **options):
    """`twin` has the weights that `model` stands for, in a form that transformers loads."""
    chosen = cases(twin)
    with LLM(model, mode="split", threads=2, max_num_batched_tokens=23, **options) as llm:
        assert llm.status().dtype == "bfloat16"
        results = generate(llm, chosen)
    Checker(twin, "bfloat16", load).assert_all_right(chosen, results)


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


def test_the_check_accepts_the_other_expert_only_where_two_nearly_tie(saved):
    model, params = saved("granitemoe"), SamplingParams(temperature=0, max_tokens=1, logprobs=3)
    prompt = random_prompt(200, 0)
    prompt = prompt[: np.flatnonzero(oracle(model).near_ties(prompt))[-1] + 1]
    check = Checker(model, "bfloat16")
    check._tolerance = 1e-4  # so that only the choice of expert can explain a difference

    def assert_right(row):
        logprobs, best = row - np.logaddexp.reduce(row), np.argsort(-row)[:3].tolist()
        entry = {t: SimpleNamespace(logprob=logprobs[t], rank=n) for n, t in enumerate(best, 1)}
        text = oracle(model).tokenizer.decode(best[:1], skip_special_tokens=True)
        fields = {"token_ids": best[:1], "logprobs": [entry], "finish_reason": "length"}
        outputs = [SimpleNamespace(index=0, text=text, **fields)]
        result = SimpleNamespace(prompt_token_ids=prompt, outputs=outputs)
        check.assert_right(Case(prompt, params), result)

    usual, other = (
        oracle(model).logits(prompt)[-1],
        next(oracle(model).logits_past_a_near_tie(prompt)),
    )
    assert np.abs(usual - other).max() > 0.01
    assert_right(usual)
    assert_right(other)
    with pytest.raises(AssertionError):
        assert_right((usual + other) / 2)
    clear = tokens_for(model, 9, 0, VOCAB_SIZE)
    assert not list(oracle(model).logits_past_a_near_tie(clear))


@pytest.mark.heavy
@pytest.mark.parametrize(
    "recipe",
    [None, Recipe("awq", group_size=64), Recipe(group_size=64, act_order=True)],
    ids=["int8", "awq", "gptq"],
)
def test_every_feature_is_right_on_quantised_real_weights(tmp_path, recipe):
    original, load = find_model(SMOLLM).folder, functools.partial(Oracle, int8_activations=True)
    if recipe:
        check_features(*pack_checkpoint(original, tmp_path, recipe), load)
    else:
        twin = rounded_to_int8(original, tmp_path / "twin")
        check_features(SMOLLM, twin, load, quantization="int8")
    shutil.rmtree(tmp_path)
