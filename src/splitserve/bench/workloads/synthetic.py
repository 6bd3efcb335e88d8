"""Synthetic traffic: preset lengths, and Poisson or bursty arrivals."""

import random
from typing import Literal

from splitserve.bench.workloads.lengths import log_normal, uniform
from splitserve.bench.workloads.requests import Workload, WorkloadRequest
from splitserve.bench.workloads.sessions import WORKING_SET_TOKENS, agent_turns

Arrivals = Literal["poisson", "bursty"]

# Gaps follow a gamma distribution with this standard deviation over its mean.
GAP_VARIATION: dict[Arrivals, float] = {"poisson": 1.0, "bursty": 3.0}


# The lengths of prompts and of outputs. Each fits a model of 2,048 tokens.
PRESETS = {
    "chat": (log_normal(192, 0.8, 1500), log_normal(48, 0.6, 200)),
    "summary": (uniform(600, 1200), uniform(32, 96)),
    "code": (log_normal(768, 0.7, 1900), log_normal(13, 0.9, 128)),
}
AGENT = "agent"


def synthetic(
    preset: str,
    count: int,
    arrivals: Arrivals = "poisson",
    seed: int = 0,
    working_set_tokens: int = WORKING_SET_TOKENS,
) -> Workload:
    """One of `PRESETS`, or `AGENT`, at one request a second. `Workload.at_rate` gives any other."""
    rng = random.Random(f"lengths {seed}")
    if preset == AGENT:
        requests = tuple(agent_turns(count, working_set_tokens, rng))
    else:
        prompt, output = PRESETS[preset]
        requests = tuple(
            WorkloadRequest(index, 0.0, prompt(rng), output(rng)) for index in range(count)
        )
    return with_arrivals(Workload(preset, requests, None), arrivals, seed).at_rate(1.0)


def with_arrivals(workload: Workload, arrivals: Arrivals, seed: int = 0) -> Workload:
    """The same requests at random times, at exactly the same mean rate, or else one a second."""
    rng, shape = random.Random(f"arrivals {seed}"), GAP_VARIATION[arrivals] ** -2
    requests, now_s = [], 0.0
    for request in workload.requests:
        requests.append(request.arriving_at(now_s))
        now_s += rng.gammavariate(shape, 1.0)
    return workload.with_requests(requests).at_rate(workload.rate or 1.0)
