"""The router check, against servers that are not a healthy splitserve."""

import contextlib
import socket
import threading

import pytest

from splitserve.doctor import router
from splitserve.runtime.discovery.base import JoinUrl


@contextlib.contextmanager
def answering(reply):
    """The address of a server that sends `reply` to its first client, and then hangs."""

    def serve():
        with contextlib.suppress(OSError), listener.accept()[0] as client:
            client.recv(1 << 16)
            client.sendall(reply)
            client.recv(1)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"


def failure(url, timeout_s=10.0):
    [result] = router.RouterCheck(JoinUrl.parse(url), None, None, timeout_s, as_instance=False)()
    assert result.status == "fail"
    return result.detail


@pytest.mark.parametrize(
    ("scheme", "reply", "detail"),
    [
        ("http", b"SSH-2.0-OpenSSH\r\n\r\n", "does not speak http"),
        ("https", b"HTTP/1.1 400 Bad Request\r\n\r\n", "does not speak https (SSLError)"),
        ("http", b"HTTP/1.1 302 Found\r\nLocation: /x\r\nContent-Length: 0\r\n\r\n", "status 302"),
        ("http", b"HTTP/1.1 200 OK\r\n\r\n" + b"x" * 100, "status 200, and not as splitserve"),
    ],
    ids=["not-http", "not-tls", "redirect", "endless-body"],
)
def test_another_kind_of_server_is_named(monkeypatch, scheme, reply, detail):
    monkeypatch.setattr(router, "_MAX_REPLY_BYTES", 50)
    with answering(reply) as address:
        assert detail in failure(f"{scheme}://{address}")


def test_a_silent_server_times_out():
    with answering(b"") as address:
        assert failure(f"http://{address}", timeout_s=0.1).endswith("timed out")


def test_a_closed_port_is_reported_and_no_proxy_is_asked(monkeypatch):
    with socket.socket() as closed, answering(b"HTTP/1.1 502 Bad Gateway\r\n\r\n") as proxy:
        closed.bind(("127.0.0.1", 0))
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", f"http://{proxy}")
        assert failure(f"http://127.0.0.1:{closed.getsockname()[1]}").endswith("Connection refused")
