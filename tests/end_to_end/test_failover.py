"""Streams outlive their workers: each token arrives once, and is the one it would have been."""

import random
import threading

import psutil
import pytest

from splitserve.errors import WorkerError
from testkit.checkpoints import random_prompt
from testkit.oracle import oracle
from testkit.server import wait_until
from tests.support.engine import Engine

PROMPT = random_prompt(40, "failover")
SEEDED = {"temperature": 1.2, "top_p": 0.9, "seed": 5, "frequency_penalty": 0.3}


def ready(engine):
    return [each for each in engine.status().instances if each.state == "ready"]


def wait_until_all_ready(engine):
    wait_until(lambda: len(ready(engine)) == len(engine.status().instances), "replacements", 120)


@pytest.fixture(scope="module")
def pair(tiny_llama):
    options = {"decode_tp": 2, "transport": "tcp", "worker_timeout": 3}
    # With drafts, a stream that is asked for again would end before its rank is killed.
    with Engine(tiny_llama, speculation=False, **options) as engine:
        yield engine


@pytest.mark.parametrize("fault", ["kill", "suspend"])
def test_a_stream_whose_decode_rank_is_killed_or_frozen_goes_on_at_the_prefill_instance(
    pair, fault
):
    wait_until_all_ready(pair)
    [undisturbed] = pair.generate([PROMPT], 600, **SEEDED)
    before = pair.clean_status()
    rank = psutil.Process(before.instances[1].pids[1])
    streams = [pair.submit(PROMPT, 600), pair.submit(PROMPT, 600, **SEEDED)]
    streams[1].wait_for_tokens(5)
    getattr(rank, fault)()
    oracle(pair.model).assert_greedy(PROMPT, streams[0].result(), 600)
    assert streams[1].result() == undisturbed
    assert [token.index for token in streams[0].tokens] == list(range(600))
    wait_until_all_ready(pair)
    after = pair.clean_status()
    assert after.failovers == before.failovers + 2
    assert after.instances[1].restarts == before.instances[1].restarts + 1
    assert not rank.is_running()
    pair.generate([PROMPT], 3)
    assert pair.clean_status().handoffs.completed == after.handoffs.completed + 1


def test_leased_prompts_are_recomputed_when_the_prefill_instance_dies(pair):
    wait_until_all_ready(pair)
    prefill, decode = (psutil.Process(each.pids[0]) for each in pair.status().instances)
    prompts = [random_prompt(length, "leased") for length in (9, 70)]
    decode.suspend()  # so that it pulls no KV
    streams = [pair.submit(prompt, 10) for prompt in prompts]
    streams[-1].wait_for_tokens(1)
    prefill.kill()
    decode.resume()
    right = [oracle(pair.model).greedy(prompt, 10) for prompt in prompts]
    assert [stream.result() for stream in streams] == right
    assert pair.clean_status().instances[1].prompt_tokens_computed >= 9 + 70


@pytest.fixture
def poison_token(tmp_path, monkeypatch):
    """Workers started after this die when they are given token 7 twice in a row."""
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        "if 'splitserve.runtime.rank.main' in sys.orig_argv:\n"
        "    from splitserve.core.sequence import Sequence\n"
        "    schedule = Sequence.schedule\n"
        "    def deadly(self, *chunk):\n"
        "        return os._exit(9) if self.tokens[:2] == [7, 7] else schedule(self, *chunk)\n"
        "    Sequence.schedule = deadly\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    return [7, 7, 1]


@pytest.mark.heavy
def test_a_request_that_keeps_killing_the_only_worker_fails_alone(tiny_llama, poison_token):
    with Engine(tiny_llama, mode="colocated") as engine:
        innocent, guilty = engine.submit(PROMPT, 600), engine.submit(poison_token, 5)
        with pytest.raises(WorkerError, match=r"4 instances in a row .* exited with status 9"):
            guilty.result()
        late = engine.submit(PROMPT, 5)  # no instance is ready, but one is on its way
        oracle(tiny_llama).assert_greedy(PROMPT, innocent.result(), 600)
        assert late.result() == oracle(tiny_llama).greedy(PROMPT, 5)
        assert engine.clean_status().instances[0].restarts == 4


@pytest.mark.heavy
@pytest.mark.timeout(600)
def test_thirty_random_kills_and_freezes_under_load_fail_no_request(tiny_llama):
    jobs = [(random_prompt(20 + 9 * n, "chaos"), SEEDED if n % 2 else {}) for n in range(12)]
    with Engine(tiny_llama, prefill=2, decode=2, worker_timeout=2) as engine:
        undisturbed = [engine.submit(prompt, 300, **fields).result() for prompt, fields in jobs]
        assert undisturbed[0] == oracle(tiny_llama).greedy(jobs[0][0], 300)
        outcomes, done = [], threading.Event()

        def client(seed):
            draw = random.Random(seed)
            while not done.is_set():
                job = draw.randrange(len(jobs))
                try:
                    output = engine.submit(jobs[job][0], 300, **jobs[job][1]).result()
                    outcomes.append("right" if output == undisturbed[job] else "wrong")
                except Exception as error:
                    outcomes.append(repr(error))

        clients = [threading.Thread(target=client, args=(seed,)) for seed in range(6)]
        for thread in clients:
            thread.start()
        draw = random.Random(0)
        try:
            for _ in range(30):
                served = len(outcomes)
                wait_until(lambda n=served: len(outcomes) > n + 6, "more answers", 120)
                victim = psutil.Process(
                    draw.choice(wait_until(lambda: ready(engine), "one")).pids[0]
                )
                draw.choice([victim.kill, victim.suspend])()
                wait_until(lambda victim=victim: not victim.is_running(), "it to be ended")
        finally:
            done.set()
            for thread in clients:
                thread.join()
        wait_until_all_ready(engine)
        status = engine.clean_status()
    assert set(outcomes) == {"right"}
    assert sum(each.restarts for each in status.instances) >= 30
    assert status.failovers >= 30
