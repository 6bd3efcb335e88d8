"""Real processes give transformers' tokens, whatever the request's shape or the pool's pressure."""

import random

import psutil
import pytest

from splitserve.errors import InvalidRequestError, OverloadedError
from testkit.checkpoints import random_prompt
from testkit.oracle import oracle
from tests.support.engine import Engine

DEPLOYMENTS = {
    "shm": {"transport": "shm", "swap_space": 0.01},
    "tcp": {"transport": "tcp", "max_num_batched_tokens": 37},
    "colocated": {"mode": "colocated", "swap_space": 0.0005},
}


@pytest.fixture(scope="module")
def engines(tiny_llama):
    with (
        Engine(tiny_llama, kv_cache_tokens=640, **DEPLOYMENTS["shm"]) as shm,
        Engine(tiny_llama, kv_cache_tokens=640, **DEPLOYMENTS["tcp"]) as tcp,
        Engine(tiny_llama, kv_cache_tokens=640, **DEPLOYMENTS["colocated"]) as colocated,
    ):
        yield {"shm": shm, "tcp": tcp, "colocated": colocated}


@pytest.fixture(params=DEPLOYMENTS)
def engine(engines, request):
    yield engines[request.param]
    assert engines[request.param].clean_status().handoffs.failed == 0


def right(engine, prompts, count):
    return [oracle(engine.model).greedy(prompt, count) for prompt in prompts]


def test_prompts_around_a_block_boundary_are_right_cold_and_cached(engine):
    for length in (1, 15, 16, 17, 32):
        prompts = [random_prompt(length, "edge")]
        for _ in range(3):
            assert engine.generate(prompts, 20) == right(engine, prompts, 20)


def test_one_or_two_tokens_end_with_the_exact_count(engine):
    prompt = random_prompt(20, "short")
    for count in (1, 2):
        stream = engine.submit(prompt, count)
        assert [stream.result()] == right(engine, [prompt], count)
        assert [token.finish_reason for token in stream.tokens] == [None, "length"][-count:]


def test_a_stop_token_that_comes_first_drops_the_hand_off(engine):
    prompt = random_prompt(20, "stop")
    [[first]] = right(engine, [prompt], 1)
    before = engine.clean_status().handoffs.completed
    stream = engine.submit(prompt, 50, stop=(first,))
    assert stream.result() == [first]
    assert stream.tokens[0].finish_reason == "stop"
    assert engine.clean_status().handoffs.completed == before


def test_512_output_tokens_are_right(engine):
    prompt = random_prompt(30, "long")
    oracle(engine.model).assert_greedy(prompt, engine.submit(prompt, 512).result(), 512)


def test_a_repeated_prompt_is_served_from_the_cache(engine):
    prompt = random_prompt(100, "cache")
    cold = engine.submit(prompt, 4)
    cold.result()
    warm = engine.submit(prompt, 4)
    assert warm.result() == cold.result()
    assert (cold.tokens[0].cached_tokens, warm.tokens[0].cached_tokens) == (0, 96)


def test_the_decode_instance_pulls_only_what_its_cache_lacks(engines):
    engine, prompt = engines["shm"], random_prompt(100, "lacks")
    moved = [engine.clean_status().handoffs.bytes]
    for _ in range(2):
        engine.generate([prompt], 4)
        moved.append(engine.clean_status().handoffs.bytes)
    block_bytes = 6 * 3 * 2 * 16 * 16 * 4
    assert [moved[1] - moved[0], moved[2] - moved[1]] == [7 * block_bytes, block_bytes]


def test_a_seed_gives_the_same_tokens_alone_in_a_batch_split_and_colocated(engines):
    prompt = random_prompt(50, "seed")
    sampling = {"temperature": 1.3, "top_p": 0.95, "top_k": 100, "repetition_penalty": 1.2}
    sampling |= {"presence_penalty": 0.3, "frequency_penalty": 0.2}
    [alone] = engines["colocated"].generate([prompt], 60, seed=7, **sampling)
    assert [alone] != engines["colocated"].generate([prompt], 60, seed=8, **sampling)
    for engine in engines.values():
        crowd = [random_prompt(10 * n, "crowd") for n in range(1, 8)]
        assert engine.generate([*crowd, prompt], 60, seed=7, **sampling)[-1] == alone


@pytest.mark.parametrize("options", DEPLOYMENTS.values(), ids=DEPLOYMENTS)
def test_sixteen_long_requests_share_a_pool_that_fits_one(tiny_llama, options):
    prompts = [random_prompt(100, seed) for seed in range(16)]
    with Engine(tiny_llama, kv_cache_tokens=512, **options) as engine:
        for prompt, output in zip(prompts, engine.generate(prompts, 200), strict=True):
            oracle(tiny_llama).assert_greedy(prompt, output, 200)
        status = engine.clean_status()
    assert status.instances[-1].preemptions > 0
    assert status.handoffs.failed == 0


def test_swapping_computes_no_prompt_token_on_the_decode_instance(engines):
    engine = engines["shm"]
    before = engine.clean_status().instances[-1].preemptions
    engine.generate([random_prompt(100, f"swap {n}") for n in range(6)], 200)
    decode = engine.clean_status().instances[-1]
    assert decode.preemptions > before
    assert decode.prompt_tokens_computed == 0


def test_aborts_at_every_stage_leave_nothing_held_and_memory_flat(engine):
    draw = random.Random(0)

    def abort_a_hundred():
        streams = [engine.submit(random_prompt(90, draw.random()), 400) for _ in range(100)]
        # The pool fits a few, so the others are queued, in prefill, on lease or swapped out.
        streams[0].wait_for_tokens(150)
        for stream in draw.sample(streams, len(streams)):
            engine.abort(stream)
        status = engine.clean_status()
        return sum(psutil.Process(each.pids[0]).memory_info().rss for each in status.instances)

    first = abort_a_hundred()
    assert max(abort_a_hundred() for _ in range(3)) - first < 16 << 20
    prompts = [random_prompt(40, "after")]
    assert engine.generate(prompts, 10) == right(engine, prompts, 10)


@pytest.mark.parametrize(
    ("prompt", "max_tokens", "complaint"),
    [
        ([], 1, "empty"),
        ([1] * 640, 1, "has 640 tokens"),
        ([1] * 600, 41, "1 to 40"),
        ([1], 0, "max_tokens is 0"),
        ([1, 512], 1, "token id 512"),
        ([-1], 1, "token id -1"),
    ],
)
def test_a_request_that_cannot_fit_is_refused_at_once(engines, prompt, max_tokens, complaint):
    with pytest.raises(InvalidRequestError, match=complaint):
        engines["shm"].submit(prompt, max_tokens)


def test_a_request_that_fills_the_whole_pool_is_served(engine):
    prompts = [random_prompt(630, "full")]
    assert engine.generate(prompts, 10) == right(engine, prompts, 10)


def test_only_a_full_queue_is_refused(tiny_llama):
    options = {"mode": "colocated", "max_num_seqs": 1, "max_waiting_requests": 2}
    with Engine(tiny_llama, **options) as engine:
        [pid] = engine.instance("both").pids
        psutil.Process(pid).suspend()
        waiting = [engine.submit([1, 2], 3), engine.submit([3], 3)]
        with pytest.raises(OverloadedError, match="--max-waiting-requests 2"):
            engine.submit([4], 3)
        psutil.Process(pid).resume()
        assert [len(stream.result()) for stream in waiting] == [3, 3]
        assert len(engine.submit([4], 3).result()) == 3
