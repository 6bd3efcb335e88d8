"""The arithmetic of each kind of costs."""

import itertools
import json
import os
import random
from pathlib import Path

import numpy as np
import pytest

from splitserve.config.engine import EngineConfig
from splitserve.config.parallel import Layout
from splitserve.errors import ConfigError
from splitserve.planning.costs.base import Contention
from splitserve.planning.costs.fitting import TimedStep, fit_and_check, fit_curve, nonnegative_fit
from splitserve.planning.costs.loading import load_costs
from splitserve.planning.profiler.step_cases import StepLimits
from splitserve.protocol.step import Chunk
from splitserve.protocol.step_shape import StepShape, decode_shape, prefill_shape, step_shape
from tests.planning.costs.parts import LLAMA_8B, OPT_13B, curve, model_of, profile_of

LIMITS = StepLimits(tokens=512, streams=96, positions=2048, kv_tokens=20_000)
ENTRY = {
    "prefill": [20, 0.1, 1e-5],
    "decoding_smallbs": [18, 5e-4, 0.04],
    "decoding_largebs": [8, 4e-4, 0.15],
    "decoding_large_small_bs_threshold": 95,
}


@pytest.fixture
def llama(tmp_path):
    return model_of(tmp_path / "llama", LLAMA_8B)


def costs_of(profile, model, **options):
    return load_costs(str(profile), EngineConfig(model.name, **options), model)


def pass_s(costs, shape, tp=1, pp=1, threads=1):
    return sum(stage(shape) for stage in costs.stages(Layout(tp, pp), threads))


def shapes_of(cases):
    return [
        step_shape([Chunk(0, c.start, [1] * c.length, [[]], [None] * c.samples) for c in case])
        for case in cases
    ]


def test_a_shape_counts_what_each_token_attends_to():
    chunks = [Chunk(0, 9, [1], [[]], []), Chunk(1, 5, [1, 2, 3], [[]], [])]
    assert step_shape(chunks) == StepShape(1, 10, 3, 5, 6 + 7 + 8, 0)


def test_the_nonnegative_fit_is_the_best_over_every_set_of_terms():
    rng = np.random.default_rng(0)
    for _ in range(40):
        terms, target = rng.normal(size=(8, 5)) + 1, rng.normal(size=8) + 1
        best = np.linalg.norm(target)
        for size in range(1, 6):
            for some in map(list, itertools.combinations(range(5), size)):
                weights = np.linalg.lstsq(terms[:, some], target, rcond=None)[0]
                if weights.min() >= 0:
                    best = min(best, np.linalg.norm(terms[:, some] @ weights - target))
        found = nonnegative_fit(terms, target)
        assert found.min() >= 0
        assert np.linalg.norm(terms @ found - target) == pytest.approx(best)


def test_the_timed_cases_find_the_knee_and_predict_shapes_beyond_them():
    rng, truth = random.Random(0), curve()
    seen, unseen = (
        [TimedStep(s, truth.seconds(s) * rng.gauss(1, 0.01)) for s in shapes_of(cases)]
        for cases in (LIMITS.cases_to_fit(), LIMITS.cases_to_hold_out())
    )
    fitted, error = fit_and_check(1, 1, seen, unseen)
    assert 0 < error.median <= error.worst < 0.05
    for shape in (decode_shape(3, 700), decode_shape(200, 300), prefill_shape(2000, 3000)):
        assert fitted.seconds(shape) == pytest.approx(truth.seconds(shape), rel=0.08)
    assert fitted.tokens.seconds(12) < 1.1 * fitted.tokens.seconds(1)


def test_the_error_is_of_steps_that_the_fit_has_not_seen():
    truth = curve()
    seen = [TimedStep(shape, truth.seconds(shape)) for shape in shapes_of(LIMITS.cases_to_fit())]
    odd = decode_shape(40, 100)
    _, error = fit_and_check(1, 1, seen, [TimedStep(odd, 2 * truth.seconds(odd))])
    assert error.worst == pytest.approx(0.5, abs=0.02)


def test_a_fit_to_noisy_steps_keeps_their_mean():
    shape = decode_shape(4, 100)
    samples = [TimedStep(shape, seconds) for seconds in (0.01, 0.01, 0.01, 0.05) * 10]
    assert fit_curve(1, 1, samples).seconds(shape) == pytest.approx(0.02)


@pytest.mark.parametrize("limits", [LIMITS, StepLimits(16, 1, 2, 16), StepLimits(16, 2, 64, 32)])
def test_cases_keep_within_their_limits(limits):
    for case in limits.all_cases():
        assert 0 < sum(chunk.length for chunk in case) <= limits.tokens
        assert len(case) <= limits.streams
        assert all(0 <= chunk.start <= limits.positions - chunk.length for chunk in case)


def test_measured_costs_extend_to_other_threads_and_layouts(llama):
    costs, shape = profile_of(llama).costs(llama), decode_shape(20, 300)
    measured_s = curve().seconds(shape)
    by_threads = [pass_s(costs, shape, threads=n) / measured_s for n in (1, 2, 4, 8, 16)]
    assert by_threads == pytest.approx([2, 1, 0.6, 0.4, 0.4])
    first_s, last_s = (stage(shape) for stage in costs.stages(Layout(1, 2), 2))
    assert first_s + last_s == pytest.approx(measured_s)
    assert last_s - first_s == pytest.approx(curve().draws.seconds(20))
    collectives_s = 32 * (1e-5 + 20 * 1e-6)
    assert pass_s(costs, shape, tp=2, threads=2) == pytest.approx(measured_s / 2 + collectives_s)


def test_neighbours_slow_a_step_and_an_idle_core_spares_it():
    cpu = Contention(cores=4, crowding=0.2, theft=1.0)
    assert [cpu.slowdown(2, others) for others in (0, 1, 2, 6)] == pytest.approx([1, 1.1, 1.2, 2.4])
    assert [cpu.stolen_s(1.0, busy) for busy in (3, 4)] == [0, 0.25]
    assert Contention().slowdown(1, 2) == 3


def test_a_machine_that_slowed_during_one_stream_still_gives_a_step_some_time():
    steps = [TimedStep(decode_shape(1, n), 1e-7 * n * n) for n in range(101, 141)]
    assert fit_curve(1, 1, steps).tokens.seconds(1) > 0


def test_a_roofline_is_bound_by_bandwidth_and_then_by_compute(llama, tmp_path):
    costs = costs_of("h100", llama)
    assert costs.origin == "estimated"
    assert "estimated" in costs.label
    read_s, multiply_s = 15e9 / 3.35e12, 2 * 7e9 * 4096 / 989e12
    assert read_s < pass_s(costs, decode_shape(1, 100)) < 2 * read_s
    assert multiply_s < (prefill_s := pass_s(costs, prefill_shape(4096))) < 2 * multiply_s
    assert prefill_s / 4 < pass_s(costs, prefill_shape(4096), tp=4) < prefill_s / 2
    packed = costs_of("H100", model_of(tmp_path / "packed", LLAMA_8B, "int8"))
    assert pass_s(packed, decode_shape(1, 100)) < 0.7 * pass_s(costs, decode_shape(1, 100))


def test_distserves_formulas_hold_and_extend_to_chunks_and_mixed_steps(tmp_path):
    path = tmp_path / "fits.json"
    path.write_text(
        json.dumps({"facebook/opt-66b": {"2": ENTRY}, "facebook/opt-13b": {"1": ENTRY}})
    )
    costs = costs_of(path, model_of(tmp_path / "any-name", OPT_13B))
    assert costs.origin == "imported"
    assert 1e3 * pass_s(costs, prefill_shape(1000)) == pytest.approx(20 + 100 + 10 + 1)
    assert 1e3 * costs.stages(Layout(1, 2))[0](prefill_shape(1000)) == pytest.approx(130 / 2 + 2)
    assert 1e3 * pass_s(costs, decode_shape(94, 100)) == pytest.approx(18 + 4.7 + 3.76)
    assert 1e3 * pass_s(costs, decode_shape(95, 100)) == pytest.approx(8 + 3.8 + 14.25)
    chunked_s = pass_s(costs, prefill_shape(400)) + pass_s(costs, prefill_shape(600, 400))
    assert 1e3 * chunked_s == pytest.approx(131 + 21 + 400 * 5e-4)
    parts = decode_shape(32, 500), prefill_shape(256)
    alone_s = [pass_s(costs, part) for part in parts]
    assert max(alone_s) < pass_s(costs, StepShape(*np.add(*parts))) < sum(alone_s)
    with pytest.raises(ConfigError, match="it knows TP 1,"):
        costs.stages(Layout(2))
    with pytest.raises(ConfigError, match=r"no entry for .*facebook/opt-13b"):
        costs_of(path, model_of(tmp_path / "opt-13b", OPT_13B | {"num_hidden_layers": 4}))
    with pytest.raises(ConfigError, match="16-bit"):
        costs_of(path, model_of(tmp_path / "any-name", OPT_13B), dtype="float32")


@pytest.mark.skipif("SPLITSERVE_TEST_DATA" not in os.environ, reason="needs SPLITSERVE_TEST_DATA")
def test_distserves_own_profile_gives_its_simulators_figures(tmp_path):
    path = Path(os.environ["SPLITSERVE_TEST_DATA"], "profiles/profiler-a100-80g.distserve.json")
    model = model_of(tmp_path / "opt", OPT_13B)
    imported, estimated = costs_of(path, model), costs_of("A100", model)
    for shape, milliseconds in ((prefill_shape(512), 73.15), (decode_shape(32, 512), 31.44)):
        assert 1e3 * pass_s(imported, shape) == pytest.approx(milliseconds, abs=0.01)
        assert 1e3 * pass_s(estimated, shape) == pytest.approx(milliseconds, rel=0.2)
