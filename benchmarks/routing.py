"""Cache-aware routing against round-robin, on real instances; and the time that a choice takes.

The model is SmolLM2-135M's shape cut to two layers, with random weights, so that six instances fit
two cores. Each conversation starts its next turn as soon as it has its answer.
"""

import argparse
import asyncio
import json
import random
import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.deployed import between, deployed, fresh_prompt
from benchmarks.probe import Spread, cpu_name
from benchmarks.simulated import simulated_info
from splitserve.config.network import Address
from splitserve.core.router.dispatcher import Dispatcher
from splitserve.core.router.policies import CacheAware
from splitserve.core.router.prefix_index import prefix_keys
from splitserve.core.timeouts import Timeouts
from splitserve.errors import SplitserveError
from splitserve.protocol.messages import CacheChanges, InstanceReport, InstanceStats
from splitserve.protocol.request import Request, Token
from splitserve.protocol.status import InstanceLoad
from splitserve.runtime.deployment import Deployment

CONVERSATIONS, TURNS, TURN_TOKENS, ANSWER_TOKENS = 64, 6, 200, 8
SYSTEM_TOKENS = 512
MODEL = {
    "model_type": "llama",
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 2,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 2048,
    "max_position_embeddings": 4096,
    "dtype": "bfloat16",
}


@dataclass(frozen=True)
class Outcome:
    cached_tokens: int
    p90_ttft_s: float
    busiest_share: float


async def converse(deployment: Deployment, system: list[int]) -> list[tuple[int, float]]:
    history, turns = system.copy(), []
    await asyncio.sleep(random.random())
    for _ in range(TURNS):
        history += fresh_prompt(TURN_TOKENS)
        events: asyncio.Queue[Token | SplitserveError] = asyncio.Queue()
        request = Request(prompt=history.copy(), max_tokens=ANSWER_TOKENS)
        timeline = deployment.submit(request, events.put_nowait).timeline
        for _ in range(ANSWER_TOKENS):
            token = await asyncio.wait_for(events.get(), 300)
            if not isinstance(token, Token):
                raise token
            history.append(token.token_id)
            if token.index == 0:
                turns.append(
                    (token.cached_tokens, between(timeline.submitted, timeline.first_token))
                )
    return turns


async def workload(folder: str, routing: str, system_tokens: int) -> Outcome:
    options = {"load_format": "dummy", "prefill": 4, "decode": 2, "routing": routing}
    async with deployed(folder, **options) as deployment:
        system = fresh_prompt(system_tokens)
        talks = await asyncio.gather(*(converse(deployment, system) for _ in range(CONVERSATIONS)))
        await asyncio.sleep(0.5)  # for the last reports
        served = [each.tokens_generated for each in deployment.status().instances[:4]]
    cached, ttfts = zip(*(turn for talk in talks for turn in talk), strict=True)
    return Outcome(sum(cached), statistics.quantiles(ttfts, n=10)[-1], max(served) / sum(served))


def compare(rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(MODEL))
        pairs = [
            [asyncio.run(workload(folder, each, 0)) for each in ("cache-aware", "round-robin")]
            for _ in range(rounds)
        ]
        shared = asyncio.run(workload(folder, "cache-aware", SYSTEM_TOKENS))
    reuse = Spread.of([ours.cached_tokens / theirs.cached_tokens for ours, theirs in pairs])
    ttft = Spread.of([ours.p90_ttft_s / theirs.p90_ttft_s for ours, theirs in pairs])
    print(f"against round-robin: cached tokens {reuse:.2f} times, p90 TTFT {ttft:.2f} times")
    print(
        f"with one {SYSTEM_TOKENS}-token system prompt, the busiest of four prefill instances "
        f"takes {shared.busiest_share:.0%} of the requests"
    )


def choice_time(instances: int, prompt_tokens: int) -> None:
    """The whole of `submit`, with every instance holding a different length of the prompt."""
    dispatcher = Dispatcher(CacheAware(), Timeouts())
    stem = fresh_prompt(prompt_tokens - 64)
    keys = prefix_keys(stem, 16)
    for number in range(instances):
        info = simulated_info(
            Address("instance", number), "decode" if number % 2 else "prefill", ""
        )
        dispatcher.add(info)
        cache = CacheChanges(0, 1, keys[: random.randint(0, len(keys))], [])
        stats = InstanceStats(prefill_token_s=random.uniform(1e-4, 2e-4))
        dispatcher.receive(
            info.address, InstanceReport(info.incarnation, InstanceLoad(), stats, cache, []), 0
        )
    milliseconds = []
    for number in range(1000):
        request = Request(prompt=stem + fresh_prompt(64), max_tokens=100)
        began = time.perf_counter()
        dispatcher.submit(number, request, 0)
        milliseconds.append(1e3 * (time.perf_counter() - began))
        dispatcher.commands()
    took = Spread.of(milliseconds)
    print(f"routing {prompt_tokens} tokens among {instances} instances: {took:.2f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.routing", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="0 times only the choice")
    args = parser.parse_args()
    print(f"on {cpu_name()}; medians (quartiles)")
    for prompt_tokens in (512, 2048, 8192):
        choice_time(256, prompt_tokens)
    if args.rounds:
        compare(args.rounds)


if __name__ == "__main__":
    main()
