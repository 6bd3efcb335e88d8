import pytest

from testkit.server import Server
from tests.support.chat import make_chat_model


@pytest.fixture(scope="package")
def server(tiny_llama):
    """Split, behind a key."""
    flags = ("--dtype", "float32", "--served-model-name", "tiny")
    with Server(tiny_llama, "--mode", "split", *flags, api_key="sesame") as server:
        yield server
        server.wait_until_idle()
    assert "Traceback" not in server.log


@pytest.fixture(scope="package")
def chat_model(tmp_path_factory):
    return make_chat_model(tmp_path_factory.mktemp("chat-model"))
