"""Configs are read as transformers reads them, or refused by name."""

import json

import numpy as np
import pytest

from splitserve.models.source import find_model

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def described(folder, **keys):
    (folder / "config.json").write_text(json.dumps(keys))
    return find_model(folder, dummy_weights=True)


@pytest.mark.parametrize(
    "keys",
    [
        {"model_type": "llama"},
        {"model_type": "llama", "num_attention_heads": 8, "num_key_value_heads": None},
        {"model_type": "gpt2"},
        {"model_type": "gpt2", "hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 3},
    ],
    ids=str,
)
def test_absent_keys_take_transformers_defaults(tmp_path, keys):
    from transformers import AutoConfig

    source, theirs = described(tmp_path, **keys), AutoConfig.from_pretrained(tmp_path)
    spec, llama = source.spec, keys["model_type"] == "llama"
    assert spec.vocab_size == theirs.vocab_size
    assert spec.hidden_size == spec.num_heads * spec.head_dim == theirs.hidden_size
    assert spec.mlp_size == (theirs.intermediate_size if llama else 4 * theirs.hidden_size)
    assert spec.num_layers == theirs.num_hidden_layers
    assert spec.num_heads == spec.num_kv_heads == theirs.num_attention_heads
    assert spec.max_positions == theirs.max_position_embeddings
    assert spec.norm_eps == (theirs.rms_norm_eps if llama else theirs.layer_norm_epsilon)
    assert spec.tied_embeddings == theirs.tie_word_embeddings
    assert source.eos_token_ids == (theirs.eos_token_id,)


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

    ours = described(tmp_path, model_type="llama", **keys).spec.rope.frequencies
    theirs = LlamaRotaryEmbedding(AutoConfig.from_pretrained(tmp_path)).inv_freq
    np.testing.assert_allclose(ours, theirs.numpy(), rtol=2e-6)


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
        ('{\n"a": 1,\n\u201cb\u201d: 2}'.encode(), "line 3, column 1"),
        ("{\u201cb\u201d: 2}".encode(), "found '\u201c'"),
        (b"", "the end of the file"),
        (b'{"a": "\xe9\xe9"}', "not valid JSON"),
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
        ("llama", {"architectures": ["LlamaForTokenClassification"]}, "TokenClassification"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quantised with 'awq'"),
        ("llama", {"auto_map": {"AutoModelForCausalLM": "my.Model"}}, "auto_map"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic'"),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 2}}, "'yarn'"),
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
        ("gpt2", {"n_head": 5}, "n_head (5)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_the_decoder_cannot_honour_is_refused_by_name(family, keys, named, request):
    folder = request.getfixturevalue(family)
    folder.configure(**keys)
    assert named in folder.refusal(dummy_weights=True)
