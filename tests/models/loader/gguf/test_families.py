"""Each family's GGUF file, in mixed types, computes what transformers does with its values."""

import json
import os
import subprocess
import sys
from pathlib import Path

import msgspec
import numpy as np
import pytest

from splitserve.models.block_quantized import BlockQuantized
from splitserve.models.layers.base import TPShard
from splitserve.models.loader.checkpoint import open_weights
from splitserve.models.loader.gguf.weights import _take_columns
from splitserve.models.loader.source import find_model
from splitserve.models.quantization.ggml import GGML_TYPES
from testkit.block_formats import random_matrix
from tests.backends.compare import check_alone
from tests.models.cases import BACK_ENDS, NATIVE
from tests.models.loader.gguf.cases import FAMILIES, save
from tests.support.ranks import Ranks

LLAMA_CPP = Path(os.environ.get("SPLITSERVE_TEST_DATA", "/nonexistent"), "llama.cpp")  # its source
CONVERT = """
import json, pathlib, sys
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/gguf-py"]
import conversion, gguf
for folder, out, options in json.loads(sys.argv[2]):
    folder = pathlib.Path(folder)
    [architecture] = json.loads((folder / "config.json").read_text())["architectures"]
    kind = conversion.get_model_class(architecture)
    kind.set_vocab, kind.no_mtp = lambda self: None, True
    kind(folder, gguf.LlamaFileType.ALL_F32, pathlib.Path(out), eager=True, **options).write()
"""


def unquantized(spec):
    """To six figures, since a file's RoPE factors are float32."""
    spec = msgspec.structs.replace(spec, block_quantization=None)
    return json.loads(msgspec.json.encode(spec), parse_float=lambda text: f"{float(text):.5g}")


def arrays(weights, weight):
    is_matrix = weight.kind in ("linear", "dense")
    values = weights.linear(weight).matrix.values if is_matrix else weights.floats(weight)
    return [values, weights.bias(weight)][: 1 + weight.bias]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_in_shards_gives_transformers_logits(converted, name):
    _, path, twin = converted(name)
    assert unquantized(find_model(path).spec) == unquantized(find_model(twin).spec)
    ranks = Ranks(NATIVE, path, tp=3, pp=2, expert_parallel=name == "qwen3-moe")
    check_alone(ranks, twin, "float32", [24, 1])


@pytest.mark.parametrize("target", BACK_ENDS)
@pytest.mark.parametrize("name", ["llama3", "qwen3.5"])
def test_a_whole_model_runs_in_its_default_dtype(converted, name, target):
    _, path, twin = converted(name)
    check_alone(Ranks(target, path, "bfloat16"), twin, "bfloat16", [24, 1])


@pytest.mark.parametrize("name", ["llama3", "qwen3.5", "gemma4-shared-kv"])
def test_every_quantised_matrix_stays_packed_and_is_sized_as_in_the_file(converted, name):
    model, path, _ = converted(name)
    weights = open_weights(find_model(path))
    held_bytes = sized_bytes = 0
    for weight in weights.spec.weights():
        if weight.kind in ("linear", "table"):
            matrix = weights.linear(weight).matrix
            bits = 16
            if isinstance(matrix, BlockQuantized):
                stored = GGML_TYPES[matrix.encoding.name.partition("/")[0]].encoding
                bits = 8 * stored.block_bytes / stored.block_size
            held_bytes += weight.size * bits / 8
            sized_bytes += weights.spec.block_quantization.matrix_bytes(weight) or 2 * weight.size
    stored_bytes = sum(
        tensor[1].nbytes // (2 if tensor[0] == "F32" else 1)
        for key, tensor in model.tensors.items()
        if isinstance(tensor, tuple) and not key.endswith(("ssm_alpha.weight", "ssm_beta.weight"))
    )
    assert held_bytes == stored_bytes == pytest.approx(sized_bytes, abs=100)


@pytest.mark.parametrize("name", GGML_TYPES)
def test_columns_of_any_type_are_reordered_by_head_with_no_change_of_value(name):
    matrix = random_matrix(name, 3, 512, np.random.default_rng(0))
    for head_dim in (32, 128, 256):
        columns = np.arange(512).reshape(-1, head_dim)[::-1].reshape(-1)
        taken = _take_columns(matrix, columns)
        assert taken.encoding.bits == matrix.encoding.bits
        np.testing.assert_array_equal(taken.floats(), matrix.floats()[:, columns])


@pytest.mark.parametrize("name", ["llama3", "qwen3.5-moe"])
def test_dummy_weights_have_the_files_types_and_are_the_same_in_any_layout(converted, name):
    _, path, _ = converted(name)
    real, dummy = (open_weights(find_model(path, dummy_weights=each)) for each in (False, True))
    layer, whole = dummy.spec.layers[1], TPShard(dummy.spec.hidden_size, layer=1)
    shards = layer.weights(whole._replace(size=2, rank=1))
    for weight, shard in zip(layer.weights(whole), shards, strict=True):
        if weight.kind == "linear":
            weight, shard = (each.expert(0) if each.experts else each for each in (weight, shard))
            matrix, stored = dummy.linear(weight).matrix, real.linear(weight).matrix
            assert type(matrix) is type(stored)
            if isinstance(matrix, BlockQuantized):
                values = matrix.floats()
                assert matrix.form == stored.form
                assert abs(values.mean()) < 0.003
                assert 0.015 < values.std() < 0.025
                part = values[shard.outputs.start :, shard.inputs.start :]
                np.testing.assert_array_equal(dummy.linear(shard).matrix.floats(), part)


@pytest.mark.heavy
@pytest.mark.skipif(not LLAMA_CPP.is_dir(), reason="SPLITSERVE_TEST_DATA has no llama.cpp")
def test_the_files_of_llama_cpps_own_converter_hold_the_checkpoints_model(tmp_path):
    folders = [save(name, tmp_path / name) for name in FAMILIES]
    jobs = [(each, f"{each}.gguf", {}) for each in folders]
    fusing = {"fuse_qkv": True, "split_max_tensors": 20}
    for each in folders:
        experts = {"fuse_gate_up_exps": each.endswith("qwen3.5-moe")}
        jobs += [(each, f"{each}-fused.gguf", fusing | experts)]
    subprocess.run([sys.executable, "-c", CONVERT, LLAMA_CPP, json.dumps(jobs)], check=True)
    for folder, out, _ in jobs:
        stem = Path(out).stem
        path = next(tmp_path.glob(f"{stem}-00001-*"), out)
        ours, theirs = (open_weights(find_model(each)) for each in (path, folder))
        assert unquantized(ours.spec) == unquantized(theirs.spec), stem
        for weight in ours.spec.weights():
            weight = weight.expert(weight.experts[-1]) if weight.experts else weight
            for got, expected in zip(arrays(ours, weight), arrays(theirs, weight), strict=True):
                np.testing.assert_allclose(got, expected, atol=1e-6, err_msg=f"{stem} {weight}")
