"""The step benchmark counts work as transformers' model has it, and runs."""

import json

import pytest
from msgspec.structs import replace

from benchmarks.cases import StepCase, weight_bytes
from benchmarks.families import cut
from benchmarks.step import measure
from splitserve.errors import ConfigError
from splitserve.models import footprint
from splitserve.models.layers.base import TPShard
from splitserve.models.loader.source import find_model
from testkit.checkpoints import SMOLLM, make_model


def test_the_limits_count_block_quantised_weights_as_they_are_held():
    plain, fp8 = (find_model(SMOLLM, quantization=each).spec for each in (None, "fp8"))
    assert 0.5 < weight_bytes(fp8, "bfloat16") / weight_bytes(plain, "bfloat16") < 0.7


def test_the_limits_count_smollms_matrices_and_kv():
    model = find_model(SMOLLM).spec
    matrices = 134_515_008 - 61 * 576  # its parameters, less those of its norms
    assert weight_bytes(model, "bfloat16") == 2 * matrices
    decode = StepCase("decode", sequences=16, tokens=1, length=256)
    assert decode.size_bytes(model, "bfloat16") == 2 * matrices + 16 * 256 * 23_040
    assert decode.flops(model) == 16 * (2 * matrices + 256 * 30 * 4 * 576)
    layer, kv = (matrices - 49_152 * 576) // 30, 2 * 192 * 576
    first_row = 2 * (29 * layer + kv) + 29 * 4 * 576
    assert StepCase("", 1, 2, 2).flops(model) == StepCase("", 1, 1, 2).flops(model) + first_row


def test_the_limits_count_only_the_experts_in_use(tmp_path):
    shape = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 3}
    routing = {"num_local_experts": 8, "num_experts_per_tok": 2}
    source = find_model(make_model(tmp_path, "granitemoe", **shape | routing))
    model, expert = source.spec, 3 * 64 * 32
    others = weight_bytes(model, "bfloat16", expert_reads=0) // 2
    assert footprint.weight_bytes(model, "bfloat16") == 2 * (others + 3 * 8 * expert)
    assert weight_bytes(model, "bfloat16") == 2 * (others + 3 * 2 * expert)
    pair = model.layers[0].mixer.flops(TPShard(64)).pair
    assert StepCase("", 1, 1, 1).flops(model) == 2 * (others + 3 * 2 * expert) + 3 * pair

    cases = [StepCase("one", 1, 1, 40), StepCase("many", 16, 1, 40)]
    one, many = measure(source, "bfloat16", threads=2, cases=cases, rounds=1).steps
    assert one.experts_in_use == 2 < many.experts_in_use <= 8


def test_a_report_has_a_line_for_each_case(tiny_llama):
    cases = [StepCase("decode", 2, 1, 40), StepCase("prefill", 1, 40, 40)]
    report = measure(find_model(tiny_llama), "bfloat16", threads=2, cases=cases, rounds=1)
    assert [line.split()[0] for line in report.lines()][-2:] == ["decode", "prefill"]
    assert all(step.share_of_limit.median > 0 for step in report.steps)


def dummy(folder, **config):
    shape = {"hidden_size": 64, "intermediate_size": 32, "vocab_size": 600, "head_dim": 16}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    (folder / "config.json").write_text(json.dumps(shape | heads | config))
    return find_model(folder, dummy_weights=True)


def test_the_limits_count_windows_and_skip_the_layers_that_share_kv(tmp_path):
    source = dummy(
        tmp_path,
        model_type="gemma4_text",
        num_hidden_layers=6,
        layer_types=["sliding_attention", "full_attention"] * 3,
        num_kv_shared_layers=2,
        sliding_window=10,
        global_head_dim=32,
        hidden_size_per_layer_input=8,
    )
    model = cut(source.spec, range(2, 6))
    assert [layer.mixer.kv_from for layer in model.layers] == [None, None, 0, 1]
    # Query and output, the MLP, and a per-layer input's three matrices, but not its table.
    sliding, full = (2 * 64 * 4 * size + 3 * 64 * 32 + 3 * 64 * 8 for size in (16, 32))
    kv, head = 2 * 64 * 2 * (16 + 32), 400 * 64
    matrices, pages = 2 * (sliding + full) + kv + head, 2 * 2 * 2 * (10 * 16 + 50 * 32)
    decode, two = StepCase("", 1, 1, 50), StepCase("", 1, 2, 50)
    assert decode.size_bytes(model, "bfloat16") == 2 * (matrices + pages)
    assert two.flops(model) - decode.flops(model) == 2 * (sliding + kv) + 10 * 4 * 4 * 16
    with pytest.raises(ConfigError, match="must include layer 2"):
        cut(source.spec, range(3, 6))


def test_a_cut_model_with_states_and_fewer_experts_is_timed(tmp_path):
    experts = {"num_experts": 64, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    source = dummy(tmp_path, model_type="qwen3_5_moe_text", num_hidden_layers=8, **experts)
    source = replace(source, spec=cut(source.spec, range(2, 5), experts=4))
    cases = [StepCase("decode", 1, 1, 300), StepCase("prefill", 1, 40, 40)]
    decode, prefill = measure(source, "bfloat16", threads=1, cases=cases, rounds=1).steps
    assert decode.experts_in_use == 2
    assert prefill.experts_in_use == pytest.approx((4 + 4 + 2) / 3)  # the last layer has one row
