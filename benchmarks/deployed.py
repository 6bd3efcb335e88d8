"""Running requests through a real deployment, with no tokenizer or HTTP in the way."""

import asyncio
import contextlib
import random
from collections.abc import AsyncIterator
from typing import Any

from splitserve.config.engine import EngineConfig
from splitserve.errors import SplitserveError
from splitserve.models.loader.source import find_configured_model
from splitserve.protocol.request import Request, Timeline, Token
from splitserve.runtime.deployment import Deployment
from testkit.server import Server

_SMALLEST_VOCABULARY = 500
_DEADLINE_S = 600


def plain_server(model: str, *flags: object, **options: Any) -> Server:
    """With no speculation. Random prompts make a model repeat itself, which would flatter it."""
    return Server(model, "--no-speculation", *flags, **options)


@contextlib.asynccontextmanager
async def deployed(model: str, **options: Any) -> AsyncIterator[Deployment]:
    config = EngineConfig(model, speculation=False, **options)
    deployment = Deployment(config, find_configured_model(config))
    await deployment.start()
    try:
        yield deployment
    finally:
        await deployment.close()


def fresh_prompt(length: int) -> list[int]:
    """No two share a block, so the prefix cache never helps."""
    return random.choices(range(_SMALLEST_VOCABULARY), k=length)


async def run(deployment: Deployment, prompt_tokens: int, output_tokens: int) -> Timeline:
    ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def listen(event: Token | SplitserveError) -> None:
        if not isinstance(event, Token):
            ended.set_exception(event)
        elif event.finish_reason:
            ended.set_result(None)

    request = Request(prompt=fresh_prompt(prompt_tokens), max_tokens=output_tokens)
    handle = deployment.submit(request, listen)
    await asyncio.wait_for(ended, _DEADLINE_S)
    return handle.timeline


def between(start: float | None, end: float | None) -> float:
    assert start is not None
    assert end is not None
    return end - start
