"""A pair passes the KV handshake before it takes requests."""

import pytest

from splitserve.errors import WorkerError
from tests.support.engine import Engine

# Run by every worker as it starts: a link that delivers one bit wrong.
FAULTY_LINK = """
from splitserve.transport.shm import ShmTransport

pull = ShmTransport.pull

def pull_wrongly(self, address, source, target, timeout_s):
    pull(self, address, source, target, timeout_s)
    self._pool.array[target.blocks[-1], -1, -1, -1] ^= 1

ShmTransport.pull = pull_wrongly
"""


def test_a_deployment_whose_path_damages_bytes_does_not_start(tiny_llama, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(FAULTY_LINK)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    cause = (
        r"decode-0 rank 0 at 127\.0\.0\.1 can't read the KV of prefill-0 rank 0 at "
        r"127\.0\.0\.1:\d+: shm failed: .* arrived wrong"
    )
    with pytest.raises(WorkerError, match=cause), Engine(tiny_llama, transport="shm"):
        pass
