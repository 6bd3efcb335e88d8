"""Origins, `Host` names and addresses. Every name here is only a header."""

import socket
import sys
from types import SimpleNamespace

import pytest

from splitserve.server.config import Allowed
from splitserve.server.http.access import AccessPolicy
from testkit.netns import Namespace, why_no_namespaces


def refusal_code(headers, *, address="127.0.0.1", has_key=False, **allowed):
    listener = SimpleNamespace(getsockname=lambda: (address, 8000))
    policy = AccessPolicy.of(listener, Allowed(**allowed), has_key=has_key)
    lines = (line.partition(": ") for line in headers.split("; "))
    refusal = policy.refusal((name.lower().encode(), value.encode()) for name, _, value in lines)
    return refusal and refusal.code


@pytest.mark.parametrize(
    "host",
    ["localhost", "LocalHost.:9", "127.0.0.1:8000", "192.0.2.1", "[::1]:8000", "[fe80::1%lo]"],
)
def test_localhost_and_addresses_are_always_answered(host):
    assert (
        refusal_code(f"Host: {host}") is refusal_code(f"Host: {host}", hosts=("llm.test",)) is None
    )


@pytest.mark.parametrize("address", ["127.0.0.1", "127.0.1.1", "::1"])
@pytest.mark.parametrize(
    "host",
    [
        "other.test:8000",
        "localhost.other.test",
        "127.0.0.1.other.test",
        "localhost:80@other.test",
        "[localhost]",
        "localhost; Host: other.test",
        "other.test; X-Forwarded-Host: localhost",
        "other.test; Origin: http://other.test; Sec-Fetch-Site: same-origin",
    ],
)
def test_other_names_are_refused_on_loopback(host, address):
    assert refusal_code(f"Host: {host}", address=address) == "host_not_allowed"


@pytest.mark.parametrize("server", [{"has_key": True}, {"address": "0.0.0.0"}, {"address": "::"}])
def test_with_a_key_or_beyond_loopback_names_are_checked_only_if_listed(server):
    assert refusal_code("Host: other.test", **server) is None
    assert refusal_code("Host: other.test", hosts=("llm.test",), **server) == "host_not_allowed"


@pytest.mark.parametrize(
    "allowed", [{"hosts": ("llm.test",)}, {"hosts": ("*",)}, {"own_host": "LLM.test"}]
)
def test_a_name_is_answered_once_it_is_given(allowed):
    assert refusal_code("Host: llm.test:8443", **allowed) is None


@pytest.mark.parametrize(
    "headers",
    [
        "Host: 127.0.0.1:8000; Origin: http://127.0.0.1:8000",
        "Host: localhost:9999; Origin: http://localhost:9999",  # a forwarded port
        "Host: [::1]:8000; Origin: http://[::1]:8000",
        "Host: llm.test; Origin: https://llm.test",  # a proxy ends TLS
        "Host: llm.test:443; Origin: https://llm.test",
        "Host: 127.0.0.1:8000; Origin: https://llm.test; Sec-Fetch-Site: same-origin",
        "Host: 127.0.0.1:8000; Origin: http://llm.test:81; X-Forwarded-Host: llm.test:81, inner",
    ],
)
def test_the_servers_own_page_is_served_however_it_was_reached(headers):
    assert refusal_code(headers, has_key=True) is None


@pytest.mark.parametrize(
    "headers",
    [
        "Host: localhost:8000; Origin: https://other.test",
        "Host: localhost:8000; Origin: null",
        "Host: localhost:8000; Origin: ",
        "Host: localhost:8000; Origin: http://localhost:3000",
        "Host: localhost:8000; Origin: http://localhost",
        "Host: localhost:8000; Origin: http://localhost:3000; Sec-Fetch-Site: same-site",
        "Host: localhost; Origin: http://localhost; Origin: https://other.test",
        "Host: llm.test; Origin: http://llm.test; Sec-Fetch-Site: cross-site",
        "Host: llm.test; Origin: https://app.test.other.test",
        "Origin: http://",
    ],
)
def test_other_pages_are_refused_even_with_a_key(headers):
    assert (
        refusal_code(headers, has_key=True, origins=("https://app.test",)) == "origin_not_allowed"
    )
    assert refusal_code(headers, has_key=True, origins=("*",)) is None


_DIAL_BOTH = """
import socket
from splitserve.server.http.listener import listen

with listen("::", 0) as listener:
    for host in ("127.0.0.1", "::1"):
        socket.create_connection((host, listener.getsockname()[1]), timeout=20).close()
"""


def test_every_ipv6_address_includes_ipv4():
    if reason := why_no_namespaces() or (not socket.has_dualstack_ipv6() and "needs IPv6"):
        pytest.skip(reason)
    with Namespace() as machine:
        machine.run(sys.executable, "-c", _DIAL_BOTH)
