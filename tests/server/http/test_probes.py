"""An instance's probe port, on a real socket."""

import asyncio
from types import SimpleNamespace

import httpx
import pytest

from splitserve.server.config import Allowed
from splitserve.server.http.listener import url_of
from splitserve.server.http.probes import MAX_CONNECTIONS, answer_probes, listen_for_probes


@pytest.fixture
async def probes():
    listener = listen_for_probes("127.0.0.1", 0)
    state = SimpleNamespace(reason=None, address=listener.getsockname())
    server = await answer_probes(listener, lambda: state.reason, Allowed())
    async with httpx.AsyncClient(base_url=url_of(listener), trust_env=False) as state.client:
        yield state
    await server.close()


async def test_health_follows_the_instance_and_live_does_not(probes):
    reply = await probes.client.get("/health?verbose")
    assert (reply.status_code, reply.json()) == (200, {"status": "ok"})
    assert reply.headers["access-control-allow-origin"] == "*"
    probes.reason = "it is draining"
    reply = await probes.client.get("/health")
    assert (reply.status_code, reply.json()["error"]["message"]) == (503, "it is draining")
    reply = await probes.client.head("/live")
    assert (reply.status_code, reply.content) == (200, b"")


async def test_anything_else_is_a_404(probes):
    for reply in (await probes.client.get("/status"), await probes.client.post("/live")):
        assert reply.status_code == 404


@pytest.mark.parametrize("headers", [{"Host": "other.test"}, {"Origin": "http://other.test"}])
async def test_a_foreign_host_or_origin_is_a_403_that_no_page_can_read(probes, headers):
    reply = await probes.client.get("/live", headers=headers)
    assert reply.status_code == 403
    assert "access-control-allow-origin" not in reply.headers


async def test_the_oldest_silent_connection_makes_room_for_a_probe(probes):
    silent = [await asyncio.open_connection(*probes.address) for _ in range(MAX_CONNECTIONS)]
    assert (await probes.client.get("/live")).status_code == 200
    assert await asyncio.wait_for(silent[0][0].read(), 10) == b""
    for _, writer in silent:
        writer.close()
