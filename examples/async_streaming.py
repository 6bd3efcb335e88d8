"""Print an answer as it is made: `python examples/async_streaming.py [MODEL]`."""

import asyncio
import sys

from splitserve import AsyncLLM, SamplingParams


async def main(model: str) -> None:
    messages = [{"role": "user", "content": "Why is the sky blue?"}]
    async with AsyncLLM(model) as llm:
        async for result in llm.chat(messages, SamplingParams(temperature=0, max_tokens=64)):
            print(result.outputs[0].token_texts[-1], end="", flush=True)
    print()


asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"))
