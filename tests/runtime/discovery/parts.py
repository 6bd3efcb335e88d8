"""Routers, instances and etcd as real processes, and streams that are checked by the oracle."""

import contextlib
import json
import os
import signal
import socket
import threading
import time

import numpy as np

from testkit.checkpoints import random_prompt
from testkit.oracle import oracle
from testkit.server import COMMAND, Program, Server, wait_until

TOKEN = "a token for tests"
ENV = {"SPLITSERVE_CLUSTER_TOKEN": TOKEN}


@contextlib.contextmanager
def reserved_port():
    """It refuses connections until a server takes it, and the system gives it to nobody else."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@contextlib.contextmanager
def slowed(pids):
    """These run for a twentieth of the time, so that a stream outlasts what a test does to it."""
    is_over = threading.Event()

    def send(number):
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def stutter():
        while not is_over.is_set():
            send(signal.SIGSTOP)
            is_over.wait(0.095)
            send(signal.SIGCONT)
            time.sleep(0.005)

    thread = threading.Thread(target=stutter)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


class Router(Server):
    def __init__(self, model, *flags, port=0, env=None):
        self.api_key = None
        Program.__init__(
            self, *COMMAND, "router", model, "--port", port, *flags, env=ENV | (env or {})
        )

    def states(self):
        return {each["id"]: each["state"] for each in self.status()["instances"]}

    def of(self, instance):
        return next(each for each in self.status()["instances"] if each["id"] == instance.id)

    def wait_for(self, *instances):
        """Until these are ready, and no others."""
        self.wait_until_ready()
        wanted = {instance.id for instance in instances}
        wait_until(
            lambda: {name for name, state in self.states().items() if state == "ready"} == wanted,
            f"the router to have {wanted}",
            60,
        )


class Instance(Program):
    def __init__(self, model, url, *flags, env=None):
        # With drafts, a stream that repeats itself would end before a test could disturb it.
        flags = ("--join", url, "--threads", "1", "--no-speculation", *flags)
        super().__init__(*COMMAND, "instance", model, *flags, env=ENV | (env or {}))

    @property
    def id(self):
        return self.wait_for_log(r"starting (\S+) for")[1]

    def stop(self):
        """With two signals, so that it does not drain."""
        if self.process.poll() is None:
            self.press_ctrl_c()
        super().stop()


class Etcd:
    """`peers` are the peer ports of all the members, if there are several."""

    def __init__(self, port, peer_port, folder, *flags, peers=()):
        self.port, self.url = port, f"etcd://127.0.0.1:{port}"
        client = f"{'https' if '--cert-file' in flags else 'http'}://127.0.0.1:{port}"
        peer = f"http://127.0.0.1:{peer_port}"
        members = ",".join(f"{each}=http://127.0.0.1:{each}" for each in peers or [peer_port])
        self.folder = folder
        self._command = (
            *("etcd", "--name", peer_port, "--data-dir", folder, "--initial-cluster", members),
            *("--listen-client-urls", client, "--advertise-client-urls", client),
            *("--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer, *flags),
        )
        self.program = None

    def launch(self):
        self.program = Program(*self._command, env={"no_proxy": "*", "NO_PROXY": "*"})

    def wait_until_ready(self):
        self.program.wait_for_log("serving (insecure )?client (requests|traffic)")

    def start(self):
        self.launch()
        self.wait_until_ready()

    def kill(self):
        if self.program:
            self.program.process.kill()
            self.program.wait()


def refusal(program):
    """The one line with which it gave up."""
    try:
        assert program.wait(60) == 1, program.log
    finally:
        program.stop()
    assert "Traceback" not in program.log
    last = program.log.splitlines()[-1]
    assert last.startswith("splitserve: error: "), program.log
    return last


def completion(prompt, max_tokens):
    return {
        "prompt": prompt,
        "max_tokens": max_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "return_token_ids": True,
    }


def streamed_token_ids(line):
    if not line.startswith("data: {"):
        return []
    event = json.loads(line.removeprefix("data: "))
    assert "error" not in event, event
    return event["choices"][0]["token_ids"]


def assert_greedy(model, prompt, output, length):
    """One pass checks a long output. Rounding may decide between two tokens that tie."""
    assert len(output) == length
    logits = oracle(model).logits(prompt + output)[len(prompt) - 1 : -1]
    shortfalls = logits.max(axis=1) - logits[np.arange(length), output]
    assert shortfalls.max() < 1e-3, f"token {shortfalls.argmax()} is wrong"


def assert_serves(router, model, seed=0):
    prompt = random_prompt(50, seed)
    reply = router.http.post("/v1/completions", json=completion(prompt, 12))
    assert reply.status_code == 200, reply.text
    assert reply.json()["choices"][0]["token_ids"] == oracle(model).greedy(prompt, 12)


class Stream:
    def __init__(self, router, length, seed):
        self.prompt, self.length = random_prompt(40, seed), length
        self.token_ids, self.error = [], None
        self._reader = threading.Thread(target=self._read, args=[router.http], daemon=True)
        self._reader.start()

    def _read(self, http):
        body = completion(self.prompt, self.length) | {"stream": True}
        try:
            with http.stream("POST", "/v1/completions", json=body) as reply:
                for line in reply.raise_for_status().iter_lines():
                    self.token_ids += streamed_token_ids(line)
        except Exception as error:
            self.error = error

    def check(self, model):
        self._reader.join(120)
        assert self.error is None
        assert_greedy(model, self.prompt, self.token_ids, self.length)


def begin_streams(router, count, length):
    streams = [Stream(router, length, seed) for seed in range(count)]
    wait_until(
        lambda: all(len(s.token_ids) > 2 or s.error for s in streams), "the streams to begin"
    )
    return streams
