"""The step benchmark counts work as transformers' model has it, and runs."""

from benchmarks.cases import StepCase, weight_bytes
from benchmarks.step import measure
from splitserve.models.loader.source import find_model
from testkit.checkpoints import SMOLLM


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


def test_a_report_has_a_line_for_each_case(tiny_llama):
    cases = [StepCase("decode", 2, 1, 40), StepCase("prefill", 1, 40, 40)]
    report = measure(find_model(tiny_llama), "bfloat16", threads=2, cases=cases, rounds=1)
    assert [line.split()[0] for line in report.lines()][-2:] == ["decode", "prefill"]
    assert all(step.share_of_limit.median > 0 for step in report.steps)
