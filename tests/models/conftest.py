import functools
import json
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

from splitserve.errors import ModelError
from splitserve.models.loader.source import find_model
from testkit.checkpoints import make_model
from tests.models.cases import MODELS, PACKED
from tests.support.packing import pack_checkpoint


class Folder:
    """A checkpoint that a test may change."""

    def __init__(self, original, path):
        self.path = Path(shutil.copytree(original, path))
        self.weights = self.path / "model.safetensors"

    def configure(self, *, without=(), **keys):
        config = json.loads((self.path / "config.json").read_text())
        config = {key: value for key, value in config.items() if key not in without} | keys
        (self.path / "config.json").write_text(json.dumps(config, indent=2))

    def rewrite(self, change):
        """Replace the tensors with `change(tensors)`."""
        tensors = {name: tensor.copy() for name, tensor in load_file(self.weights).items()}
        save_file(change(tensors), self.weights, {"format": "pt"})

    def shard(self):
        from transformers import AutoModelForCausalLM

        model = AutoModelForCausalLM.from_pretrained(self.path)
        self.weights.unlink()
        model.save_pretrained(self.path, max_shard_size="1MB")
        shards = sorted(self.path.glob("model-*.safetensors"))
        assert len(shards) > 2
        return shards

    def refusal(self, **options):
        with pytest.raises(ModelError) as caught:
            find_model(self.path, **options)
        assert "\n" not in str(caught.value)
        return str(caught.value).replace(str(self.path), "FOLDER")


@pytest.fixture
def llama(tiny_llama, tmp_path):
    return Folder(tiny_llama, tmp_path / "my llama")


@pytest.fixture
def gpt2(tiny_gpt2, tmp_path):
    return Folder(tiny_gpt2, tmp_path / "my gpt2")


@pytest.fixture
def opt(saved, tmp_path):
    return Folder(saved("opt-350m"), tmp_path / "my opt")


@pytest.fixture
def qwen3(saved, tmp_path):
    return Folder(saved("qwen3"), tmp_path / "my qwen3")


@pytest.fixture
def gptq(packed, tmp_path):
    return Folder(packed("gptq")[0], tmp_path / "my gptq")


@pytest.fixture
def awq(packed, tmp_path):
    return Folder(packed("awq")[0], tmp_path / "my awq")


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """`saved(name)` is the folder of one of `MODELS`."""

    @functools.cache
    def save(name):
        model_type, keys = MODELS[name]
        return make_model(tmp_path_factory.mktemp(name), model_type, **keys)

    return save


@pytest.fixture(scope="session")
def packed(saved, tmp_path_factory):
    """`packed(name)` is the folders of one of `PACKED`, and of its dequantised twin."""

    @functools.cache
    def pack(name):
        model, recipe = PACKED[name]
        return pack_checkpoint(saved(model), tmp_path_factory.mktemp(name), recipe)

    return pack
