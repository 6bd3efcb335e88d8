"""The step benchmark counts work as transformers' model has it, and runs."""

from benchmarks.cases import StepCase, weight_bytes
from benchmarks.step import measure
from splitserve.models import footprint
from splitserve.models.layers.base import TPShard
from splitserve.models.loader.source import find_model
from testkit.checkpoints import SMOLLM, make_model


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
