"""How long a stream pauses when it migrates between two decode instances, each on one thread."""

import argparse
import asyncio
import itertools
import statistics
import time

from benchmarks.deployed import fresh_prompt
from benchmarks.probe import Spread, cpu_name
from benchmarks.targets import TargetCheck, conclude
from splitserve.config.engine import EngineConfig
from splitserve.errors import SplitserveError
from splitserve.models.loader.source import find_configured_model
from splitserve.protocol.request import Request, Token
from splitserve.runtime.deployment import Deployment

_TOKENS_BEFORE, _TOKENS_AFTER, _MOST_TOKENS = 16, 8, 128
_TARGET_STEPS = 3
_DEADLINE_S = 1200


class _MigratingDeployment(Deployment):
    def migrate_the_stream(self) -> None:
        [state] = self._requests
        assert state.active is not None
        source = state.active.route.decode
        [target] = [e for e in self._instances.values() if e.role == "decode" and e is not source]
        self._dispatcher.migrate(state, target, "balance", time.monotonic())
        self._flush()


async def pause_and_step_s(deployment: _MigratingDeployment, context: int) -> tuple[float, float]:
    """The longest gap between tokens from the start of the migration on, and the usual gap."""
    events: asyncio.Queue[tuple[Token | SplitserveError, float]] = asyncio.Queue()
    request = Request(prompt=fresh_prompt(context), max_tokens=_MOST_TOKENS)
    handle = deployment.submit(request, lambda event: events.put_nowait((event, time.monotonic())))
    before, times, tokens_after = deployment.status().migrations.completed, [], 0
    while tokens_after < _TOKENS_AFTER:
        event, at = await events.get()
        if not isinstance(event, Token):
            raise event
        if event.finish_reason:
            raise SystemExit(
                f"the stream ended before it migrated: {deployment.status().migrations}"
            )
        times.append(at)
        if len(times) == _TOKENS_BEFORE:
            deployment.migrate_the_stream()
        tokens_after += deployment.status().migrations.completed > before
    handle.abort()
    gaps = [b - a for a, b in itertools.pairwise(times)]
    return max(gaps[_TOKENS_BEFORE - 1 :]), statistics.median(gaps[1 : _TOKENS_BEFORE - 1])


async def measure(config: EngineConfig, contexts: list[int], rounds: int) -> list[TargetCheck]:
    deployment, checks = _MigratingDeployment(config, find_configured_model(config)), []
    await deployment.start()
    try:
        print(f"{config.model} over {deployment.status().handoffs.transport}, on {cpu_name()}")
        async with asyncio.timeout(_DEADLINE_S):  # an instance's first step is slow
            await pause_and_step_s(deployment, _TOKENS_BEFORE)
        for context in contexts:
            async with asyncio.timeout(_DEADLINE_S * rounds):
                runs = [await pause_and_step_s(deployment, context) for _ in range(rounds)]
            steps = [pause_s / step_s for pause_s, step_s in runs]
            pause_ms = Spread.of([1000 * pause_s for pause_s, _ in runs])
            figure = f"{Spread.of(steps):.2f} steps, or {pause_ms:.1f} ms"
            is_met = statistics.median(steps) <= _TARGET_STEPS
            name = f"pause at {context:,} tokens"
            checks.append(TargetCheck(name, figure, f"{_TARGET_STEPS} steps", is_met))
    finally:
        await deployment.close()
    return checks


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.migration", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--contexts", type=int, nargs="+", default=[500, 8000], metavar="TOKENS")
    parser.add_argument("--transport", default="auto")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    config = EngineConfig(
        args.model, mode="split", decode=2, threads=1, transport=args.transport, speculation=False
    )
    conclude(asyncio.run(measure(config, args.contexts, args.rounds)))


if __name__ == "__main__":
    main()
