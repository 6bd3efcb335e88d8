"""Of a checkpoint as it is published, only the text model is read."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from splitserve.models.loader.source import find_model
from splitserve.models.loader.version import weights_version
from testkit.checkpoints import make_multimodal, random_prompt
from tests.models.cases import MODELS, WINDOW
from tests.models.conftest import Folder
from tests.support.ranks import REFERENCE, Ranks

ONES = np.ones((2, 2), np.float32)
INDEX = "model.safetensors.index.json"


def identity(folder):
    source = find_model(folder)
    return source.spec, source.digest, weights_version(source)


def write_shards(folder, *shards):
    index = {}
    for number, tensors in enumerate(shards):
        save_file(tensors, folder.path / f"{number}.safetensors")
        index |= dict.fromkeys(tensors, f"{number}.safetensors")
    (folder.path / INDEX).write_text(json.dumps({"weight_map": index}))
    folder.weights.unlink()


@pytest.mark.parametrize(
    "name", ["qwen3.5", "qwen3.5-moe", "gemma3", "gemma4-shared-kv", "deepseek"]
)
def test_a_multimodal_checkpoint_gives_transformers_logits_without_its_towers(name, tmp_path):
    import torch

    model_type, keys = MODELS[name]
    model, prompt = make_multimodal(model_type, **keys), random_prompt(2 * WINDOW, 0)
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    whole, index = identity(tmp_path), json.loads((tmp_path / INDEX).read_text())["weight_map"]
    text = {file for n, file in index.items() if "language_model." in n or "lm_head" in n}
    towers = set(index.values()) - text
    assert towers
    for file in towers:
        (tmp_path / file).unlink()
    assert identity(tmp_path) == whole
    expected = model(torch.tensor([prompt]), use_cache=False).logits[0, -1].numpy()
    [actual] = Ranks(REFERENCE, str(tmp_path)).logits(prompt, [len(prompt)])
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_deepseeks_mtp_layer_is_left_out_and_any_other_surplus_layer_is_refused(saved, tmp_path):
    folder = Folder(saved("deepseek"), tmp_path / "model")
    folder.configure(model_type="kimi_k2", num_nextn_predict_layers=1)
    digest, tensors = find_model(folder.path).digest, load_file(folder.weights)
    # The tensor that shows what the layer is may be in a shard that is not fetched.
    mixed = tensors | {"model.layers.3.input_layernorm.weight": ONES}
    write_shards(folder, mixed, {"model.layers.3.eh_proj.weight": ONES})
    whole = identity(folder.path)
    (folder.path / "1.safetensors").unlink()
    assert (identity(folder.path), whole[1]) == (whole, digest)
    folder.configure(num_hidden_layers=2)
    assert "the weights hold 'layers.2." in folder.refusal()


@pytest.mark.parametrize(
    ("name", "unused", "surplus"),
    [
        ("qwen3.5", "mtp.layers.0.mlp.up_proj.weight", "model.layers.4.eh_proj.weight"),
        (
            "gemma4-shared-kv",
            "model.layers.4.self_attn.k_proj.weight",
            "model.layers.4.self_attn.other.weight",
        ),
    ],
)
def test_only_tensors_that_are_known_to_be_unused_are_skipped(
    saved, tmp_path, name, unused, surplus
):
    folder = Folder(saved(name), tmp_path / "model")
    folder.rewrite(lambda tensors: tensors | {unused: ONES})
    assert find_model(folder.path).digest == find_model(saved(name)).digest
    folder.rewrite(lambda tensors: tensors | {surplus: ONES})
    assert f"the weights hold {surplus.removeprefix('model.')!r}" in folder.refusal()
