import argparse
import itertools
import math

import numpy as np
import pytest

from splitserve.bench.workloads.prompts import SAFE_TOKEN_IDS, prompt_token_ids
from splitserve.bench.workloads.requests import Workload, WorkloadRequest
from splitserve.bench.workloads.synthetic import PRESETS, synthetic
from splitserve.cli.arguments import workload_flags
from splitserve.errors import ConfigError

SHARING = Workload(
    "sharing",
    (
        WorkloadRequest(0, 0.0, 1100, 10, (0, 1, 2), 512),
        WorkloadRequest(1, 1.0, 1500, 20, (0, 1, 3), 512),
        WorkloadRequest(2, 4.0, 300, 30, (0,), 512),
    ),
    rate=0.5,
)


def column(workload, name):
    return [getattr(request, name) for request in workload.requests]


def shared(first, second, seeds=(0, 0)):
    pairs = zip(*map(prompt_token_ids, (first, second), seeds), strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))


def from_flags(*words, max_length=None):
    parser = argparse.ArgumentParser()
    workload_flags.add_workload_arguments(parser, preset_requests=7)
    arguments = parser.parse_args(map(str, words))
    workload = workload_flags.load_workload(arguments)
    return workload_flags.fit_workload(workload, arguments, max_length)


def test_presets_have_their_stated_lengths():
    chat, summary = synthetic("chat", 5000), synthetic("summary", 5000)
    for name, median, sigma, most in (("prompt", 192, 0.8, 1500), ("output", 48, 0.6, 200)):
        lengths = column(chat, f"{name}_tokens")
        expected = [median, median * math.exp(sigma), most]
        assert np.percentile(lengths, [50, 84.13, 100]) == pytest.approx(expected, rel=0.05)
    assert set(column(summary, "output_tokens")) == set(range(32, 97))
    assert np.percentile(column(summary, "prompt_tokens"), [0, 100]).tolist() == [600, 1200]
    for preset in PRESETS:
        workload = synthetic(preset, 2000).limited(2048, "miss")
        assert not any(map(workload.is_too_long, workload.requests))


@pytest.mark.parametrize(("arrivals", "variation"), [("poisson", 1), ("bursty", 3)])
def test_arrivals_have_the_exact_rate_and_their_burstiness(arrivals, variation):
    gaps = np.diff(column(synthetic("chat", 10_000, arrivals).at_rate(4), "arrival_s"))
    assert gaps.mean() == pytest.approx(0.25)
    assert gaps.std() / gaps.mean() == pytest.approx(variation, rel=0.1)


def test_a_rate_stretches_and_a_loop_repeats():
    assert column(SHARING.at_rate(2), "arrival_s") == [0, 0.25, 1]
    assert column(SHARING.at_rate(math.inf), "arrival_s") == [0, 0, 0]
    looped = SHARING.resized(7)
    assert column(looped, "arrival_s") == [0, 1, 4, 6, 7, 10, 12]
    assert column(looped, "output_tokens") == [10, 20, 30, 10, 20, 30, 10]


def test_prompts_share_just_the_tokens_that_the_trace_says():
    first, second, third, *next_lap = SHARING.resized(6).requests
    assert (shared(first, second), shared(first, third)) == (1024, 300)
    assert shared(*next_lap[:2]) == 1024
    assert shared(first, next_lap[0]) == shared(first, first, seeds=(0, 1)) == 0
    assert shared(*SHARING.scaled(0.1, 1).requests[:2]) == 102
    assert shared(*synthetic("chat", 2).requests) == 0
    ids = prompt_token_ids(second, 0)
    assert len(ids) == 1500
    assert all(each in SAFE_TOKEN_IDS for each in ids)


def test_requests_over_the_limit_miss_or_are_skipped_or_cut():
    missing = SHARING.limited(1110, "miss")
    assert list(map(missing.is_too_long, missing.requests)) == [False, True, False]
    assert column(SHARING.limited(1110, "skip"), "index") == [0, 2]
    assert column(SHARING.limited(1110, "truncate"), "prompt_tokens") == [1100, 1090, 300]
    cut = SHARING.limited(40, "truncate")
    assert (column(cut, "prompt_tokens"), column(cut, "output_tokens")) == (
        [30, 20, 20],
        [10, 20, 20],
    )
    with pytest.raises(ConfigError, match="every request"):
        SHARING.limited(100, "miss")


def test_the_flags_give_the_asked_rate_after_skipping_and_for_a_clump(tmp_path):
    trace = tmp_path / "trace.csv"
    trace.write_text("time,prompt,output\n0,10,1\n0,10,1\n0,10,1\n9,500,1\n")
    flags = ("--trace", trace, "--rate", 4)
    assert column(from_flags(*flags), "arrival_s") == pytest.approx([0, 0, 0, 0.75])
    skipping = from_flags(*flags, "--too-long", "skip", "--prompt-scale", 2, max_length=600)
    assert column(skipping, "prompt_tokens") == [20, 20, 20]
    assert skipping.requests[-1].arrival_s == pytest.approx(0.5)
    assert from_flags() == synthetic("chat", 7) != from_flags("--workload-seed", 1)


@pytest.mark.parametrize(("name", "message"), [("a.txt", "must end in"), ("b/a.png", "no folder")])
def test_a_plot_that_could_not_be_saved_is_refused_first(tmp_path, name, message):
    with pytest.raises(ConfigError, match=message):
        from_flags("--plot", tmp_path / name, "--trace", tmp_path / "absent")


@pytest.mark.parametrize("working_set", [20_000, 200_000])
def test_agent_sessions_hold_the_working_set_from_start_to_end(working_set):
    requests = synthetic("agent", 6000, working_set_tokens=working_set).requests
    last_turn = {each.session: each.index for each in requests}
    lengths, held = {}, []
    for each in requests:
        assert lengths.get(each.session, each.history_tokens) == each.history_tokens
        lengths[each.session] = each.prompt_tokens + each.output_tokens
        assert each.history_tokens < each.prompt_tokens < lengths[each.session] <= 4000
        if last_turn[each.session] == each.index:
            del lengths[each.session]
        held.append(sum(length - 512 for length in lengths.values()))
    for start in (300, 3000):
        assert sum(held[start : start + 600]) / 600 == pytest.approx(working_set, rel=0.15)
    first, second = (prompt_token_ids(each, 0) for each in requests[:2])
    assert first[:512] == second[:512]
    assert first[512:520] != second[512:520]
