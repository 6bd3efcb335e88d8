"""A short, seeded run of every target. `make fuzz` runs them for longer."""

import pytest

from tests.fuzz import harness
from tests.fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_any_input_gives_a_usable_value_or_a_typed_error(name, tmp_path):
    target = TARGETS[name]
    assert all(target.accepts(sample, tmp_path) for sample in target.samples())
    verdicts = [target.accepts(data, tmp_path) for data in target.inputs(0, target.quick_runs)]
    assert any(verdicts)
    assert not (target.refusal and all(verdicts))


def spin(data, folder):
    while True:
        pass


@pytest.mark.parametrize(
    ("use", "symptom"),
    [
        (lambda data, _: data[99], IndexError),
        (lambda *_: bytes(2 * harness.MAX_GROWTH_BYTES), MemoryError),
        (spin, harness.HangError),
    ],
)
def test_a_crash_a_large_allocation_and_a_hang_all_show(use, symptom, tmp_path, monkeypatch):
    monkeypatch.setattr(harness, "MAX_CPU_S", 0.2)
    with pytest.raises(symptom):
        harness.Target(list, None, use, ValueError).accepts(b"", tmp_path)
