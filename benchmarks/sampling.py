"""What sampling and grammars cost at 16 streams, and whether a huge prompt stalls them.

The variants are interleaved on one deployment, and each is compared with greedy in the same round.
"""

import argparse
import asyncio
import contextlib
import itertools
import os
import time
from dataclasses import replace

from benchmarks.deployed import fresh_prompt
from benchmarks.probe import Spread, cpu_name
from splitserve import InvalidRequestError, SamplingParams, StructuredOutputsParams
from splitserve.config.engine import EngineConfig
from splitserve.errors import SplitserveError
from splitserve.frontend.engine import Engine
from splitserve.frontend.generation import Generation
from splitserve.frontend.outputs import Delta
from splitserve.frontend.tokenization.prompts import Prompt

STREAMS = 16
PROMPT_TOKENS = 32
_WARM_UP_TOKENS = 3
_DEADLINE_S = 600

_PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["baker", "sailor", "teacher"]},
        "story": {"type": "string"},
    },
    "required": ["name", "age", "role", "story"],
    "additionalProperties": False,
}
# So many that no stream can finish early.
_PEOPLE = StructuredOutputsParams(json={"type": "array", "items": _PERSON, "minItems": 999})

GREEDY = SamplingParams(temperature=0, ignore_eos=True, max_tokens=None)
VARIANTS = {
    "top-p with penalties (target: under 5%)": replace(
        GREEDY,
        temperature=0.8,
        top_p=0.9,
        presence_penalty=0.5,
        frequency_penalty=0.5,
        repetition_penalty=1.1,
    ),
    "a JSON schema (target: under 15%)": replace(GREEDY, structured_outputs=_PEOPLE),
    "5 logprobs": replace(GREEDY, logprobs=5),
}


class Streams:
    """`STREAMS` requests at once. They run until the last to start has had `tokens` more."""

    def __init__(self, tokens: int) -> None:
        self.all_decoding = asyncio.Event()
        self.gaps: list[float] = []  # seconds between a stream's tokens, once all were decoding
        self._tokens = tokens
        self._counts = [0] * STREAMS
        self._last_token_at = [0.0] * STREAMS
        self._ended: asyncio.Queue[Delta | SplitserveError | None] = asyncio.Queue()

    async def run(self, engine: Engine, params: SamplingParams) -> None:
        prompts = [Prompt(fresh_prompt(PROMPT_TOKENS)) for _ in range(STREAMS)]
        generations = await engine.prepare_async(prompts, params)
        for generation in generations:
            engine.submit(generation, self._on_event)
        early = await asyncio.wait_for(self._ended.get(), _DEADLINE_S)
        for generation in generations:
            generation.abort()
        if early is not None:
            raise RuntimeError(f"a stream ended early: {early}")

    def _on_event(self, generation: Generation, event: Delta | SplitserveError) -> None:
        now, index = time.perf_counter(), generation.index
        if self.all_decoding.is_set():
            self.gaps.append(now - self._last_token_at[index])
        self._last_token_at[index] = now
        self._counts[index] += 1
        if not isinstance(event, Delta) or event.finish_reason:
            self._ended.put_nowait(event)
        elif min(self._counts) == _WARM_UP_TOKENS:
            self.all_decoding.set()
        elif min(self._counts) == _WARM_UP_TOKENS + self._tokens:
            self._ended.put_nowait(None)


async def token_s(engine: Engine, params: SamplingParams, tokens: int) -> float:
    streams = Streams(tokens)
    await streams.run(engine, params)
    return sum(streams.gaps) / len(streams.gaps)


async def longest_stall_s(engine: Engine, tokens: int, text: str | None) -> float:
    """With `text` being tokenised over and over, if there is one."""
    streams = Streams(tokens)

    async def tokenise() -> None:
        await streams.all_decoding.wait()
        while text:
            with contextlib.suppress(InvalidRequestError):
                await engine.encode([text])

    tokenising = asyncio.create_task(tokenise())
    await streams.run(engine, GREEDY)
    tokenising.cancel()
    return max(streams.gaps)


async def measure(engine: Engine, rounds: int, tokens: int) -> None:
    for params in VARIANTS.values():
        await token_s(engine, params, tokens)
    costs: dict[str, list[float]] = {name: [] for name in VARIANTS}
    greedy = []
    for _, (name, params) in itertools.product(range(rounds), VARIANTS.items()):
        greedy.append(await token_s(engine, GREEDY, tokens))
        costs[name].append(await token_s(engine, params, tokens) / greedy[-1] - 1)
    print(f"greedy: {Spread.of([each * 1e3 for each in greedy]):.1f} ms a token")
    for name, samples in costs.items():
        print(f"{name}: {Spread.of([each * 100 for each in samples]):.1f} % more")

    texts = {
        "nothing": None,
        "a prompt that nearly fills the context": " the" * (engine.max_model_len - 8),
        "a prompt of 16 MB, which is refused": "The harbour town woke early. " * 550_000,
    }
    stalls: dict[str, list[float]] = {name: [] for name in texts}
    for _, (name, text) in itertools.product(range(rounds), texts.items()):
        stalls[name].append(await longest_stall_s(engine, tokens, text) * 1e3)
    for name, samples in stalls.items():
        print(f"longest gap in a stream, tokenising {name}: {Spread.of(samples):.1f} ms")


async def deploy(model: str, mode: str, rounds: int, tokens: int) -> None:
    print(f"{model}, {mode}, {STREAMS} streams, on two cores of {cpu_name()}")
    engine = Engine(
        EngineConfig.from_options(model, {"mode": mode, "speculation": False}), hide_torch=True
    )
    try:
        await engine.start()
        await measure(engine, rounds, tokens)
    finally:
        await engine.close()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sampling", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--mode", choices=["colocated", "split"], default="colocated")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=96, help="for each stream")
    args = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    asyncio.run(deploy(args.model, args.mode, args.rounds, args.tokens))


if __name__ == "__main__":
    main()
