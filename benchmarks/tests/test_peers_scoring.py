"""The peer benchmark's arithmetic: the search, the ratios and the verdicts."""

import pytest

from benchmarks.peers.goodput_search import first_rate, next_run, run_at
from benchmarks.peers.results import Plan, Results, Started
from benchmarks.peers.rows import longest_gap
from benchmarks.peers.systems import SYSTEMS, HostCpu
from benchmarks.peers.table import markdown
from splitserve.bench.goodput import GoodputTrial, estimate_goodput
from splitserve.bench.report import RequestResult, score
from splitserve.bench.workloads.requests import Workload, WorkloadRequest
from splitserve.bench.workloads.synthetic import synthetic
from splitserve.config.slo import SLOConfig
from splitserve.errors import ConfigError

OBJECTIVES = SLOConfig(1.0, 0.05)


def trial(rate, passes):
    request = WorkloadRequest(0, 0.0, 1, 1)
    outcome = (
        RequestResult(request, 0.5, 0.5) if passes else RequestResult(request, error="given up")
    )
    return GoodputTrial(rate, score([outcome], OBJECTIVES, rate))


def search(goodputs, first_rates):
    trials = {}
    while run := next_run(trials, first_rates):
        name, rate = run
        trials.setdefault(name, []).append(trial(rate, rate <= goodputs[name]))
    return trials


def results_with(samples=(), trials=(), has_experts=False, gguf=None):
    plan = Plan(
        model="tiny",
        systems=list(SYSTEMS),
        rows=[],
        rounds=3,
        one_stream=(1, 2),
        prefill=1,
        streams=(16, 1, 2),
        long_prompt=1,
        requests=40,
        length_scale=1.0,
        seed=0,
        goodput_minutes=1.0,
        time_scale=1.0,
        has_experts=has_experts,
        gguf=gguf,
    )
    return Results(
        cpu="a CPU",
        cores=2,
        isa="avx2",
        plan=plan,
        started=dict.fromkeys(SYSTEMS, Started([], {}, {})),
        samples=dict(samples),
        trials=dict(trials),
    )


def ratio_cells(results, label):
    (line,) = (line for line in markdown(results).splitlines() if line.startswith(f"| {label} |"))
    return [cell.strip() for cell in line.split("|")[2:-1]]


@pytest.mark.parametrize("guess", [0.7, 2.0, 6.0])
@pytest.mark.parametrize("best", ["a", "b", "c"])
def test_the_search_brackets_the_best_system_and_repeats_both_ends(best, guess):
    goodputs = {"a": 1.3, "b": 1.7, "c": 0.4} | {best: 2.3}
    trials = search(goodputs, dict.fromkeys(goodputs, guess))
    found = estimate_goodput(trials.pop(best))
    assert found.passed_at <= 2.3 < found.missed_at < 1.1 * found.passed_at
    rates = [each.rate for each in found.trials]
    assert rates.count(found.passed_at) == rates.count(found.missed_at) == 2
    for others in trials.values():
        misses = [each for each in others if not each.report.attainment]
        assert sum(each.rate <= found.passed_at for each in misses) >= 2


def test_a_slow_system_skips_the_long_runs_at_low_rates():
    trials = search({"fast": 2.3, "slow": 0.2}, {"fast": 2.0, "slow": 0.3})
    assert [each.rate > 2 for each in trials["slow"]] == [True, True]


def test_the_search_gives_up_on_a_system_that_never_passes():
    assert len(search({"a": 0}, {"a": 1.0})["a"]) == 6


def test_a_faster_rate_gets_whole_repeats_of_the_same_requests():
    workload = synthetic("chat", 40)
    slow, fast = (run_at(workload, rate, OBJECTIVES) for rate in (1.0, 8.0))
    lengths = [[(r.prompt_tokens, r.output_tokens) for r in run.requests] for run in (slow, fast)]
    assert lengths[1] == lengths[0] * 3
    assert fast.rate == pytest.approx(8.0, rel=0.02)


def test_the_first_rate_counts_a_prompts_time_once():
    # 16 streams of 200 in and 100 out took 3.2 s for prompts and 3.2 s for outputs.
    workload = Workload("one", (WorkloadRequest(0, 0.0, 500, 250),), 1.0)
    assert first_rate(workload, 1000, 1600 / 6.4, (16, 200, 100)) == pytest.approx(0.7)


def test_a_stall_is_any_gap_that_overlaps_the_long_prompt():
    streams = [[0, 9, 10.5, 13, 14, 30], [0, 8, 11, 12, 13, 14]]
    assert longest_gap(streams, 10, 13.5) == 3


def test_a_ratio_pairs_rounds_with_the_best_peer():
    streams = {"auto": [300, 600, 330], "vllm": [200, 400, 220], "openvino": [100, 900, 100]}
    stall = {"auto": [90], "vllm": [900], "openvino": [200], "split": [45], "colocated": [500]}
    results = results_with({"streams": streams, "stall": stall})
    assert ratio_cells(results, "16 streams")[:4] == ["1.50 against vllm", "", "1.50", "met"]
    assert ratio_cells(results, "stall")[:5] == [
        *("0.45 against openvino", "", "at most 0.33", "missed", "2.00 against split")
    ]


@pytest.mark.parametrize(("share", "verdict"), [(0.93, "met"), (0.91, "missed")])
def test_the_hardwares_limit_also_meets_a_target(share, verdict):
    samples = {"one-stream": {"auto": [100], "llama.cpp": [99]}}
    results = results_with(samples | {"share of read bandwidth": {"auto": [share]}})
    assert ratio_cells(results, "one stream")[3] == verdict


@pytest.mark.parametrize(
    ("peer", "share", "verdict"), [(79, 0.81, "met"), (79, 0.79, "missed"), (81, 0.99, "missed")]
)
def test_with_experts_one_stream_needs_both_its_ratio_and_its_share(peer, share, verdict):
    samples = {"one-stream": {"auto": [100], "llama.cpp": [peer]}}
    samples["share of read bandwidth"] = {"auto": [share]}
    cells = ratio_cells(results_with(samples, has_experts=True), "one stream")
    assert cells[2:4] == ["1.25, and 80%", verdict]


@pytest.mark.parametrize(
    ("peer", "ratio", "verdict"),
    [
        ([(1.0, True), (1.25, False)], "4.00 (3.20 to 5.00)", "met"),
        ([(2.0, True), (2.5, False)], "2.00 (1.60 to 2.50)", "met, within the spread"),
        ([(4.0, True), (5.0, False)], "1.00 (0.80 to 1.25)", "missed"),
        ([(1.0, False)], "at least 4.00", "met"),
        ([(4.0, False)], "at least 1.00", "unknown"),
        ([(1.0, True)], "at most 5.00", "unknown"),
    ],
)
def test_a_goodput_ratio_claims_no_more_than_its_brackets(peer, ratio, verdict):
    trials = {"auto": [trial(4.0, True), trial(5.0, False)], "vllm": [trial(*run) for run in peer]}
    cells = ratio_cells(results_with(trials={"chat": trials}), "`chat` goodput")
    assert (cells[0], cells[3]) == (f"{ratio} against vllm", verdict)


def test_a_gguf_file_has_a_target_against_each_engine():
    prefill = {"auto": [120], "bfloat16": [100], "colocated": [500], "llama.cpp": [40]}
    prefill |= {"openvino": [60], "openvino-2048": [110]}
    one = {"auto": [20], "llama.cpp": [19], "openvino": [19]}
    samples = {"prefill": prefill, "one-stream": one, "share of read bandwidth": {"auto": [0.91]}}
    assert markdown(results_with(samples, gguf="Q4_0")).split("\n\n")[2].splitlines()[2:] == [
        "| one stream | 1.05 against llama.cpp | 91% of read bandwidth | 1.25, or 90% | met |",
        "| one stream | 1.05 against openvino |  | 1.20 | missed |",
        "| prefill | 3.00 against llama.cpp |  | 2.50 | met |",
        "| prefill | 1.09 against openvino-2048 |  | 1.20 | missed |",
        "| prefill | 1.20 against bfloat16 |  | 1.50 | missed |",
    ]


def test_saved_results_read_back_unless_they_are_of_another_format(tmp_path):
    results = results_with({"stall": {"auto": [9.0]}}, {"chat": {"auto": [trial(1.0, False)]}})
    results.failures["vllm"] = "it did not start"
    results.save(path := tmp_path / "results.json")
    assert markdown(Results.load(path)) == markdown(results)
    assert "**vllm dropped out**: it did not start" in markdown(results)
    results.format_version += 1
    results.save(path)
    with pytest.raises(ConfigError, match="has format 2"):
        Results.load(path)


def test_a_llama_build_that_leaves_instructions_unused_is_noticed():
    machine = HostCpu((0,), frozenset({"avx2", "avx512f", "avx512_bf16"}))
    assert machine.unused_by_llama("CPU : AVX2 = 1 | AVX512_BF16 = 1 | OPENMP = 1 | ") == ["AVX512"]
