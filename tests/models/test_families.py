"""Every family computes what transformers computes, whole or divided."""

import pytest

from testkit.checkpoints import make_model, random_prompt
from testkit.oracle import oracle
from tests.backends.compare import check_alone, check_together
from tests.models.cases import BACK_ENDS, MODELS, SMALL_STATE, TRITON, WINDOW
from tests.support.engine import Engine
from tests.support.ranks import Ranks

QUICK = ["qwen3", "opt-350m"]  # between them, every op that Llama and GPT-2 do not use
ONE_OF_EACH = ["llama-yarn", "mistral", "qwen2", "opt", "granite", *QUICK]
_ONE_KV_HEAD = {"num_key_value_heads": 1, "layer_types": ["sliding_attention", "full_attention"]}
# The interpreter's time goes by layers and heads. `test_sandwich.py` has more of Gemma's forms.
SHRUNK = {
    "deepseek": ({"num_hidden_layers": 1}, {"tp": 2}),
    "deepseek-full-query": ({"num_hidden_layers": 1}, {}),
    "qwen3.5-moe": (
        SMALL_STATE | {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
        {"tp": 2, "pp": 2},
    ),
    "gemma3": (_ONE_KV_HEAD, {}),
    "gemma4-moe": (_ONE_KV_HEAD, {"dp": 2, "expert_parallel": True}),
}


@pytest.mark.parametrize("target", BACK_ENDS)
@pytest.mark.parametrize("name", MODELS)
def test_a_family_gives_transformers_logits(saved, name, target):
    model = saved(name)
    check_together(Ranks(target, model), model, "float32", [3, 4 * WINDOW])
    check_alone(Ranks(target, model, tp=3, pp=2), model, "float32", [2 * WINDOW, 7, 1])


@pytest.mark.parametrize("target", TRITON)
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_family_gives_transformers_logits_with_triton(saved, name, target):
    check_alone(Ranks(target, saved(name), pp=2), saved(name), "float32", [2 * WINDOW, 1])


@pytest.mark.parametrize("target", TRITON)
@pytest.mark.parametrize("name", SHRUNK)
def test_a_family_with_another_cache_gives_transformers_logits_with_triton(tmp_path, name, target):
    (model_type, keys), (smaller, layout) = MODELS[name], SHRUNK[name]
    model = make_model(tmp_path, model_type, **keys | {"num_hidden_layers": 2} | smaller)
    ranks = Ranks(target, model, **layout)
    check_alone(ranks, model, "float32", [WINDOW + 1, 1])


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.heavy) for n in ONE_OF_EACH]
)
def test_a_family_split_between_unequal_layouts_gives_transformers_tokens(saved, name):
    model, prompts = saved(name), [random_prompt(length, 0) for length in (5, 4 * WINDOW)]
    with Engine(model, backend="native", prefill_tp=3, decode_pp=2, threads=1) as engine:
        outputs = engine.generate(prompts, 2 * WINDOW)
    assert outputs == [oracle(model).greedy(prompt, 2 * WINDOW) for prompt in prompts]
    assert len(set(outputs[1])) > 3  # a model that repeats itself would prove little
