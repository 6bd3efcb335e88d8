"""What `prompt_logprobs` and `logprobs` cost, over HTTP, on a server with no flags.

Each round times a request with the field and one without, on fresh random prompts, and takes their
ratio. The order swaps from round to round, so that the machine's drift falls on both alike.
"""

import argparse
from collections.abc import Awaitable, Callable
from functools import partial

import uvloop

from benchmarks.client import complete, time_streams
from benchmarks.deployed import plain_server
from benchmarks.probe import Spread, cpu_name
from testkit.checkpoints import SMOLLM

STREAMS, TOP_LOGPROBS = 16, 5
# Short, so that the streams' time is that of decoding.
STREAM_PROMPT_TOKENS = 32


async def interleave(
    seconds: Callable[..., Awaitable[float]], fields: dict[str, int], rounds: int
) -> list[tuple[float, float]]:
    """For each round, the seconds without `fields` and with them. One more round warms up."""
    pairs = []
    for number in range(rounds + 1):
        order = (True, False) if number % 2 else (False, True)
        taken = {is_on: await seconds(**(fields if is_on else {})) for is_on in order}
        pairs.append((taken[False], taken[True]))
    return pairs[1:]


async def prompt_cost(url: str, tokens: int, top: int, rounds: int) -> str:
    reply = await complete(url, 8, 1, prompt_logprobs=top)
    assert b'"decoded_token"' in reply, "the server ignored prompt_logprobs"
    pairs = await interleave(
        partial(time_streams, url, 1, tokens, 1), {"prompt_logprobs": top}, rounds
    )
    plain, scored = (Spread.of([1e3 * each for each in side]) for side in zip(*pairs, strict=True))
    return (
        f"a prompt of {tokens:,} tokens: {plain:.0f} ms, and {scored:.0f} with "
        f"prompt_logprobs={top}; ratio {Spread.of([on / off for off, on in pairs]):.2f}"
    )


async def stream_cost(url: str, tokens: int, rounds: int) -> str:
    reply = await complete(url, 8, 1, logprobs=TOP_LOGPROBS)
    assert b'"top_logprobs"' in reply, "the server ignored logprobs"
    seconds = partial(time_streams, url, STREAMS, STREAM_PROMPT_TOKENS, tokens)
    pairs = await interleave(seconds, {"logprobs": TOP_LOGPROBS}, rounds)
    plain, scored = (
        Spread.of([STREAMS * tokens / each for each in side]) for side in zip(*pairs, strict=True)
    )
    return (
        f"{STREAMS} streams: {plain:.0f} tokens/s, and {scored:.0f} with logprobs={TOP_LOGPROBS}; "
        f"{Spread.of([on / off - 1 for off, on in pairs]):+.1%} time a token"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.logprobs", description=__doc__)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--prompt", type=int, default=1000, help="tokens in the scored prompt")
    parser.add_argument("--prompt-logprobs", type=int, default=1, help="that field's value")
    parser.add_argument("--tokens", type=int, default=96, help="in each stream's output")
    parser.add_argument("--only", choices=("prompt", "streams"))
    args = parser.parse_args()
    if min(args.rounds, args.prompt, args.tokens) < 1:
        parser.error("--rounds, --prompt and --tokens must be at least 1")
    print(f"{args.model} with no flags, on {cpu_name()}; medians (quartiles)", flush=True)
    with plain_server(args.model) as server:
        if args.only != "streams":
            cost = prompt_cost(server.url, args.prompt, args.prompt_logprobs, args.rounds)
            print(uvloop.run(cost), flush=True)
        if args.only != "prompt":
            print(uvloop.run(stream_cost(server.url, args.tokens, args.rounds)))


if __name__ == "__main__":
    main()
