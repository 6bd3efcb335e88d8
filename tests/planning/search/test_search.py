"""The search, on hardware whose best deployment is known."""

import shlex

import pytest

from splitserve import ConfigError
from splitserve.bench.workloads.synthetic import with_arrivals
from splitserve.cli.arguments.flags import engine_config
from splitserve.cli.main import build_parser
from splitserve.cli.output import plan_report
from splitserve.config.engine import EngineConfig
from splitserve.planning.search.phases import Kinds
from splitserve.planning.search.planner import Planner
from splitserve.planning.search.problem import Problem
from splitserve.planning.search.workers import start_workers
from tests.planning.simulator.toys import LinearSteps, run, toy_site, workload_of, write_model

# Alone, a prompt takes 110 ms, and each later token 10.
WORKLOAD = with_arrivals(workload_of(*[(0.0, 100, 4)] * 1000), "poisson")
POOR_SCALING = LinearSteps(scaling=0.7)


def plan(site, devices, rate=None, processes=1, **given):
    problem = Problem(site, given, WORKLOAD, devices, rate, effort=0.05)
    with start_workers(problem, processes) as workers:
        return problem, Planner(problem, workers, lambda note: None).plan()


def layouts(verdict):
    return [(phase.layout.tp, phase.layout.pp, count) for phase, count in verdict.choice.groups]


def test_splitting_wins_where_any_prompt_would_make_a_stream_late(folder):
    problem, verdicts = plan(toy_site(folder, POOR_SCALING), 4, ttft_slo=1.0, tpot_slo=0.016)
    best = verdicts[0]
    colocated = next(each for each in verdicts if each.choice.mode == "colocated")
    split = next(each for each in verdicts if each.choice.mode == "split")
    assert split.goodput > 1.3 * colocated.goodput > 0
    assert colocated.limit.text.startswith("TPOT")
    assert "prefill" in split.limit.text
    # However short the runs: three devices can't compute more than 30 such prompts a second.
    assert 20 < split.goodput < 30
    assert [each.goodput for each in verdicts] == sorted(
        (each.goodput for each in verdicts), reverse=True
    )
    assert plan_report.unmet(problem, best) is None


def test_a_tight_ttft_takes_tensor_parallelism_and_the_goodput_holds_in_a_long_run(folder):
    site = toy_site(folder, POOR_SCALING)
    problem, [best, *_] = plan(site, 2, mode="colocated", ttft_slo=0.1, tpot_slo=1.0)
    assert layouts(best) == [(2, 1, 1)]
    options = problem.options(best.choice)
    assert run(site, WORKLOAD.at_rate(best.goodput / 2), **options).report().attainment > 0.9
    assert run(site, WORKLOAD.at_rate(best.goodput * 2), **options).report().attainment < 0.9


def test_a_rate_gets_the_fewest_devices_that_serve_it(folder):
    site = toy_site(folder, POOR_SCALING)
    given = {"mode": "colocated", "tpot_slo": 1.0, "pipeline_parallel_size": 1}
    problem, [best, *_] = plan(site, 64, rate=24.0, **given)
    assert best.choice.devices == 3  # each serves just under 10 a second
    assert best.goodput >= 24
    problem, [best, *_] = plan(site, 2, rate=24.0, **given)
    assert "short" in plan_report.unmet(problem, best)


def test_with_a_slow_network_kv_stays_within_nodes(folder):
    site = toy_site(folder, POOR_SCALING, devices_per_node=2, network=1e6)
    _, [best, *_] = plan(site, 4, mode="split", tpot_slo=0.016)
    assert best.choice.copies == 2 or best.choice.pairs_stages
    assert best.goodput > 10


def test_matching_stages_share_a_node_when_two_instances_do_not_fit_on_one(tmp_path):
    folder = write_model(tmp_path, hidden_size=16384, intermediate_size=65536)  # 32 GiB
    site = toy_site(folder, POOR_SCALING, devices_per_node=2, network=1e8)
    problem, [best, *_] = plan(site, 4, mode="split", tpot_slo=0.016)
    assert layouts(best) == [(1, 2, 1), (1, 2, 1)]
    assert "--launcher ray --transport cuda-ipc" in problem.command(best.choice)
    with pytest.raises(ConfigError, match="does not fit"):
        plan(site, 1)


def test_a_saturated_front_end_leads_to_copies(folder):
    site = toy_site(folder, POOR_SCALING, host={"request_s": 0.08})
    _, [best, *_] = plan(site, 4, mode="colocated", tpot_slo=1.0)
    assert best.choice.copies > 1
    assert best.goodput > 2 / 0.08


def test_objectives_out_of_reach_are_named_with_the_size_of_the_miss(folder):
    problem, [best, *_] = plan(toy_site(folder), 2, ttft_slo=10.0, tpot_slo=0.0025)
    assert best.goodput == 0
    assert "TPOT is 0.005 s at the 90th percentile, 2.00 times --tpot-slo 0.0025" in (
        plan_report.unmet(problem, best)
    )


def test_a_cpus_commands_parse_and_fit_its_cores_and_processes_change_nothing(folder):
    site = toy_site(folder, POOR_SCALING, cores=4)
    given = {"enable_prefix_caching": False, "max_model_len": 512, "pipeline_parallel_size": 1}
    problem, verdicts = plan(site, 2, **given)
    assert {each.choice.mode for each in verdicts} == {"colocated", "split", "auto"}
    for verdict in verdicts:
        words = shlex.split(problem.command(verdict.choice))
        config = engine_config(build_parser().parse_args(words[1:]))
        assert config == EngineConfig(str(folder), **problem.options(verdict.choice))
        assert (config.enable_prefix_caching, config.max_model_len) == (False, 512)
        ranks = sum(config.layout(role).size for role in config.instance_roles().values())
        assert ranks * config.threads <= 2
    assert plan(site, 2, processes=2, **given)[1] == verdicts


def test_a_colocated_pipeline_starts_from_steps_that_keep_its_streams_on_time(folder):
    problem = Problem(toy_site(folder), {"tpot_slo": 0.3}, WORKLOAD, 2)
    kinds = Kinds(problem, ["both"]).by_role["both"]
    budgets = {
        each.phase.layout.pp: each.phase.budget for each in kinds if each.phase.layout.tp == 1
    }
    assert budgets == {1: 512, 2: 256}  # steps of 522 and 266 ms
