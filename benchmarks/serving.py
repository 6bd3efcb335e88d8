"""What serving adds to the kernels: start-up, HTTP streaming and the hand-off."""

import argparse
import asyncio
import os
import time

import uvloop

from benchmarks.cases import BLOCK_SIZE, StepCase
from benchmarks.client import complete, time_streams
from benchmarks.deployed import between, deployed, fresh_prompt, plain_server, run
from benchmarks.probe import Spread, cpu_name
from benchmarks.step import StepTimer
from splitserve.config.cache import CacheConfig
from splitserve.config.scheduler import SchedulerConfig
from splitserve.core.kv_cache.manager import KVCacheManager
from splitserve.core.scheduler.scheduler import Scheduler
from splitserve.core.scheduler.step_planner import StepPlanner
from splitserve.core.sequence import Sequence
from splitserve.models.cache_groups import KVCacheSpec
from splitserve.models.loader.source import find_model
from splitserve.protocol.messages import Attempt
from splitserve.protocol.request import Request

STREAMS, PROMPT_TOKENS, OUTPUT_TOKENS = 16, 256, 128
STEP_TOKENS = 512
THREADS = 2


def start_up(model: str, rounds: int) -> None:
    seconds = []
    for _ in range(rounds):
        began = time.monotonic()
        with plain_server(
            model, "--dtype", "bfloat16", env={"PYTHONDONTWRITEBYTECODE": ""}
        ) as server:
            asyncio.run(complete(server.url, 8, 8))
            seconds.append(time.monotonic() - began)
    print(f"serve, to the first answer: {Spread.of(seconds):.1f} s")


def streaming(model: str, rounds: int) -> None:
    whole = StepCase("streams", STREAMS, 1, PROMPT_TOKENS + OUTPUT_TOKENS)
    chunk = StepCase("chunk", 1, STEP_TOKENS, STEP_TOKENS)
    timer = StepTimer(find_model(model), "bfloat16", THREADS, [whole, chunk])
    flags = ("--mode", "colocated", "--dtype", "bfloat16", "--max-num-batched-tokens", STEP_TOKENS)

    def served_s() -> float:
        return uvloop.run(time_streams(server.url, STREAMS, PROMPT_TOKENS, OUTPUT_TOKENS))

    with plain_server(model, *flags) as server:
        served_s()
        pairs = [
            (served_s(), _bare_loop(timer, STREAMS * whole.blocks_each)) for _ in range(rounds)
        ]
    served, bare = (STREAMS * OUTPUT_TOKENS / Spread.of(s).median for s in zip(*pairs, strict=True))
    print(
        f"{STREAMS} streams: {served:.0f} tokens/s through HTTP, {bare:.0f} in the bare step loop, "
        f"ratio {Spread.of([b / a for a, b in pairs]):.1%}"
    )


async def hand_off(model: str, rounds: int) -> None:
    for transport in ("shm", "tcp"):
        # In one step, so that no part of the transfer hides behind a later chunk.
        options = {"dtype": "bfloat16", "threads": THREADS, "max_num_batched_tokens": 1024}
        async with deployed(model, mode="split", transport=transport, **options) as deployment:
            timelines = [await run(deployment, 1024, 2) for _ in range(rounds + 1)][1:]
        moving = [between(each.first_token, each.transfer_ended) for each in timelines]
        prefill = [between(each.prefill_began, each.first_token) for each in timelines]
        shares = [a / b for a, b in zip(moving, prefill, strict=True)]
        milliseconds = Spread.of([1e3 * seconds for seconds in moving])
        print(
            f"hand-off of 1,024 tokens over {transport}: {milliseconds:.1f} ms, "
            f"{Spread.of(shares):.1%} of the prefill"
        )


def _bare_loop(timer: StepTimer, blocks: int) -> float:
    """Seconds in the back end for the same steps that the server would plan."""
    config = SchedulerConfig(max_num_batched_tokens=STEP_TOKENS, max_num_seqs=STREAMS)
    cache = CacheConfig(num_blocks=blocks, block_size=BLOCK_SIZE)
    scheduler = Scheduler(config, KVCacheManager(cache, [[KVCacheSpec(head_dim=64)]], config))
    planner = StepPlanner(scheduler)
    for number in range(STREAMS):
        request = Request(prompt=fresh_prompt(PROMPT_TOKENS), max_tokens=OUTPUT_TOKENS)
        scheduler.add(Sequence(number, Attempt(number, 0), 0, request, request.prompt.copy()))
    seconds = 0.0
    while plan := planner.plan():
        draws = [each for chunk in plan.chunks for each in chunk.samples]
        began = time.perf_counter()
        sampled = list(timer.backend.sample(timer.backend.forward(plan.chunks), draws))
        seconds += time.perf_counter() - began
        for sequence, _, output in planner.finish_step(sampled):
            if output and sequence.append(output.token_id).finish_reason:
                scheduler.remove(sequence)
    return seconds


def main() -> None:
    parts = ("start-up", "streaming", "hand-off")
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=parts)
    args = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:THREADS])
    print(f"{args.model} in bfloat16, on two cores of {cpu_name()}; medians (quartiles)")
    if args.only in (None, "start-up"):
        start_up(args.model, args.rounds)
    if args.only in (None, "streaming"):
        streaming(args.model, args.rounds)
    if args.only in (None, "hand-off"):
        uvloop.run(hand_off(args.model, args.rounds))


if __name__ == "__main__":
    main()
