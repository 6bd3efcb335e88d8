"""The default mode, in real processes."""

import os
import signal
from pathlib import Path

import pytest

from splitserve.config.engine import EngineConfig
from splitserve.core.router.request_state import Route
from splitserve.errors import ConfigError
from splitserve.models.loader.source import find_model
from splitserve.protocol.request import Request
from splitserve.runtime.resolve_config import resolve_config
from splitserve.runtime.resources.cpu_placement import find_cores, place_on_cores
from testkit.checkpoints import random_prompt
from testkit.oracle import oracle
from tests.support.engine import Engine, Stream

PROMPTS = [random_prompt(20 + 13 * n, "auto") for n in range(10)]


@pytest.fixture(scope="module")
def engine(tiny_llama):
    with Engine(tiny_llama, mode=None, kv_cache_tokens=640, tpot_slo=0.005) as engine:
        yield engine


def right(engine, count):
    return [oracle(engine.model).greedy(prompt, count) for prompt in PROMPTS]


def test_one_stream_gets_the_whole_machine(engine):
    assert engine.generate(PROMPTS[:1], 20) == right(engine, 20)[:1]
    status = engine.clean_status()
    assert (status.mode, [each.role for each in status.instances]) == ("auto", ["both", "both"])
    [busy] = [each for each in status.instances if each.tokens_generated]
    tasks = f"/proc/{busy.pids[0]}/task"
    names = [Path(tasks, task, "comm").read_text().strip() for task in os.listdir(tasks)]
    assert names.count("splitserve-cpu") + 1 == place_on_cores(1, find_cores())[0].threads
    for task in os.listdir(tasks):
        assert os.sched_getaffinity(int(task)) == os.sched_getaffinity(0)


def test_tokens_are_right_when_a_full_pool_brings_in_the_second_instance(engine):
    assert engine.generate(PROMPTS, 20) == right(engine, 20)
    assert all(each.tokens_generated for each in engine.clean_status().instances)


def test_either_instance_can_take_either_role(engine, monkeypatch):
    dispatcher = engine.deployment._dispatcher
    members = list(dispatcher.instances.by_link.values())
    for turn, pair in enumerate((members, members[::-1])):
        route, prompt = Route(*pair, 50, []), random_prompt(50, f"role {turn}")
        monkeypatch.setattr(dispatcher._policy, "route", lambda *_, route=route: route)
        before = engine.clean_status().handoffs.completed
        assert engine.generate([prompt], 8) == [oracle(engine.model).greedy(prompt, 8)]
        handoffs = engine.clean_status().handoffs
        assert (handoffs.completed, handoffs.failed, handoffs.transport) == (before + 1, 0, "shm")


def test_a_stream_outlives_the_instance_that_was_given_all_the_cores(engine):
    stream, deployment = Stream(), engine.deployment

    def kill_at_the_second_token(event):
        stream(event)
        if len(stream.tokens) == 2:
            [busy] = [each for each in deployment._instances.values() if each.is_busy]
            os.kill(busy.info.pids[0], signal.SIGKILL)

    request = Request(prompt=PROMPTS[0], max_tokens=100)
    engine.on_loop(deployment.submit, request, kill_at_the_second_token)
    assert stream.result() == oracle(engine.model).greedy(PROMPTS[0], 100)


@pytest.mark.parametrize(
    ("options", "mode", "roles"),
    [
        ({}, "auto", ["both"] * 2),
        ({"instances": 3}, "auto", ["both"] * 3),
        ({"decode_max_num_seqs": 4}, "split", ["prefill", "decode"]),
        ({"mode": "auto", "prefill": 2}, "auto", ["both"] * 3),
        ({"mode": "colocated"}, "colocated", ["both"]),
    ],
)
def test_the_flags_choose_the_mode_and_the_instances(tiny_llama, options, mode, roles):
    config = EngineConfig(tiny_llama, **options)
    settings = resolve_config(config, find_model(tiny_llama), config.instance_roles())
    assert (config.mode, [each.role for each in settings]) == (mode, roles)
    assert {each.shares_cores for each in settings} == {mode == "auto"}


def test_a_count_of_instances_does_not_mix_with_roles():
    with pytest.raises(ConfigError, match="--instances needs --mode colocated or auto"):
        EngineConfig("model", instances=2, prefill=1)
