"""Every back end computes what transformers does, whatever the model's shape."""

import functools
import shutil
from pathlib import Path

import pytest

from splitserve.backends.cpu.isa import available_isas
from testkit.checkpoints import make_gpt2, make_llama
from tests.backends.compare import check_alone, check_together


def llama(heads, kv_heads, head_dim, **config):
    shape = {
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "hidden_size": 24 * heads,
        "num_hidden_layers": 2,
    }
    return functools.partial(make_llama, **shape | config)


def gpt2(heads, head_dim, **config):
    return functools.partial(make_gpt2, n_head=heads, n_embd=heads * head_dim, n_layer=2, **config)


LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
SHAPES = {
    "mha-32-no-bias": llama(4, 4, 32, attention_bias=False, mlp_bias=False),
    "gqa-64-untied": llama(6, 2, 64, tie_word_embeddings=False),
    "mqa-128": llama(5, 1, 128, attention_bias=False),
    "group-of-16": llama(16, 1, 16, hidden_size=64),
    "head-80-llama3-rope": llama(4, 2, 80, rope_parameters=LLAMA3_ROPE),
    "head-96-gated-gelu": llama(2, 1, 96, hidden_act="gelu", mlp_bias=False),
    "head-24-gated-relu": llama(3, 3, 24, hidden_act="relu", rms_norm_eps=0.1),
    "odd-everything": llama(3, 1, 16, hidden_size=51, intermediate_size=77, vocab_size=333),
    "gated-gelu-tanh": llama(2, 2, 48, hidden_act="gelu_pytorch_tanh"),
    "gpt2-64-odd-vocab": gpt2(2, 64, vocab_size=1001),
    "gpt2-80-relu-untied": gpt2(2, 80, activation_function="relu", tie_word_embeddings=False),
    "gpt2-gelu-unscaled": gpt2(5, 8, activation_function="gelu", scale_attn_weights=False),
    "gpt2-silu": gpt2(3, 32, activation_function="silu", n_inner=101, layer_norm_epsilon=0.1),
}


@pytest.fixture(scope="session")
def shaped(tmp_path_factory):
    return functools.cache(lambda name: SHAPES[name](tmp_path_factory.mktemp(name)))


def test_the_native_kernels_are_built():
    assert "portable" in available_isas()  # or the suite would pass without running them


def test_the_back_end_under_test_is_the_one_that_runs(start, target, tiny_llama):
    assert start(tiny_llama).backends[0].name == target.name


@pytest.mark.parametrize("family", ["tiny_llama", "tiny_gpt2"])
def test_chunked_and_mixed_batches_match_transformers(start, dtype, family, request):
    model = request.getfixturevalue(family)
    check_together(start(model), model, dtype, [1, 15, 16, 17, 33, 70])


@pytest.mark.parametrize("shape", SHAPES)
def test_awkward_shapes_match_transformers(start, dtype, shaped, shape):
    model = shaped(shape)
    check_alone(start(model, threads=2), model, dtype, [37, 1, 1, 50, 1])


def test_a_context_may_run_to_the_models_last_position(start, dtype, shaped):
    model = shaped("gqa-64-untied")
    ranks = start(model, pool_tokens=2048, threads=2)
    check_alone(ranks, model, dtype, [512, 511, 1, 1, 1, 500, 512, 9, 1])


def test_learned_positions_run_to_the_last(start, dtype, shaped):
    model = shaped("gpt2-silu")
    check_alone(start(model), model, dtype, [512, 511, 1])


def test_a_step_may_be_as_large_as_its_limits(start, dtype, shaped):
    model = shaped("odd-everything")
    ranks = start(model, max_num_batched_tokens=37, max_num_seqs=37)
    check_alone(ranks, model, dtype, [37, 37])
    check_together(ranks, model, dtype, [1] * 37)


def test_no_page_of_the_checkpoint_stays_mapped(start, dtype, tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "copy")
    ranks = start(folder)
    assert str(folder) not in Path("/proc/self/maps").read_text()
    check_alone(ranks, tiny_llama, dtype, [3])
