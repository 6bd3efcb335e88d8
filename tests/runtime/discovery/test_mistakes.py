"""What a user sees who starts a router or an instance wrongly."""

import argparse
import sys

import pytest

from splitserve.cli.arguments import etcd_flags
from splitserve.errors import ConfigError
from splitserve.runtime.discovery.base import JoinUrl
from testkit.server import COMMAND, Program, Server
from tests.runtime.discovery.parts import ENV, Instance, Router, refusal, reserved_port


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


@pytest.mark.parametrize(
    ("text", "members", "path"),
    [
        ("etcd://a", ["a:2379"], ""),
        ("etcd://a:1,[::1]:2,c/blue/", ["a:1", "[::1]:2", "c:2379"], "/blue"),
        ("etcd://a:1,etcd://b:2,etcd://a:1", ["a:1", "b:2"], ""),
    ],
)
def test_a_join_url_lists_the_members_of_etcd(text, members, path):
    url = JoinUrl.parse(text)
    assert (list(map(str, url.addresses)), url.path) == (members, path)
    assert JoinUrl.parse(str(url)) == url


@pytest.mark.parametrize(
    ("join", "flags", "cause"),
    [
        ("http://a:1,b:2", (), "--join is http://HOST:PORT or"),
        ("etcd://a:1,", (), "--join is http://HOST:PORT or"),
        ("etcd://me:sesame@a:1", (), "give --etcd-user and set ETCDCTL_PASSWORD"),
        ("etcd://a:1", ("--etcd-user", "me:sesame"), "put the password in ETCDCTL_PASSWORD"),
        ("etcd://a:1", ("--etcd-user", "me"), "set ETCDCTL_PASSWORD"),
        ("http://a:1", ("--etcd-user", "me"), "need --join etcd://"),
        ("etcd://a:1", ("--etcd-cacert", ""), "is empty"),
        ("etcd://a:1", ("--etcd-cacert", "./absent"), "absent: No such file"),
        ("etcd://a:1", ("--etcd-cacert", __file__), "give a file of PEM certificates"),
        ("etcd://a:1", ("--etcd-cert", __file__), "give both"),
        ("etcd://a:1", ("--etcd-cert", __file__, "--etcd-key", __file__), "and its key"),
    ],
)
def test_bad_etcd_settings_are_refused_and_no_password_is_shown(monkeypatch, join, flags, cause):
    monkeypatch.delenv("ETCDCTL_PASSWORD", raising=False)
    etcd_flags.add_arguments(parser := argparse.ArgumentParser())
    with pytest.raises(ConfigError, match=cause) as caught:
        etcd_flags.with_access(JoinUrl.parse(join), parser.parse_args(flags))
    assert "sesame" not in str(caught.value)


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


def test_an_instance_cannot_join_serve(tiny_llama, keep):
    server = keep(Server(tiny_llama, "--mode", "colocated", env=ENV))
    assert "that is `splitserve serve`" in refusal(Instance(tiny_llama, server.url))
    assert [each["id"] for each in server.status()["instances"]] == ["instance-0"]


def test_a_router_takes_only_etcd_to_join(tiny_llama):
    with reserved_port() as port:
        router = Router(tiny_llama, "--join", f"http://127.0.0.1:{port}")
        assert "--join is etcd://HOST:PORT" in refusal(router)
