"""Packed checkpoints hold the values that their packer meant, and int8 is near the original."""

import shutil

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file

from splitserve.models.footprint import layers_bytes
from splitserve.models.loader.checkpoint import open_weights
from splitserve.models.loader.source import find_model
from splitserve.models.loader.tensors import modules
from splitserve.models.quantization.int8 import quantize
from testkit.checkpoints import PROSE, SMOLLM, random_prompt
from testkit.oracle import Oracle, oracle
from tests.backends.compare import assert_right, check_alone, tokens_for
from tests.models.cases import (
    BACK_ENDS,
    NATIVE,
    PACKED,
    TRITON,
    WINDOW,
    floats,
    linear,
    loaded,
    values,
)
from tests.models.conftest import Folder
from tests.support.engine import Engine
from tests.support.packing import Recipe, pack_checkpoint
from tests.support.ranks import Ranks

UP = "model.layers.0.mlp.up_proj"
CHUNKS = [2 * WINDOW, 7, 1]
SLOW = ("awq-latent", "gptq-delta-rule", "gptq-per-layer-inputs")


@pytest.mark.parametrize("name", PACKED)
def test_any_part_of_a_packed_matrix_has_the_packers_values(packed, name):
    source, twin = map(find_model, packed(name))
    ours, theirs, random = open_weights(source), open_weights(twin), np.random.default_rng(0)
    for key, module in modules(source.spec).items():
        if module.weight.kind != "linear":
            continue
        # The last expert, and the rows as they are stored.
        one = {"experts": module.weight.experts and module.weight.experts[-1:], "head_order": ()}
        one |= {"head_stride": 0}
        whole = one | {"outputs": range(len(module.rows))}
        assert_array_equal(
            values(linear(ours, *key, **whole).matrix), floats(theirs, *key, **whole)
        )
        outputs, inputs = (
            range(*sorted(random.choice(size + 1, 2, replace=False)))
            for size in (len(module.rows), len(module.weight.inputs))
        )
        part, expected = (
            linear(w, *key, outputs=outputs, inputs=inputs, **one) for w in (ours, theirs)
        )
        assert_array_equal(values(part.matrix), expected.matrix.values)
        assert_array_equal(part.bias, expected.bias)
    name = next(n for n in ("value", "latent", "delta_value") if (n, 2) in modules(source.spec))
    assert linear(ours, name, 2).matrix.codes.strides[0] == 1  # the native packer's fastest


@pytest.mark.parametrize(
    ("name", "word", "first"),
    [("gptq", 0x76543210, np.s_[:8, 0]), ("awq", 0x75316420, np.s_[0, :8])],
)
def test_a_word_holds_its_codes_in_the_formats_order(name, word, first, request):
    folder = request.getfixturevalue(name)
    filled = {f"{UP}.qweight": word, f"{UP}.qzeros": 0x77777777}
    folder.rewrite(lambda ts: ts | {n: np.full_like(ts[n], each) for n, each in filled.items()})
    weight = linear(open_weights(find_model(folder.path)), "up", 0).matrix
    assert weight.codes.T[first].tolist() == list(range(8))
    assert (weight.zeros == (8 if name == "gptq" else 7)).all()


@pytest.mark.parametrize(
    ("meta", "zeros"),
    [(None, [0, 7, 8]), ({"quantizer": ["optimum:1.24.0", "gptqmodel:2.2.0"]}, [0, 8, 8])],
)
def test_a_zero_point_of_0_borrows_from_its_neighbour_only_in_gptqmodel(gptq, meta, zeros):
    gptq.configure(quantization_config=Recipe().settings | {"meta": meta})
    gptq.rewrite(lambda ts: ts | {f"{UP}.qzeros": np.full_like(ts[f"{UP}.qzeros"], 0x7777776F)})
    assert (
        linear(open_weights(find_model(gptq.path)), "up", 0).matrix.zeros[:3, 0].tolist() == zeros
    )


@pytest.mark.parametrize(("part", "kind"), [("g_idx", np.int64), ("scales", np.float32)])
def test_a_wider_type_holds_the_same_values(gptq, packed, part, kind):
    gptq.rewrite(lambda ts: ts | {f"{UP}.{part}": ts[f"{UP}.{part}"].astype(kind)})
    ours, twin = (open_weights(find_model(each)) for each in (gptq.path, packed("gptq")[1]))
    assert_array_equal(values(linear(ours, "up", 0).matrix), floats(twin, "up", 0))


def test_act_order_with_no_groups_needs_no_g_idx(packed, tmp_path):
    model, twin = packed("gptq-no-groups")
    folder = Folder(model, tmp_path / "model")
    folder.configure(quantization_config=Recipe(group_size=-1, act_order=True).settings)
    folder.rewrite(lambda ts: {n: t for n, t in ts.items() if not n.endswith(".g_idx")})
    ours, theirs = (linear(open_weights(find_model(each)), "up", 0) for each in (folder.path, twin))
    assert_array_equal(values(ours.matrix), theirs.matrix.values)


@pytest.mark.parametrize("target", BACK_ENDS)
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.heavy if n in SLOW else ()) for n in PACKED]
)
def test_a_packed_checkpoint_matches_transformers_on_its_dequantised_weights(packed, name, target):
    model, twin = packed(name)
    check_alone(Ranks(target, model, tp=3, pp=2), twin, "float32", CHUNKS)
    check_alone(Ranks(target, model, "bfloat16"), twin, "bfloat16", CHUNKS)


@pytest.mark.parametrize("target", TRITON)
@pytest.mark.parametrize("name", ["gptq-act-order", "awq-in-part"])
def test_a_packed_checkpoint_matches_transformers_with_triton(packed, name, target):
    model, twin = packed(name)
    check_alone(Ranks(target, model), twin, "float32", [2 * WINDOW, 1])


def test_a_packed_checkpoint_split_between_unequal_layouts_gives_transformers_tokens(packed):
    (model, twin), prompt = packed("gptq-act-order"), random_prompt(4 * WINDOW, 0)
    with Engine(model, backend="native", quantization="gptq", decode_tp=3, threads=1) as engine:
        assert engine.generate([prompt], 20) == [oracle(twin).greedy(prompt, 20)]


@pytest.mark.heavy
def test_a_real_model_in_4_bits_matches_transformers_on_its_dequantised_weights(tmp_path):
    recipe = Recipe(group_size=64, act_order=True)
    model, twin = pack_checkpoint(find_model(SMOLLM).folder, tmp_path, recipe)
    prompt = oracle(twin).tokenizer.encode(PROSE)[:40]
    exact, rounded = (
        Ranks(NATIVE, model, dtype, tp=2, pool_tokens=48).logits(prompt, [30, 9, 1])
        for dtype in ("float32", "bfloat16")
    )
    assert_right(exact, twin, prompt, [30, 39, 40], "float32")
    errors = (rounded - exact) - np.logaddexp.reduce(rounded, 1, keepdims=True)
    errors += np.logaddexp.reduce(exact, 1, keepdims=True)
    likeliest = np.take_along_axis(errors, exact.argsort()[:, -5:], 1)
    assert np.abs(likeliest).max() < Oracle(twin, int8_activations=True).tolerance("bfloat16")
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("size", [0, 1e-9, 1e-4, 0.03, 500])
def test_int8_rounds_to_the_nearest_step_of_a_scale_that_16_bits_hold(size):
    weight = np.random.default_rng(0).normal(0, size, (100, 70)).astype(np.float32)
    whole = quantize(weight, range(70))
    assert (np.abs(values(whole) - weight) <= whole.scales * 0.5001).all()
    tightest = np.abs(weight).max(axis=1, keepdims=True) / 127
    assert (whole.scales <= tightest * 1.01 + 2**-24).all()
    for kind in (np.float16, ml_dtypes.bfloat16):
        assert_array_equal(whole.scales.astype(kind).astype(np.float32), whole.scales)
    assert_array_equal(values(quantize(weight[7:90], range(5, 9))), values(whole)[7:90, 5:9])


@pytest.mark.parametrize("target", BACK_ENDS)
@pytest.mark.parametrize(
    "name",
    [
        "qwen2",
        "gpt2",
        "opt-350m",
        "gpt-oss",
        *(
            pytest.param(name, marks=pytest.mark.heavy)
            for name in ("deepseek", "qwen3.5-moe", "gemma4-moe")
        ),
    ],
)
def test_int8_is_near_the_original_and_the_same_in_every_layout(saved, name, target):
    model = loaded(saved(name), quantization="int8")
    prompt = tokens_for(saved(name), sum(CHUNKS), 0, model.spec.vocab_size)
    whole = Ranks(target, model).logits(prompt, CHUNKS)
    assert_right(whole, saved(name), prompt, np.cumsum(CHUNKS), "bfloat16")
    with pytest.raises(AssertionError):  # it is quantised at all
        assert_right(whole, saved(name), prompt, np.cumsum(CHUNKS), "float32")
    divided = Ranks(target, model, tp=3, pp=2).logits(prompt, CHUNKS)
    np.testing.assert_allclose(divided, whole, atol=1e-4 * np.abs(whole).max())


@pytest.mark.parametrize("method", ["int8", "gptq", "awq"])
def test_dummy_weights_are_quantised_on_request(saved, method):
    source = find_model(saved("llama3"), dummy_weights=True, quantization=method)
    whole = linear(open_weights(source), "down", 1).matrix
    assert whole.bits == (8 if method == "int8" else 4)
    assert values(whole).std() == pytest.approx(0.02, rel=0.1)
    assert abs(values(whole).mean()) < 0.001
    part = linear(open_weights(source), "down", 1, outputs=range(3, 50), inputs=range(130, 141))
    assert_array_equal(values(part.matrix), values(whole)[3:50, 130:141])


def test_the_footprint_of_a_packed_layer_is_near_its_size_on_disk(awq):
    stored = sum(t.nbytes for n, t in load_file(awq.weights).items() if ".0." in n and t.ndim == 2)
    spec = find_model(awq.path).spec
    assert stored <= layers_bytes(spec, "float16") / spec.num_layers < 1.1 * stored


def test_the_option_only_confirms_a_packed_format(gptq, llama):
    assert find_model(gptq.path, quantization="gptq") == find_model(gptq.path)
    assert "quantised with gptq, not awq" in gptq.refusal(quantization="awq")
    assert "quantised with gptq, not int8" in gptq.refusal(quantization="int8")
    assert "is not quantised" in llama.refusal(quantization="awq")


def test_the_digest_tells_formats_apart_and_leaves_int8_to_its_own_field(gptq, llama):
    assert find_model(llama.path, quantization="int8").digest == find_model(llama.path).digest
    first = find_model(gptq.path).digest
    gptq.configure(quantization_config=Recipe("gptq_v2").settings)
    assert find_model(gptq.path).digest != first


GPTQ, AWQ = Recipe().settings, Recipe("awq").settings


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "hqq"}, "with 'hqq'"),
        ({"load_in_8bit": True}, "'bitsandbytes'"),
        ({"group_size": 64}, "an unnamed method"),
        (AWQ | {"version": "GEMV"}, "AWQ in the format 'gemv'"),
        (AWQ | {"version": "marlin"}, "'marlin'"),
        (AWQ | {"format": "gemv_fast"}, "gemv_fast"),
        (AWQ | {"backend": "llm-awq"}, "'llm-awq'"),
        (AWQ | {"bits": 8}, "8-bit AWQ"),
        (GPTQ | {"checkpoint_format": "marlin"}, "GPTQ in the format 'marlin'"),
        (GPTQ | {"is_marlin_format": True}, "'marlin'"),
        (GPTQ | {"format": "gptq_v2"}, "'gptq and gptq_v2'"),
        (GPTQ | {"bits": 3}, "3-bit GPTQ"),
        (GPTQ | {"pack_dtype": "int16"}, "'int16'"),
        (GPTQ | {"rotation": "hadamard"}, "'rotation'"),
        (GPTQ | {"adapter": {"name": "lora"}}, "'adapter'"),
        (GPTQ | {"dynamic": {"+:.*mlp.*": {"bits": 8}}}, "'dynamic'"),
        (GPTQ | {"group_size": -2}, "group_size"),
        (GPTQ | {"group_size": 64}, "qzeros has shape [3, 12], and config.json calls for [2, 12]"),
        (AWQ, "q_proj.qweight has shape"),
        (None, "q_proj is quantised, and the config has no quantization_config"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_quantisation_is_refused_by_name(gptq, settings, named):
    gptq.configure(quantization_config=settings)
    assert named in gptq.refusal()


@pytest.mark.parametrize(
    ("part", "tensor", "cause"),
    [
        ("g_idx", None, "lack layers.0.mlp.up_proj.g_idx"),
        ("g_idx", np.full(96, 3, np.int32), "names a group beyond its 3"),
        ("scales", None, "lack layers.0.mlp.up_proj.scales"),
        ("qweight", np.zeros((12, 160), np.int16), "stored as 'I16'"),
        ("bias", np.ones(160, np.float16), "hold 'layers.0.mlp.up_proj.bias'"),
    ],
    ids=range(5),
)
def test_packed_tensors_that_cannot_be_right_are_refused(gptq, part, tensor, cause):
    gptq.configure(quantization_config=GPTQ | {"desc_act": True})
    changed = {f"{UP}.{part}": tensor}
    gptq.rewrite(lambda ts: {n: t for n, t in (ts | changed).items() if t is not None})
    assert cause in gptq.refusal()
