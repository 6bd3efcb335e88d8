"""The manifests against Kubernetes' schemas, and their containers' commands run as processes."""

import contextlib
import re
import signal

import httpx
import pytest
import yaml

from splitserve import __version__
from splitserve.cli.main import build_parser
from testkit.server import COMMAND, Program, wait_until
from tests.packaging.installs import ROOT
from tests.runtime.discovery.parts import completion

MANIFESTS = sorted((ROOT / "deploy").glob("*.yaml"))
by_manifest = pytest.mark.parametrize("path", MANIFESTS, ids=lambda path: path.stem)


def objects(path, kind=None):
    return [each for each in yaml.safe_load_all(path.read_text()) if kind in (None, each["kind"])]


def pods(path):
    return [each["spec"]["template"] for each in objects(path, "Deployment")]


def expanded(container, values):
    declared = {each["name"]: values.get(each["name"]) for each in container["env"]}
    return [re.sub(r"\$\((\w+)\)", lambda m: declared[m[1]], word) for word in container["args"]]


@by_manifest
def test_ports_selectors_and_grace_periods_agree_with_the_commands(path):
    for pod in pods(path):
        [container] = pod["spec"]["containers"]
        words = expanded(container, {"MODEL": "m", "POD_IP": "10.0.0.1"})
        flags = build_parser().parse_args(words)
        [port] = container["ports"]
        assert port["containerPort"] == (flags.probe_port if words[0] == "instance" else flags.port)
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            assert container[probe]["httpGet"]["port"] == port["name"]
        assert pod["spec"]["terminationGracePeriodSeconds"] >= flags.drain_timeout + 10
        assert container["image"] == f"splitserve:{__version__}"
    for service in objects(path, "Service"):
        selector = service["spec"]["selector"].items()
        [pod] = [each for each in pods(path) if selector <= each["metadata"]["labels"].items()]
        [port] = pod["spec"]["containers"][0]["ports"]
        assert service["spec"]["ports"][0]["targetPort"] == port["name"]


@pytest.mark.heavy
@by_manifest
def test_every_object_fits_its_schema(path):
    from kubernetes_validate import utils

    for each in objects(path):
        utils.validate(each, "1.31", strict=True)
    with pytest.raises(utils.ValidationError):
        utils.validate(each | {"spec": each["spec"] | {"typo": 1}}, "1.31", strict=True)


@pytest.mark.heavy
@by_manifest
def test_the_containers_pass_their_probes_serve_and_stop(path, tiny_llama):
    """Only the model and the addresses are changed."""
    values = {"MODEL": str(tiny_llama), "POD_IP": "127.0.0.1"}
    secrets = {"SPLITSERVE_CLUSTER_TOKEN": "a token", "SPLITSERVE_API_KEY": "sesame"}
    local = {"--host": "127.0.0.1", "--port": "0", "--probe-port": "0"}
    with contextlib.ExitStack() as stack:
        http, started = stack.enter_context(httpx.Client(timeout=60, trust_env=False)), []

        def passes(container, url, probe):
            return http.get(url + container[probe]["httpGet"]["path"]).status_code == 200

        for pod in pods(path):
            [container] = pod["spec"]["containers"]
            command, _, *flags = expanded(container, values)
            flags = [f"{n}={local.get(n, value)}" for n, value in (f.split("=") for f in flags)]
            env = {e["name"]: secrets[e["name"]] for e in container["env"] if e["name"] in secrets}
            program = stack.enter_context(Program(*COMMAND, command, tiny_llama, *flags, env=env))
            url = program.wait_for_log(r"(?:listening|probes) on (http://[\d.:]+)")[1]
            local.setdefault("--join", url)
            started.append((program, (container, url)))
            wait_until(lambda: passes(*started[-1][1], "startupProbe"), "the start", 120)
            assert passes(container, url, "livenessProbe")
            assert command != "router" or not passes(container, url, "readinessProbe")
        assert all(passes(*where, "readinessProbe") for _, where in started)
        answer = f"{local['--join']}/v1/completions"
        assert http.post(answer, json=completion([5], 4)).status_code == 401
        reply = http.post(
            answer, json=completion([5], 4), headers={"Authorization": "Bearer sesame"}
        )
        assert len(reply.json()["choices"][0]["token_ids"]) == 4
        (front, _), *instances = started
        front.send_signal(signal.SIGTERM)
        assert front.wait() == 0
        for program, where in instances:
            wait_until(lambda w=where: not passes(*w, "readinessProbe"), "it to miss its router")
            assert passes(*where, "livenessProbe")
            program.send_signal(signal.SIGTERM)
            assert program.wait() == 0
