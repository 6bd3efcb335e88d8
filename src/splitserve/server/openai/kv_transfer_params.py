"""`kv_transfer_params`, by which an outside proxy joins a producer to a consumer."""

import asyncio
from collections.abc import Sequence

import msgspec

from splitserve.frontend.engine import Engine
from splitserve.frontend.generation import Generation
from splitserve.runtime.external_proxy.kv_roles import KVRoleDeployment, KVTransferParams, Producer
from splitserve.server.http.errors import RefusalError

_FETCH_TIMEOUT_S = 5.0
_POLL_S = 0.25


def apply_kv_params(
    engine: Engine, params: KVTransferParams, generations: Sequence[Generation]
) -> None:
    """Marks each request to keep or to fetch its KV, before it is submitted."""
    if isinstance(router := engine.router, KVRoleDeployment):
        for generation in generations:
            # Later choices share the first one's prompt, and scoring a prompt computes it anyway.
            if generation.choice == 0 and generation.request.prompt_logprobs is None:
                generation.request = router.direct(generation.request, params)
    elif params:
        message = "kv_transfer_params needs a server with --kv-role; leave it out"
        raise RefusalError(400, message, code="unsupported_parameter", param="kv_transfer_params")


def with_kv_params(
    body: bytes, engine: Engine, params: KVTransferParams, generations: Sequence[Generation]
) -> bytes:
    """A whole reply, with the producer's ticket if one was asked for."""
    router, requests = engine.router, [generation.request for generation in generations]
    if isinstance(router, KVRoleDeployment) and (reply := router.reply_params(requests, params)):
        return b'%b,"kv_transfer_params":%b}' % (body[:-1], msgspec.json.encode(reply))
    return body


async def wait_for_kv_fetches(engine: Engine) -> None:
    """A producer replies before its KV is fetched. The wait is short: a consumer can do without."""
    if isinstance(engine.router, Producer):
        for _ in range(round(_FETCH_TIMEOUT_S / _POLL_S)):
            await asyncio.sleep(_POLL_S)  # first, so that the status is from after the last reply
            if not any(instance.leased for instance in engine.status().instances):
                return
