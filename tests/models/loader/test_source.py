"""A folder is checked whole before any worker starts."""

import os
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

from splitserve.errors import ModelError
from splitserve.models.loader.source import find_model
from testkit.checkpoints import make_llama

UP = "model.layers.3.mlp.up_proj.weight"
TOKENS = "model.embed_tokens.weight"


def test_finding_a_model_and_reading_it_import_nothing_heavy(tiny_llama):
    script = """
import sys
from splitserve.models.loader.checkpoint import open_weights
from splitserve.models.loader.source import find_model
weights = open_weights(find_model(sys.argv[1]))
weights.linear(next(weight for weight in weights.spec.weights() if weight.name == "up"))
print(sorted({"torch", "transformers", "huggingface_hub", "ml_dtypes"} & set(sys.modules)))
"""
    output = subprocess.check_output([sys.executable, "-c", script, tiny_llama], timeout=60)
    assert output.strip() == b"[]"


def test_a_relative_name_or_a_link_gives_an_absolute_folder(llama, monkeypatch):
    monkeypatch.chdir(llama.path.parent)
    os.symlink(llama.path, "link")
    source = find_model("link")
    assert source.name == "link"
    assert os.path.isabs(source.folder)
    assert os.path.samefile(source.folder, llama.path)


@pytest.mark.parametrize("name", ["/no/such/model", "./missing", "a/b/c", "~/no such model"])
def test_a_path_that_does_not_exist_is_refused_as_a_folder(name):
    with pytest.raises(ModelError, match="there is no folder"):
        find_model(name)


def test_a_file_is_refused_in_favour_of_its_folder(llama):
    with pytest.raises(ModelError, match="is a file; give the folder"):
        find_model(llama.weights)


def test_a_folder_without_a_config_or_weights_says_which(llama):
    llama.weights.unlink()
    assert "has no weights" in llama.refusal()
    assert find_model(llama.path, dummy_weights=True).dummy_weights
    (llama.path / "config.json").unlink()
    assert "has no config.json" in llama.refusal()


@pytest.mark.parametrize("with_config", [True, False])
def test_distserves_converted_folder_points_to_the_original(llama, with_config):
    (llama.path / "decoder.embed_tokens.weight.pt").touch()
    (llama.path / "decoder.layers.0.fc1.weight.tp_0.pt").touch()
    find_model(llama.path)  # converted in place, so the original is still there
    llama.weights.unlink()
    if not with_config:
        (llama.path / "config.json").unlink()
    assert "DistServe's converter; use the original" in llama.refusal()


@pytest.mark.parametrize("size", [0, 5, 100, 100_000, -1])
def test_a_cut_file_is_refused(llama, size):
    llama.weights.write_bytes(llama.weights.read_bytes()[:size])
    assert "FOLDER/model.safetensors is cut short" in llama.refusal()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><html>Sign in</html>", "is not a"),
    ],
)
@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_stand_in_for_the_weights_is_refused(llama, name, content, cause):
    llama.weights.unlink()
    (llama.path / name).write_bytes(content)
    assert f"FOLDER/{name}" in llama.refusal()
    assert cause in llama.refusal()


@pytest.mark.parametrize(("old", "new"), [(b'"shape"', b'"shope"'), (b"[144]", b"[145]")])
def test_a_damaged_header_is_refused(llama, old, new):
    llama.weights.write_bytes(llama.weights.read_bytes().replace(old, new, 1))
    assert "damaged header" in llama.refusal()


def test_a_pipe_in_place_of_a_file_is_not_waited_for(llama):
    llama.weights.unlink()
    os.mkfifo(llama.weights)
    assert "not a regular file" in llama.refusal()


def test_a_missing_shard_or_index_is_named(llama):
    shard, index = llama.shard()[1], llama.path / "model.safetensors.index.json"
    shard.unlink()
    assert f"{shard.name} is missing" in llama.refusal()
    index.write_text('{"weight_map": {"a": "../model.safetensors"}}')
    assert "not a file beside it" in llama.refusal()
    index.unlink()
    assert f"{index.name} is missing" in llama.refusal()


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"num_hidden_layers": 7}, "lack layers.6."),
        ({"num_hidden_layers": 5}, "hold 'layers.5."),
        ({"mlp_bias": False}, "hold 'layers.0.mlp.down_proj.bias'"),
        ({"tie_word_embeddings": False}, "lack lm_head.weight"),
        ({"vocab_size": 500}, "shape [512, 144], and config.json calls for [500, 144]"),
    ],
)
def test_weights_that_disagree_with_the_config_are_refused(llama, keys, cause):
    llama.configure(**keys)
    assert cause in llama.refusal()


def test_integer_weights_are_refused_as_quantised(llama):
    llama.rewrite(lambda tensors: tensors | {UP: tensors[UP].astype(np.int8)})
    assert "up_proj is quantised, and the config has no" in llama.refusal()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_stored_head_stays_tied_only_if_every_value_is_the_tables(llama, dtype, monkeypatch):
    monkeypatch.setattr("splitserve.models.loader.checkpoint._COMPARED_VALUES", 1000)
    head = load_file(llama.weights)[TOKENS].astype(dtype)
    llama.rewrite(lambda tensors: tensors | {"lm_head.weight": head})
    assert find_model(llama.path).spec.embedding.tied
    head[-1, -1] += 1
    llama.rewrite(lambda tensors: tensors | {"lm_head.weight": head})
    assert not find_model(llama.path).spec.embedding.tied


def test_the_digest_ignores_the_path_the_sharding_and_keys_of_no_effect(llama, tiny_llama):
    llama.shard()
    llama.configure(transformers_version="0", _name_or_path="elsewhere")
    assert find_model(llama.path).digest == find_model(tiny_llama).digest


def test_the_digest_tells_models_apart(llama, tmp_path):
    digests = [find_model(llama.path).digest, find_model(llama.path, dummy_weights=True).digest]
    digests.append(find_model(make_llama(tmp_path / "other", seed=1)).digest)
    llama.rewrite(lambda tensors: tensors | {UP: tensors[UP] * 1.01})  # as a merged adapter would
    digests.append(find_model(llama.path).digest)
    llama.configure(rope_parameters={"rope_theta": 10001})
    digests.append(find_model(llama.path).digest)
    assert len(set(digests)) == len(digests)
