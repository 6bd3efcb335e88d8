import pytest

from tests.support.server import Server


@pytest.fixture(scope="package")
def server(tiny_llama):
    """Split, behind a key."""
    flags = ("--dtype", "float32", "--served-model-name", "tiny")
    with Server(tiny_llama, *flags, api_key="sesame") as server:
        yield server
        server.wait_until_idle()
    assert "Traceback" not in server.log
