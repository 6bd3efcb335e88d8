"""Machines that are network namespaces, and a Ray cluster of two of them."""

import contextlib
import json
import secrets
import sys
import tempfile
from pathlib import Path

from testkit.netns import Namespace, quiet_ray_environment
from testkit.server import Program

HEAD, SECOND = "10.77.0.1", "10.77.0.2"
ADDRESS = f"{HEAD}:6379"
HUB_PORT = 8099
TOKEN = "a-cluster-token-that-ray-must-not-record"


class Machine(contextlib.ExitStack):
    def __init__(self, beside=None):
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        self.namespace = self.enter_context(Namespace(beside and beside.namespace))
        self.env = quiet_ray_environment(self.folder)

    def python(self, *words, env=None):
        return Program(*self.namespace.command(sys.executable, *words), env=self.env | (env or {}))

    def drive(self, model, *, stay=False, env=None, **options):
        """Run `tests.runtime.launchers.ray.drive`."""
        words = (
            "-m",
            "tests.runtime.launchers.ray.drive",
            model,
            json.dumps(options),
            *["--stay"] * stay,
        )
        return self.python(*words, env={"SPLITSERVE_CLUSTER_TOKEN": TOKEN} | (env or {}))

    def start_ray(self, host, *flags):
        command = self.python(
            *("-m", "ray.scripts.scripts", "start", f"--node-ip-address={host}", "--num-cpus=1"),
            *("--object-store-memory=80000000", "--disable-usage-stats", *flags),
        )
        assert command.process.wait(120) == 0, command.log


class TwoNodes(contextlib.ExitStack):
    """Each has one CPU. What is in `private` on the head is absent on the second."""

    def start(self):
        self.head = self.enter_context(Machine())
        self.second = self.enter_context(Machine(beside=self.head))
        self.head.namespace.link(HEAD, self.second.namespace, SECOND)
        self.private = self.head.folder / "private"
        self.private.mkdir()
        self.second.namespace.hide(self.private)
        ray_token = secrets.token_hex(16)
        for machine in (self.head, self.second):
            machine.env |= {
                "RAY_AUTH_MODE": "token",
                "RAY_AUTH_TOKEN": ray_token,
                "HF_HOME": str(self.private / f"cache-{machine.folder.name}"),
                "HF_ENDPOINT": f"http://{HEAD}:{HUB_PORT}",
                "HF_HUB_OFFLINE": "0",
                "HF_HUB_DISABLE_TELEMETRY": "1",
            }
        self.head.start_ray(HEAD, "--head", "--include-dashboard=false")
        self.second.start_ray(SECOND, f"--address={ADDRESS}")

    def host_of(self, pid):
        machines = {HEAD: self.head, SECOND: self.second}
        return next((host for host, each in machines.items() if pid in each.namespace.pids()), None)

    def assert_nothing_is_left(self):
        with self.head.python(
            "-m", "tests.runtime.launchers.ray.bystander", "wait-until-empty"
        ) as bystander:
            assert bystander.wait(90) == 0, bystander.log


def outcome(driver, title="outcome"):
    """What `tests.runtime.launchers.ray.drive` generated, and its status."""
    return json.loads(driver.wait_for_log(rf"{title} ({{.+)\n", 200)[1])


def refusal(driver):
    with driver:
        assert driver.wait(120) == 1, driver.log
        assert "Traceback" not in driver.log
        return driver.wait_for_log(r"refused (.+)\n")[1]
