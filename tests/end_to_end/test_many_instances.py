"""Several instances of each role under one front end."""

import pytest

from splitserve.errors import OverloadedError
from testkit.checkpoints import random_prompt
from testkit.oracle import oracle
from tests.support.engine import Engine

# Nearly all of each is in whole blocks, so a cache hit outweighs an instance's speed.
PROMPTS = [random_prompt(65 + n % 4, f"many {n}") for n in range(16)]


@pytest.mark.parametrize(
    "options",
    [
        {"prefill": 2, "decode": 3},
        {"prefill": 2, "decode": 2, "routing": "round-robin"},
        {"mode": "colocated", "instances": 2},
    ],
    ids=str,
)
def test_every_instance_serves_and_a_repeated_prompt_finds_its_cache(tiny_llama, options):
    with Engine(tiny_llama, **options) as engine:
        assert engine.generate(PROMPTS, 20) == [oracle(tiny_llama).greedy(p, 20) for p in PROMPTS]
        status = engine.clean_status()
        assert all(each.tokens_generated for each in status.instances)
        assert status.handoffs.failed == 0
        if "routing" not in options:
            for prompt in PROMPTS:
                stream = engine.submit(prompt, 2)
                stream.result()
                assert stream.tokens[0].cached_tokens == 64


def test_shedding_refuses_a_late_request_before_any_compute(tiny_llama):
    with Engine(tiny_llama, shed_late=True, ttft_slo=1e-9) as engine:
        engine.generate(PROMPTS[:1], 2)  # no step has been timed yet
        before = engine.clean_status().instances[0].prompt_tokens_computed
        with pytest.raises(OverloadedError, match="past --ttft-slo 1e-09"):
            engine.submit(PROMPTS[1], 2)
        assert engine.clean_status().instances[0].prompt_tokens_computed == before
