"""`kv_transfer_params`, by which an outside proxy joins a producer to a consumer."""

from collections.abc import Sequence

import msgspec

from splitserve.frontend.engine import Engine
from splitserve.frontend.generation import Generation
from splitserve.runtime.halves.half import Half, Params
from splitserve.server.errors import RefusalError


def direct_kv(engine: Engine, params: Params, generations: Sequence[Generation]) -> None:
    """Before they are submitted."""
    if isinstance(half := engine.router, Half):
        for generation in generations:
            # Later choices share the first one's prompt, and scoring a prompt computes it anyway.
            if generation.choice == 0 and generation.request.prompt_logprobs is None:
                generation.request = half.direct(generation.request, params)
    elif params:
        message = "kv_transfer_params needs a server with --kv-role; leave it out"
        raise RefusalError(400, message, code="unsupported_parameter", param="kv_transfer_params")


def with_kv_params(
    body: bytes, engine: Engine, params: Params, generations: Sequence[Generation]
) -> bytes:
    """A whole reply, with the producer's ticket if one was asked for."""
    half, requests = engine.router, [generation.request for generation in generations]
    if isinstance(half, Half) and (reply := half.reply_params(requests, params)):
        return b'%b,"kv_transfer_params":%b}' % (body[:-1], msgspec.json.encode(reply))
    return body
