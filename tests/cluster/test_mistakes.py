"""What a user sees who starts a router or an instance wrongly."""

import sys

import pytest

from tests.cluster.parts import ENV, Instance, Router, refusal, reserved_port
from tests.support.server import COMMAND, Program, Server


@pytest.mark.parametrize("command", ["router", "instance"])
@pytest.mark.parametrize(
    ("flags", "env", "cause"),
    [
        ((), {"SPLITSERVE_CLUSTER_TOKEN": " "}, "set SPLITSERVE_CLUSTER_TOKEN"),
        (("--join", "127.0.0.1:2379"), {}, "etcd://HOST:PORT, not '127.0.0.1:2379'"),
        (("--decode", "2"), {}, "--decode is for `serve`"),
    ],
)
def test_bad_settings_are_refused_before_the_model_is_read(command, flags, env, cause):
    with reserved_port() as port:
        words = (command, "./no-such-model", "--join", f"etcd://127.0.0.1:{port}", *flags)
        assert cause in refusal(Program(*COMMAND, *words, env=ENV | env))


def test_a_missing_extra_is_named(tiny_llama):
    script = "import sys; sys.modules['aetcd'] = None; import splitserve.cli.main as m; m.main()"
    with reserved_port() as port:
        words = ("instance", tiny_llama, "--join", f"etcd://127.0.0.1:{port}")
        program = Program(sys.executable, "-c", script, *words, env=ENV)
        assert "pip install 'splitserve[etcd]'" in refusal(program)


def test_a_mistyped_router_is_named_until_the_deadline(tiny_llama):
    with reserved_port() as port:
        url = f"http://127.0.0.1:{port}"
        instance = Instance(tiny_llama, url, "--join-timeout", "1.5")
        assert f"can't join {url} after 1.5 s: Connection refused" in refusal(instance)
    assert f"waiting for {url}: Connection refused" in instance.log


def test_serve_takes_no_joiners(tiny_llama, keep):
    server = keep(Server(tiny_llama, "--mode", "colocated", env=ENV))
    assert "that is `splitserve serve`" in refusal(Instance(tiny_llama, server.url))
    assert [each["id"] for each in server.status()["instances"]] == ["instance-0"]


def test_a_router_takes_only_etcd_to_join(tiny_llama):
    with reserved_port() as port:
        router = Router(tiny_llama, "--join", f"http://127.0.0.1:{port}")
        assert "--join is etcd://HOST:PORT" in refusal(router)
