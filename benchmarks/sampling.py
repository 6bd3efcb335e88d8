"""What sampling and grammars cost at 16 streams, and whether a huge prompt stalls them.

The settings take turns on one deployment, and each is compared with greedy in the same round.
"""

import argparse
import asyncio
import itertools
import os
import time
from dataclasses import replace

from benchmarks.deployed import fresh_prompt
from benchmarks.probe import Spread, cpu_name
from splitserve import InvalidRequestError, SamplingParams, StructuredOutputsParams
from splitserve.frontend.engine import Engine, Order
from splitserve.frontend.generation import Event, Generation
from splitserve.frontend.outputs import Delta
from splitserve.frontend.prompts import Prompt
from splitserve.spec.config import EngineConfig

STREAMS = 16
PROMPT_TOKENS = 32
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
_PEOPLE = StructuredOutputsParams(json={"type": "array", "items": _PERSON, "minItems": 100})

GREEDY = SamplingParams(temperature=0, ignore_eos=True)
SETTINGS = {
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
    """`STREAMS` requests at once, and when each of their tokens came."""

    def __init__(self) -> None:
        self.times: list[list[float]] = [[] for _ in range(STREAMS)]
        self.all_decoding = asyncio.Event()
        self._endings: asyncio.Queue[Event] = asyncio.Queue()

    async def run(self, engine: Engine, params: SamplingParams) -> None:
        grammar = await engine.compile(params)
        orders = [Order(Prompt(fresh_prompt(PROMPT_TOKENS)), params, grammar) for _ in self.times]
        for generation in engine.prepare(orders, self._listen):
            engine.submit(generation)
        async with asyncio.timeout(_DEADLINE_S):
            for _ in orders:
                if isinstance(ending := await self._endings.get(), Exception):
                    raise ending
        assert all(len(times) == params.max_tokens for times in self.times)

    def gaps(self) -> list[float]:
        """Seconds between a stream's tokens, while all the streams were decoding."""
        first = max(times[1] for times in self.times)
        last = min(times[-1] for times in self.times)
        pairs = (pair for times in self.times for pair in itertools.pairwise(times))
        return [after - before for before, after in pairs if first <= before and after <= last]

    def _listen(self, generation: Generation, event: Event) -> None:
        self.times[generation.index].append(time.perf_counter())
        if min(map(len, self.times)) == 3:
            self.all_decoding.set()
        if not isinstance(event, Delta) or event.finish_reason:
            self._endings.put_nowait(event)


async def token_s(engine: Engine, params: SamplingParams, tokens: int) -> float:
    streams = Streams()
    await streams.run(engine, replace(params, max_tokens=tokens))
    gaps = streams.gaps()
    return sum(gaps) / len(gaps)


async def longest_stall_s(engine: Engine, tokens: int, text: str | None) -> float:
    """With `text` being tokenised over and over, if there is one."""
    streams = Streams()

    async def tokenise() -> None:
        await streams.all_decoding.wait()
        while text:
            try:
                await engine.encode([text])
            except InvalidRequestError:
                continue

    tokenising = asyncio.create_task(tokenise())
    await streams.run(engine, replace(GREEDY, max_tokens=tokens))
    tokenising.cancel()
    return max(streams.gaps())


async def measure(engine: Engine, rounds: int, tokens: int) -> None:
    for params in SETTINGS.values():
        await token_s(engine, params, tokens)
    costs: dict[str, list[float]] = {name: [] for name in SETTINGS}
    greedy = []
    for _, (name, params) in itertools.product(range(rounds), SETTINGS.items()):
        greedy.append(await token_s(engine, GREEDY, tokens))
        costs[name].append(await token_s(engine, params, tokens) / greedy[-1] - 1)
    print(f"greedy: {Spread.of([each * 1e3 for each in greedy]):.1f} ms a token")
    for name, samples in costs.items():
        print(f"{name}: {Spread.of([each * 100 for each in samples]):.1f} % more")

    texts = {
        "nothing": None,
        "a prompt that nearly fills the context": " harbour" * (engine.max_model_len // 2 - 8),
        "a prompt of 16 MB, which is refused": "The harbour town woke early. " * 550_000,
    }
    stalls: dict[str, list[float]] = {name: [] for name in texts}
    for _, (name, text) in itertools.product(range(rounds), texts.items()):
        stalls[name].append(await longest_stall_s(engine, tokens, text) * 1e3)
    for name, samples in stalls.items():
        print(f"longest gap in a stream, tokenising {name}: {Spread.of(samples):.1f} ms")


async def deploy(model: str, mode: str, rounds: int, tokens: int) -> None:
    print(f"{model}, {mode}, {STREAMS} streams, on two cores of {cpu_name()}")
    engine = Engine(EngineConfig.from_options(model, {"mode": mode}), hide_torch=True)
    try:
        await engine.start()
        await measure(engine, rounds, tokens)
    finally:
        await engine.close()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sampling", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--mode", default="split")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=96, help="for each stream")
    args = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    asyncio.run(deploy(args.model, args.mode, args.rounds, args.tokens))


if __name__ == "__main__":
    main()
