from msgspec.structs import replace

from splitserve.models.loader.source import find_model
from testkit.checkpoints import write_llama_8b
from tests.backends.cuda.shapes import LLAMA_8B


def test_the_benchmarks_8b_model_is_the_one_that_the_kernels_are_compiled_for(tmp_path):
    spec = find_model(write_llama_8b(tmp_path), dummy_weights=True).spec
    [ours], [theirs] = LLAMA_8B.layers.distinct, spec.layers.distinct
    layer = replace(theirs, mixer=replace(theirs.mixer, rope=ours.mixer.rope))
    assert replace(spec, layers=replace(spec.layers, distinct=(layer,))) == LLAMA_8B
