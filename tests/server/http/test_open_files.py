"""Idle clients never take the files that replacing a rank needs."""

import contextlib
import os
import shutil
import signal
import socket
import ssl
import subprocess

import pytest

from testkit.server import COMMAND, Program, Server, wait_until


class ShortOfFiles(Server):
    def __init__(self, model, *flags, tls=True):
        self.api_key, self._tls = None, tls
        limited = ("sh", "-c", 'ulimit -n 128 && exec "$@"', "sh")
        Program.__init__(self, *limited, *COMMAND, "serve", model, "--port", "0", *flags)


def certificate(folder):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 "
        "-subj /CN=test -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True, timeout=30)
    return folder / "cert.pem", folder / "key.pem"


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_killed_rank_is_replaced_beside_300_idle_connections(tiny_llama, tmp_path, scheme):
    """Over HTTPS they never begin their handshakes."""
    flags, tls = (), True
    if scheme == "https":
        cert, key = certificate(tmp_path)
        flags = ("--ssl-certfile", cert, "--ssl-keyfile", key, "-tp", "2")
        tls = ssl.create_default_context(cafile=cert)
    with ShortOfFiles(tiny_llama, *flags, tls=tls) as server, contextlib.ExitStack() as idle:
        victim = server.status()["instances"][0]["pids"][0]
        address = ("127.0.0.1", int(server.url.rpartition(":")[2]))
        for _ in range(300):
            idle.enter_context(socket.create_connection(address, timeout=30))
        # A new connection is accepted after all of those.
        server.http.close()
        del server.http
        assert server.http.get("/live").status_code == 200
        os.kill(victim, signal.SIGKILL)

        def is_replaced():
            assert "Too many open files" not in server.log
            instances = server.status()["instances"]
            return all(
                each["state"] == "ready" and victim not in each["pids"] for each in instances
            )

        wait_until(is_replaced, "the replacement", 60)
        body = {"prompt": "a", "guided_choice": ["tide"]}
        assert server.http.post("/v1/completions", json=body).json()["choices"][0]["text"] == "tide"
    assert "Traceback" not in server.log
