"""Configs are read as transformers reads them, or refused by name."""

import json
import os
import sys

import numpy as np
import pytest
from msgspec.structs import replace

from splitserve.models.families.wrappers import WRAPPERS
from splitserve.models.footprint import weight_bytes
from splitserve.models.loader.source import find_model
from splitserve.models.loader.tensors import expected_tensors, modules_among

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
QWEN = {"model_type": "qwen2", "architectures": None}
MINIMAX = {"model_type": "minimax_m2", "architectures": None}


def wrapped(wrapper, **text):
    return {"model_type": wrapper, "architectures": None, "text_config": text}


def described(folder, **keys):
    (folder / "config.json").write_text(json.dumps(keys))
    return find_model(folder, dummy_weights=True)


@pytest.mark.parametrize(
    "keys",
    [
        {"model_type": "llama"},
        {"model_type": "llama", "num_attention_heads": 8, "num_key_value_heads": None},
        *({"model_type": family} for family in ("mistral", "qwen2", "qwen3", "opt", "gpt2")),
        {"model_type": "gpt2", "hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 3},
    ],
    ids=str,
)
def test_absent_keys_take_transformers_defaults(tmp_path, keys):
    from transformers import AutoConfig

    source, theirs = described(tmp_path, **keys), AutoConfig.from_pretrained(tmp_path)
    spec, given = source.spec, theirs.to_dict().get
    attention, norm = spec.layers[0].mixer, spec.layers[0].norms.spec
    assert spec.vocab_size == theirs.vocab_size
    assert spec.hidden_size == spec.num_heads * attention.head_dim == theirs.hidden_size
    assert spec.layers[0].ffn.size == given(
        "intermediate_size", given("ffn_dim", 4 * theirs.hidden_size)
    )
    assert spec.num_layers == theirs.num_hidden_layers
    assert spec.num_heads == theirs.num_attention_heads
    assert attention.num_kv_heads == given("num_key_value_heads", spec.num_heads)
    assert attention.window == given("sliding_window")
    assert spec.max_positions == theirs.max_position_embeddings
    assert norm.eps == given("rms_norm_eps", given("layer_norm_epsilon", 1e-5))
    assert spec.embedding.tied == theirs.tie_word_embeddings
    assert source.eos_token_ids == tuple({theirs.eos_token_id} - {None})


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"rope_theta": 100000, "rope_scaling": None},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}},
        {"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 4.0}},
        {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e3}},
        {"rope_scaling": {}, "rope_parameters": {"rope_theta": 1e3}},
        {"rope_scaling": {"rope_type": "llama3", **LLAMA3}},
        {"rope_theta": 1e6, "rope_scaling": YARN},
        {"rope_scaling": YARN, "original_max_position_embeddings": 512},
        {"rope_scaling": YARN | {"factor": None}, "max_position_embeddings": 16384},
        {"rope_scaling": YARN | {"beta_fast": 16.0, "beta_slow": 2.0, "truncate": False}},
        {"rope_scaling": YARN | {"attention_factor": 1.5}},
        {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
        {
            "rope_theta": 5e5,
            "max_position_embeddings": 131072,
            "rope_scaling": {"rope_type": "llama3", "original_max_position_embeddings": 8192}
            | LLAMA3,
        },
    ],
    ids=str,
)
def test_rotary_frequencies_are_transformers(tmp_path, keys):
    from transformers import AutoConfig
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    ours = described(tmp_path, model_type="llama", **keys).spec.layers[0].mixer
    theirs = LlamaRotaryEmbedding(AutoConfig.from_pretrained(tmp_path))
    np.testing.assert_allclose(ours.rope.frequencies, theirs.inv_freq.numpy(), rtol=2e-6)
    assert ours.scale == pytest.approx(theirs.attention_scaling**2 / 128**0.5)


@pytest.mark.parametrize("keys", [{"rotary_dim": 64}, {"partial_rotary_factor": 0.25}], ids=str)
def test_minimax_rotates_as_much_of_a_head_as_in_transformers(tmp_path, keys):
    from transformers import AutoConfig
    from transformers.models.minimax_m2.modeling_minimax_m2 import MiniMaxM2RotaryEmbedding

    ours = described(tmp_path, model_type="minimax_m2", **keys).spec.layers[0].mixer.rope
    theirs = MiniMaxM2RotaryEmbedding(AutoConfig.from_pretrained(tmp_path))
    assert len(ours.frequencies) < 64
    np.testing.assert_allclose(ours.frequencies, theirs.inv_freq.numpy(), rtol=2e-6)


def test_yarn_lengthens_the_context(tmp_path):
    assert described(tmp_path, model_type="llama", rope_scaling=YARN).spec.max_positions == 8192


@pytest.mark.parametrize(
    ("keys", "windows"),
    [
        ({"model_type": "mistral", "sliding_window": None}, [None, None]),
        (
            {"model_type": "mistral", "layer_types": ["sliding_attention", "full_attention"]},
            [8, None],
        ),
        ({"model_type": "qwen2", "max_window_layers": 0}, [None, None]),
        ({"model_type": "qwen2", "max_window_layers": 1, "use_sliding_window": True}, [None, 8]),
    ],
    ids=str,
)
def test_each_layer_has_its_window(tmp_path, keys, windows):
    spec = described(tmp_path, **{"num_hidden_layers": 2, "sliding_window": 8} | keys).spec
    assert [layer.mixer.window for layer in spec.layers] == windows


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("Meta-Llama-3.1-70B", 70.6),
        ("Meta-Llama-3.1-8B", 8.03),
        ("Mistral-7B-Instruct-v0.3", 7.25),
        ("Qwen2.5-7B-Instruct", 7.62),
        ("Qwen3-0.6B", 0.596),
        ("Qwen3-8B", 8.19),
        ("Mixtral-8x7B-v0.1", 46.7),
        ("Qwen3-30B-A3B", 30.5),
        ("Qwen3-235B-A22B-FP8", 235),
        ("gpt-oss-20b", 20.9),
        ("gpt-oss-120b", 116.8),
        ("MiniMax-M2.5", 228.7),
        ("DeepSeek-V3", 671),
        ("DeepSeek-R1", 671),
        ("Kimi-K2.5", 1026),
        ("Qwen3.5-27B", 26.9),
        ("Qwen3.5-35B-A3B", 34.66),
        ("Qwen3.5-397B-A17B", 396.3),
        ("Qwen3.6-35B-A3B-NVFP4", 34.66),
        ("gemma-4-26B-A4B", 25.23),
    ],
)
def test_published_configs_call_for_the_tensors_that_transformers_has(name, billions):
    if "SPLITSERVE_TEST_DATA" not in os.environ:
        pytest.skip("SPLITSERVE_TEST_DATA is not set")
    folder = os.path.join(os.environ["SPLITSERVE_TEST_DATA"], "configs", name)
    spec = assert_tensors_are_transformers(folder)
    assert weight_bytes(spec, "bfloat16") == pytest.approx(2e9 * billions, rel=0.002)


def assert_tensors_are_transformers(folder):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    spec = replace(find_model(folder, dummy_weights=True).spec, block_quantization=None)
    with torch.device("meta"):
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        text = config.get_text_config()
        model = AutoModelForCausalLM.from_config(text, trust_remote_code=False)
    theirs = {n.removeprefix("model."): tuple(t.shape) for n, t in model.state_dict().items()}
    if config.tie_word_embeddings:
        del theirs["lm_head.weight"]
    ours = expected_tensors(spec, "bfloat16", within=modules_among(spec, theirs))
    assert {name: info.shape for name, info in ours.items()} == theirs
    return spec


@pytest.mark.parametrize(
    ("family", "top_k", "billions"),
    [
        ("granitemoe", 2, 37.0),
        ("mixtral", 2, 46.7),  # 8x7B
        ("qwen3_moe", 8, 15.35),
        ("gpt_oss", 4, 116.8),  # 120B
        ("minimax_m2", 8, 228.7),
    ],
)
def test_a_family_with_experts_has_transformers_defaults(tmp_path, family, top_k, billions):
    from transformers import AutoConfig, AutoModelForCausalLM

    source, theirs = described(tmp_path, model_type=family), AutoConfig.from_pretrained(tmp_path)
    spec = assert_tensors_are_transformers(tmp_path)
    assert weight_bytes(spec, "bfloat16") == pytest.approx(2e9 * billions, rel=0.002)
    assert spec.experts.routing.top_k == theirs.num_experts_per_tok == top_k
    assert spec.experts.routing.renormalise == getattr(theirs, "norm_topk_prob", True)
    assert spec.max_positions == theirs.max_position_embeddings
    assert spec.final_norm.eps == theirs.rms_norm_eps
    assert source.eos_token_ids == tuple({theirs.eos_token_id} - {None})

    code = sys.modules[AutoModelForCausalLM._model_mapping[type(theirs)].__module__]
    [rotary] = (each(theirs) for name, each in vars(code).items() if "RotaryEmbedding" in name)
    attention = spec.layers[0].mixer
    np.testing.assert_allclose(attention.rope.frequencies, rotary.inv_freq.numpy(), rtol=2e-6)
    assert attention.window == getattr(theirs, "sliding_window", None)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_sparse_text_config_has_transformers_defaults(tmp_path, wrapper):
    from transformers import AutoConfig

    keys = wrapped(wrapper, num_hidden_layers=6)
    sparse, theirs = described(tmp_path, **keys), AutoConfig.from_pretrained(tmp_path)
    assert_tensors_are_transformers(tmp_path)
    assert sparse.spec.embedding.tied == theirs.tie_word_embeddings
    full = described(tmp_path, **json.loads(theirs.to_json_string()))
    assert (sparse.spec, sparse.eos_token_ids) == (full.spec, full.eos_token_ids)


def test_a_wrappers_own_keys_win_over_its_text_configs(tmp_path):
    inner = {"tie_word_embeddings": True, "eos_token_id": 5, "dtype": "float16"}
    inner |= {"quantization_config": {"quant_method": "awq"}}
    outer = {"tie_word_embeddings": False, "eos_token_id": [1, 106], "torch_dtype": "bfloat16"}
    outer |= {"quantization_config": {"quant_method": "gptq"}}
    for keys, expected in (
        ({}, (True, (5,), "float16", "awq")),
        (outer, (False, (1, 106), "bfloat16", "gptq")),
    ):
        source = described(tmp_path, **wrapped("qwen3_5", **inner), **keys)
        spec, ends = source.spec, source.eos_token_ids
        assert (spec.embedding.tied, ends, source.stored_dtype, spec.quantization_name) == expected


@pytest.mark.parametrize("key", ["dtype", "torch_dtype"])
def test_dummy_weights_take_the_declared_dtype(tmp_path, key):
    assert described(tmp_path, model_type="llama", **{key: "float16"}).stored_dtype == "float16"


def test_end_of_sequence_ids_come_from_both_configs(llama):
    (llama.path / "generation_config.json").write_text('{"eos_token_id": [7, 9, 7, 99999]}')
    assert find_model(llama.path).eos_token_ids == (7, 9, 1)
    (llama.path / "generation_config.json").unlink()
    llama.configure(eos_token_id=None)
    assert find_model(llama.path).eos_token_ids == ()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_config_saved_on_windows_reads_like_a_clean_one(llama, encoding):
    path, clean = llama.path / "config.json", find_model(llama.path)
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert find_model(llama.path) == clean


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{\n"a": 1,\n\u201cb\u201d: 2}'.encode(), "line 3: not valid JSON: it has typographic"),
        (b'{"a": 1 "b": 2}', "column 9, found '\"'"),
        (b"", "the end of the file"),
        (b'{"a": "\xe9\xe9"}', "byte 0xe9 is not valid UTF-8"),
        (b"[" * 100_000, "not valid JSON"),
        (b"[]", "JSON object"),
        (b"{}", "model_type"),
    ],
    ids=range(7),
)
def test_bad_json_is_refused_with_the_cause(llama, content, cause):
    (llama.path / "config.json").write_bytes(content)
    assert "FOLDER/config.json" in llama.refusal()
    assert cause in llama.refusal()


@pytest.mark.parametrize(
    ("family", "keys", "named"),
    [
        ("llama", {"model_type": "mamba", "architectures": ["MambaModel"]}, "'MambaModel'"),
        ("llama", {"model_type": "jamba"}, "since it has Mamba layers"),
        ("llama", {"model_type": "deepseek_v32"}, "since it has sparse attention"),
        ("llama", wrapped("kimi_k25", model_type="glm_moe_dsa"), "sparse attention"),
        ("llama", wrapped("kimi_k25", index_topk=2048), "index_topk"),
        ("llama", wrapped("gemma3", model_type="llama"), "text_config: model_type 'llama'"),
        ("llama", wrapped("gemma3") | {"text_config": None}, "text_config"),
        ("llama", wrapped("gemma3", rope_parameters=YARN), "under full_attention"),
        ("llama", wrapped("gemma3", partial_rotary_factor=0.5), "partial_rotary_factor"),
        ("llama", wrapped("gemma4", rope_scaling=YARN), "rope_scaling"),
        ("llama", wrapped("gemma4", use_bidirectional_attention="all"), "bidirectional"),
        ("llama", wrapped("qwen3_5", auto_map={"AutoModelForCausalLM": "my.Model"}), "auto_map"),
        ("llama", wrapped("qwen3_5_moe", norm_topk_prob=False), "norm_topk_prob"),
        ("llama", {"architectures": ["LlamaForTokenClassification"]}, "TokenClassification"),
        ("llama", {"compression_config": {"format": "int-quantized"}}, "compression_config"),
        ("llama", {"auto_map": {"AutoModelForCausalLM": "my.Model"}}, "auto_map"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic'"),
        ("llama", {"rope_parameters": {"rope_type": "longrope"}}, "'longrope'"),
        ("llama", {"rope_parameters": {"full_attention": {"rope_theta": 9}}}, "full_attention"),
        ("llama", {"rope_parameters": {"type": "yarn", "rope_theta": 1}}, "rope_theta"),
        ("llama", QWEN | {"layer_types": ["linear_attention"] * 6}, "'linear_attention'"),
        ("llama", QWEN | {"layer_types": ["full_attention"]}, "layer_types lists 1"),
        ("llama", QWEN | {"layer_types": ["sliding_attention"] * 6}, "sliding_window"),
        ("llama", QWEN | {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk"),
        ("llama", {"rope_parameters": {"rope_type": "llama3", "factor": 2}}, "low_freq_factor"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"rope_theta": float("nan")}, "rope_theta"),
        ("llama", {"sliding_window": 128}, "sliding_window"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"hidden_act": "relu2"}, "'relu2'"),
        ("llama", {"head_dim": 15}, "even head size"),
        ("llama", {"num_key_value_heads": 2}, "num_key_value_heads (2)"),
        ("llama", {"num_hidden_layers": 0}, "num_hidden_layers"),
        ("llama", {"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ("llama", {"hidden_size": "wide"}, "hidden_size"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("llama", MINIMAX | {"num_local_experts": 4}, "is 8, and a layer has 4 experts"),
        ("llama", MINIMAX | {"rotary_dim": 18}, "rotates 18 of a head's 16 dimensions"),
        ("llama", MINIMAX | {"scoring_func": "softmax"}, "scoring_func"),
        ("llama", MINIMAX | {"shared_intermediate_size": 64}, "shared_intermediate_size"),
        ("llama", MINIMAX | {"auto_map": {"AutoModelForCausalLM": "my.Model"}}, "auto_map"),
        ("gpt2", {"n_head": 5}, "n_head (5)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_the_decoder_cannot_honour_is_refused_by_name(family, keys, named, request):
    folder = request.getfixturevalue(family)
    folder.configure(**keys)
    assert named in folder.refusal(dummy_weights=True)
