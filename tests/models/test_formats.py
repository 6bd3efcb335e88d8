"""FP8, MXFP4, compressed-tensors and ModelOpt checkpoints hold their libraries' values."""

import functools
import json
import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.torch import load_file, save_file

from splitserve.models.block_quantized import BlockQuantized
from splitserve.models.footprint import weight_bytes
from splitserve.models.layers.base import TPShard
from splitserve.models.loader.checkpoint import open_weights
from splitserve.models.loader.source import find_model
from splitserve.models.quantization.fp8 import quantize
from splitserve.models.weights import Dense
from testkit.checkpoints import make_model
from tests.backends.compare import check_alone
from tests.models.cases import BACK_ENDS, WINDOW, linear, values
from tests.models.conftest import Folder
from tests.support.formats import compressed, fp8, modelopt, mxfp4, write_quantized
from tests.support.ranks import Ranks

UP = "model.layers.0.mlp.up_proj"
ALL, BY_32 = ["Linear"], {"group_size": 32}
KIMI = [
    "lm_head",
    "re:.*self_attn.*",
    "re:.*shared_experts.*",
    r"re:.*mlp\.(gate|up|down)(_proj)?$",
]
MIXED = {
    "model.layers.0.linear_attn.in_proj_qkv": {"quant_algo": "FP8"},
    "model.layers.0.linear_attn.in_proj_b": {"quant_algo": "FP8"},
    "model.layers.1.self_attn": {"quant_algo": "FP8"},
    **{f"model.layers.{n}.mlp.experts": {"quant_algo": "W4A16_NVFP4"} for n in (0, 1, 3)},
    "lm_head": {"quant_algo": "NVFP4", "group_size": 16},
}
FORMATS = {
    "fp8 by tensor": ("qwen2", fp8(end="_scale")),
    "fbgemm_fp8": ("llama3", fp8("channel", end="_scale", quant_method="fbgemm_fp8")),
    "fp8 by block": ("deepseek", fp8((64, 64))),
    "fp8 ue8m0, fused": ("fused", fp8((128, 32), scale_fmt="ue8m0")),
    "mxfp4": ("gpt-oss", mxfp4),
    "modelopt fp8": ("llama3", modelopt(quant_algo="FP8", exclude_modules=["lm_head", UP])),
    "modelopt mixed": (
        "qwen3.5-moe",
        modelopt(quant_algo="MIXED_PRECISION", quantized_layers=MIXED),
    ),
    "kimi's experts": ("deepseek", compressed((ALL, "W4A16", BY_32), ignore=KIMI)),
    "zero points, act-order": ("qwen2", compressed((ALL, "W4A16_ASYM", BY_32), act_order=True)),
    "several groups": (
        "qwen2",
        compressed(
            (ALL, "W8A8", {}),
            (["re:.*q_proj"], "W8A16", BY_32 | {"strategy": "group"}),
            (["re:.*k_proj"], "W8A16", BY_32 | {"strategy": "group", "symmetric": False}),
            (["re:.*v_proj"], "W4A16", {"group_size": 16}),
            (["re:.*o_proj"], "FP8_BLOCK", {"block_structure": [64, 64]}),
            (["re:.*gate_proj"], "MXFP4A16", {}),
            (["re:.*up_proj"], "NVFP4", {}),
            ([UP], "FP8", {}),
            (["model.layers.1.mlp.up_proj"], "MXFP8A16", {}),
            (["lm_head"], "FP8_DYNAMIC", {}),
            ignore=["model.layers.2.mlp.down_proj"],
        ),
    ),
}


@pytest.fixture(scope="session")
def written(saved, tmp_path_factory):
    """`written(name)` is the folders of one of `FORMATS`, and of its dequantised twin."""

    @functools.cache
    def write(name):
        (model, writer), folder = FORMATS[name], tmp_path_factory.mktemp("format")
        fused = model == "fused" and make_model(folder / model, "qwen3_moe", fused=True)
        return write_quantized(fused or saved(model), folder, writer)

    return write


def matrices(spec, size, rank, expert_parallel=False):
    """Those that a rank asks for, with the first and last of its experts."""
    tp = TPShard(spec.hidden_size, size, rank, expert_parallel=expert_parallel)
    layers = (w for index, layer in enumerate(spec.layers) for w in layer.weights(tp.at(index)))
    for weight in (*layers, *spec.embedding.head_weights(tp)):
        if weight.experts:
            yield from map(weight.expert, (weight.experts[0], weight.experts[-1]))
        elif weight.kind in ("linear", "dense"):
            yield weight


@pytest.mark.parametrize("name", FORMATS)
def test_every_shard_has_the_librarys_values_and_stays_quantised(written, name):
    source, twin = map(find_model, written(name))
    ours, theirs, spec = open_weights(source), open_weights(twin), source.spec
    for layout in ((1, 0), (3, 1), (2, 1, True)):
        for weight in matrices(spec, *layout):
            actual, expected = ours.linear(weight), theirs.linear(weight)
            scheme = spec.block_quantization.scheme(weight)
            # compressed-tensors divides NVFP4's scales, and we multiply them by the reciprocal.
            divides = name == "several groups" and scheme and scheme.codes == "nvfp4"
            assert_allclose(values(actual.matrix), expected.matrix.values, 3e-7 * bool(divides))
            assert_array_equal(actual.bias, expected.bias)
            assert isinstance(actual.matrix, Dense) == (not scheme or weight.kind == "dense")


@pytest.mark.parametrize("name", FORMATS)
def test_dummy_weights_have_the_checkpoints_formats_and_size(written, name):
    real, dummy = (find_model(written(name)[0], dummy_weights=each) for each in (False, True))
    assert weight_bytes(dummy.spec, "bfloat16") == weight_bytes(real.spec, "bfloat16")
    ours, theirs = open_weights(dummy), open_weights(real)
    for weight in matrices(real.spec, 3, 1):
        made, read = ours.linear(weight).matrix, theirs.linear(weight).matrix
        assert type(made) is type(read)
        assert values(made).astype(np.float32).std() == pytest.approx(0.02, rel=0.25)
        if isinstance(read, BlockQuantized):
            assert made.encoding == read.encoding
            assert [each.span for each in made.scales] == [each.span for each in read.scales]


@pytest.mark.parametrize("target", BACK_ENDS)
@pytest.mark.parametrize(
    "name",
    [
        "mxfp4",
        "several groups",
        *(
            pytest.param(name, marks=pytest.mark.heavy)
            for name in ("fp8 by block", "modelopt mixed", "kimi's experts")
        ),
    ],
)
def test_logits_are_transformers_on_the_dequantised_weights(written, name, target):
    (model, twin), chunks = written(name), [2 * WINDOW, 7, 1]
    check_alone(Ranks(target, model, tp=3, pp=2), twin, "float32", chunks)
    by_expert = find_model(model).spec.experts is not None
    ranks = Ranks(target, model, "bfloat16", tp=2, expert_parallel=by_expert)
    check_alone(ranks, twin, "bfloat16", chunks)


@pytest.mark.parametrize(
    ("name", "quantization", "gigabytes"),
    [
        ("DeepSeek-V3", "fp8", 695),
        ("Kimi-K2.5", "compressed-tensors int4", 594),
        ("Llama-3.1-70B-Instruct-FP8", "modelopt fp8", 72.7),
        ("MiniMax-M2.5", "fp8", 237),
        ("Qwen3-235B-A22B-FP8", "fp8", 244),
        ("Qwen3.6-35B-A3B-NVFP4", "modelopt fp8+nvfp4", 20.8),
        ("gpt-oss-120b", "mxfp4", 68.8),
    ],
)
def test_published_configs_are_sized_in_their_formats(name, quantization, gigabytes):
    if "SPLITSERVE_TEST_DATA" not in os.environ:
        pytest.skip("SPLITSERVE_TEST_DATA is not set")
    source = find_model(
        Path(os.environ["SPLITSERVE_TEST_DATA"], "configs", name), dummy_weights=True
    )
    assert (source.spec.quantization_name, source.stored_dtype) == (quantization, "bfloat16")
    assert weight_bytes(source.spec, "bfloat16") == pytest.approx(gigabytes * 1e9, rel=0.003)


@pytest.mark.parametrize("size", [0, 1e-9, 0.03, 500])
def test_fp8_at_load_rounds_as_torch_does(size):
    weight = np.random.default_rng(0).normal(0, size, (1000, 70)).astype(ml_dtypes.bfloat16)
    weight[0, :5] = 448, 17, 19, 2**-10, 3 * 2**-10  # with a scale of 1, ties
    whole, floats = quantize(weight, range(70)), torch.tensor(weight.astype(np.float32))
    [(scales, _)] = whole.scales
    assert_allclose(scales[:, 0], floats.abs().amax(1) / 448, atol=1e-18)
    expected = (floats / torch.tensor(scales)).to(torch.float8_e4m3fn).view(torch.uint8)
    assert_array_equal(whole.codes(), expected)


@pytest.mark.parametrize("name", ["gpt2", "gpt-oss", "qwen3.5-moe"])
def test_fp8_at_load_is_near_the_original_and_the_same_in_every_layout(saved, name):
    plain, source = find_model(saved(name)), find_model(saved(name), quantization="fp8")
    assert (source.digest, source.spec.quantization_name) == (plain.digest, "fp8")
    ours, theirs = open_weights(source), open_weights(plain)
    for weight in matrices(source.spec, 3, 1):
        part, floats = ours.linear(weight).matrix, theirs.linear(weight).matrix.values
        assert isinstance(part, Dense) == (weight.kind == "dense" or weight.layer is None)
        assert_allclose(values(part), floats, rtol=1 / 16, atol=1e-5)
        rows = ours.linear(weight._replace(inputs=range(weight.inputs.stop))).matrix
        assert_array_equal(values(part), values(rows)[:, weight.inputs.start :])


def test_the_option_confirms_a_format_and_changes_none(written, llama):
    model, _ = written("modelopt fp8")
    assert find_model(model, quantization="modelopt") == find_model(model)
    assert find_model(model, dummy_weights=True, quantization="awq").spec.quantization_name == "awq"
    assert "is not quantised, and --quantization mxfp4" in llama.refusal(quantization="mxfp4")
    folder = Folder(model, llama.path.with_name("other"))
    assert "quantised with modelopt, not int8" in folder.refusal(quantization="int8")


def test_the_tensors_say_what_is_quantised_whatever_the_config_lists(written, tmp_path):
    model, twin = written("fp8 by tensor")
    folder, stale = Folder(model, tmp_path / "model"), Folder(twin, tmp_path / "stale")
    for each in (folder, stale):
        each.configure(quantization_config={"quant_method": "fp8", "ignored_layers": ["up_proj"]})
    assert find_model(folder.path).spec == find_model(model).spec
    assert find_model(stale.path).spec == find_model(twin).spec


def test_fp8_is_read_from_a_pickle(written, tmp_path):
    model, twin = written("fp8 by tensor")
    folder = Folder(model, tmp_path / "model")
    torch.save(load_file(folder.weights), folder.path / "pytorch_model.bin")
    folder.weights.unlink()
    ours, theirs = (linear(open_weights(find_model(each)), "up", 0) for each in (folder.path, twin))
    assert_array_equal(values(ours.matrix), theirs.matrix.values)


def group(**weights):
    groups = {"group_0": {"targets": ["re:.*up_proj"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "config_groups": groups}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (None, "layers.0.self_attn.q_proj is quantised, and the config has no quantization_config"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "q_proj has FP8 in the format 'e5m2'"),
        ({"quant_method": "fp8", "weight_block_size": [8, 8]}, "q_proj has a scale for each 8 in"),
        (
            {"quant_method": "fp8", "weight_block_size": [64, 64]},
            "q_proj.weight_scale has shape [1], and config.json calls for [2, 2]",
        ),
        ({"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"}, "q_proj has the quant_algo 'W4A"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "where only uint8 is supported"),
        (group(num_bits=3), "layers.0.mlp.up_proj has 3-bit weights"),
        (group() | {"format": "marlin-24"}, "up_proj has the format 'marlin-24'"),
        (group() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "q_proj has sparsity"),
        (group() | {"transform_config": {"config_groups": {}}}, "q_proj has a transform"),
        (group() | {"ignore": ["re:("]}, "'(' is not a regular expression"),
    ],
    ids=lambda value: value[-30:] if isinstance(value, str) else "",
)
def test_a_scheme_that_we_lack_is_refused_with_a_tensors_name(written, tmp_path, settings, cause):
    folder = Folder(written("fp8 by tensor")[0], tmp_path / "model")
    folder.configure(quantization_config=settings)
    assert cause in folder.refusal()


@pytest.mark.parametrize(
    ("part", "tensor", "cause"),
    [
        ("weight_scale", None, "lack layers.0.mlp.up_proj.weight_scale,"),
        ("weight_scale", torch.ones(1, 96), "weight_scale has shape [1, 96]"),
        ("weight", torch.ones(160, 96), "up_proj.weight is stored as 'float32'"),
        ("weight", torch.ones(160, 96).to(torch.float8_e5m2), "weight is stored as 'F8_E5M2'"),
        ("weight_zero_point", torch.ones(1), "hold 'layers.0.mlp.up_proj.weight_zero_point'"),
        ("pre_quant_scale", torch.ones(96), "hold 'layers.0.mlp.up_proj.pre_quant_scale'"),
    ],
    ids=range(6),
)
def test_tensors_that_cannot_be_right_are_refused(written, tmp_path, part, tensor, cause):
    folder = Folder(written("fp8 by tensor")[0], tmp_path / "model")
    tensors = load_file(folder.weights) | {f"{UP}.{part}": tensor}
    save_file({n: t.clone() for n, t in tensors.items() if t is not None}, folder.weights)
    assert cause in folder.refusal()


def test_a_cut_file_is_refused_with_the_first_tensor_that_it_lacks(written, tmp_path):
    folder = Folder(written("mxfp4")[0], tmp_path / "model")
    data = folder.weights.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    name = "model.layers.1.mlp.experts.down_proj_blocks"
    folder.weights.write_bytes(
        data[: start + json.loads(data[8:start])[name]["data_offsets"][1] - 1]
    )
    assert f"and lacks '{name}'" in folder.refusal()


def test_fp8_that_is_stored_transposed_is_refused(saved, tmp_path):
    """Its matrices may be square, so their shapes would not show it."""
    model, _ = write_quantized(saved("gpt-oss"), tmp_path, fp8((32, 32), skip="lm_head|router"))
    assert (
        "gate_up_proj is quantised and stored transposed" in Folder(model, tmp_path / "m").refusal()
    )
