import copy
import functools

import pytest

from testkit.gguf_files import to_gguf
from tests.models.loader.gguf.cases import save


@pytest.fixture(scope="session")
def converted(tmp_path_factory):
    """`converted(name)` is a `GGUFModel`, its file, and a checkpoint with the same values."""

    @functools.cache
    def convert(name):
        twin = save(name, tmp_path_factory.mktemp(name), fused=True)
        model = to_gguf(twin)
        return model, model.write(tmp_path_factory.mktemp(name) / "model.gguf"), twin

    return convert


@pytest.fixture
def model(converted):
    """A Llama that a test may change."""
    return copy.deepcopy(converted("llama3")[0])
