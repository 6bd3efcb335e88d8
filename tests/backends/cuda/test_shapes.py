import msgspec

from splitserve.models.loader.source import find_model
from testkit.checkpoints import write_llama_8b
from tests.backends.cuda.shapes import LLAMA_8B


def test_the_benchmarks_8b_model_is_the_one_that_the_kernels_are_compiled_for(tmp_path):
    spec = find_model(write_llama_8b(tmp_path), dummy_weights=True).spec
    assert msgspec.structs.replace(spec, rope=LLAMA_8B.rope) == LLAMA_8B
