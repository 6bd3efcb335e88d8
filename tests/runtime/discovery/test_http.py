"""Posting a notice to a router, against servers that answer wrongly."""

import asyncio
import contextlib
import socket
import subprocess
import sys

import pytest

from splitserve.errors import PeerError
from splitserve.protocol.membership import MAX_NOTICE_BYTES
from splitserve.runtime.discovery import http
from splitserve.runtime.discovery.base import JoinUrl

OK = b"HTTP/1.1 200 OK\r\n\r\n"


async def post_to(parts, pause_s=0.0, scheme="http"):
    """To a server that answers with these parts, and hangs up."""

    async def answer(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            await (reader.readuntil(b"notice") if scheme == "http" else reader.read(1 << 16))
            for part in parts:
                writer.write(part)
                await writer.drain()
                await asyncio.sleep(pause_s)

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        url = JoinUrl.parse(f"{scheme}://127.0.0.1:{server.sockets[0].getsockname()[1]}")
        return await http.post_notice(url, b"notice")


@pytest.fixture
def closed_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


def test_a_rank_does_not_import_httpx():
    script = "import sys, splitserve.runtime.rank.main; sys.exit('httpx' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


async def test_no_proxy_of_the_environment_is_used(monkeypatch, closed_port):
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    for name in ("http_proxy", "all_proxy"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{closed_port}")
    assert await post_to([OK, b"ans", b"wer"], 0.01) == b"answer"


async def test_an_answer_is_read_only_to_its_limit():
    assert len(await post_to([OK, *[bytes(1 << 16)] * 64])) == MAX_NOTICE_BYTES + 1


async def test_an_answer_that_trickles_meets_the_deadline(monkeypatch):
    monkeypatch.setattr(http, "_TIMEOUT_S", 0.2)
    with pytest.raises(PeerError, match="timed out"):
        await post_to([OK, *[b"."] * 100], 0.02)


@pytest.mark.parametrize(
    ("parts", "scheme", "cause"),
    [
        ([b"\0\0\6\4\0junk\r\n\r\n"], "http", "does not speak HTTP"),
        ([], "http", "disconnected"),
        ([b"HTTP/1.1 404 Not Found\r\n\r\n"], "http", "no `splitserve router`"),
        ([b"HTTP/1.1 307 Moved\r\nLocation: /other\r\n\r\n"], "http", "status 307"),
        ([OK], "https", "SSL"),
    ],
)
async def test_a_wrong_answer_is_explained(parts, scheme, cause):
    with pytest.raises(PeerError, match=cause):
        await post_to(parts, scheme=scheme)


async def test_a_refused_connection_is_told_in_the_system_s_words(closed_port):
    with pytest.raises(PeerError, match=r"^Connection refused$"):
        await http.post_notice(JoinUrl.parse(f"http://127.0.0.1:{closed_port}"), b"notice")
