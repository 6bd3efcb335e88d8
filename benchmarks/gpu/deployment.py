"""A real split deployment, with its workers in processes of their own."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from benchmarks.gpu.bench import DTYPE, Bench
from splitserve.config.engine import EngineConfig
from splitserve.errors import SplitserveError
from splitserve.models.spec import ModelSource
from splitserve.protocol.request import Request, Timeline, Token
from splitserve.runtime.deployment import Deployment


@contextlib.asynccontextmanager
async def split_deployment(
    bench: Bench, source: ModelSource, **options: object
) -> AsyncIterator[Deployment]:
    options |= {"device": bench.settings.device, "backend": "triton", "dtype": DTYPE}
    options |= {"mode": "split", "load_format": "dummy" if source.dummy_weights else "auto"}
    deployment = Deployment(
        EngineConfig.from_options(source.folder, {"speculation": False} | options), source
    )
    try:
        await deployment.start()
        bench.log("the split deployment is ready")
        yield deployment
    finally:
        await deployment.close()


async def hand_off(deployment: Deployment, request: Request) -> tuple[list[Token], Timeline]:
    events: asyncio.Queue[Token | SplitserveError] = asyncio.Queue()
    timeline, tokens = deployment.submit(request, events.put_nowait).timeline, []
    while len(tokens) < request.max_tokens:
        if not isinstance(event := await events.get(), Token):
            raise event
        tokens.append(event)
    if not (timeline.first_token and timeline.transfer_began and timeline.transfer_ended):
        raise SplitserveError("the prompt was computed again instead of being handed off")
    return tokens, timeline
