"""`splitserve serve` as a real process, on a free loopback port."""

import contextlib
import functools
import os
import re
import signal
import subprocess
import sys
import threading
import time

import httpx
import psutil

COMMAND = (sys.executable, "-m", "splitserve")


def wait_until(condition, what, timeout_s=30):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout_s} s for {what}"
        time.sleep(0.02)
    return value


def is_idle(status):
    """Whether a `/status` object shows nothing in flight and nothing held."""
    held = ("waiting", "running", "swapped", "leased", "importing", "kv_blocks_in_use")
    return not status["requests_in_flight"] and not any(
        instance[name] for instance in status["instances"] for name in held
    )


class Program:
    """A process in a session of its own, with both of its outputs gathered in `log`."""

    def __init__(self, *command, env=None):
        inherited = {k: v for k, v in os.environ.items() if not k.endswith("_API_KEY")}
        self.process = subprocess.Popen(
            [str(word) for word in command],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=inherited | (env or {}),
            text=True,
            errors="replace",
            start_new_session=True,
        )
        self.log = ""
        self._descendants = set()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        with self.process.stdout as lines:
            for line in lines:
                self.log += line

    def wait_for_log(self, pattern, timeout_s=90):
        def found():
            ended = not self._reader.is_alive()
            match = re.search(pattern, self.log)
            assert match or not ended, f"exited before printing {pattern!r}:\n{self.log}"
            return match

        return wait_until(found, f"{pattern!r} in the log", timeout_s)

    def descendants(self):
        """The live processes that it started. Once seen here, they are followed past its death."""
        if self.process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._descendants.update(psutil.Process(self.process.pid).children(recursive=True))
        return [process for process in self._descendants if _is_alive(process)]

    def send_signal(self, number):
        self.descendants()
        self.process.send_signal(number)

    def press_ctrl_c(self):
        """As a terminal does it: to the whole process group."""
        self.descendants()
        os.killpg(self.process.pid, signal.SIGINT)

    def wait(self, timeout_s=30):
        """The exit status, once it and all that it started have gone."""
        status = self.process.wait(timeout_s)
        wait_until(lambda: not self.descendants(), "the workers to exit", timeout_s)
        self._reader.join(timeout_s)
        assert not self._reader.is_alive(), "a process that it started still holds its output"
        return status

    def stop(self):
        self.send_signal(signal.SIGTERM)
        try:
            self.wait()
        finally:
            self.process.kill()
            for process in self.descendants():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stop()


class Server(Program):
    """Starts at once, so that several can load side by side. `with` waits until it is ready.

    with Server(folder, "--mode", "colocated") as server:
        server.client.completions.create(model=server.model, prompt="Hello")
    """

    _tls = True  # for subclasses that start another command

    def __init__(self, model, *flags, env=None, api_key=None, tls=True):
        self.api_key, self._tls = api_key, tls
        secret = {"SPLITSERVE_API_KEY": api_key} if api_key else {}
        super().__init__(*COMMAND, "serve", model, "--port", "0", *flags, env=secret | (env or {}))

    @functools.cached_property
    def url(self):
        """Known before the server is ready."""
        return self.wait_for_log(r"listening on (https?://\S+)")[1]

    @functools.cached_property
    def model(self):
        return self.wait_for_log(r"ready in .* serving (.+) at https?://")[1]

    @functools.cached_property
    def http(self):
        headers = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        return httpx.Client(
            base_url=self.url, headers=headers, timeout=60, trust_env=False, verify=self._tls
        )

    @functools.cached_property
    def client(self):
        import openai

        return openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=self.api_key or "unused",
            max_retries=0,
            timeout=60,
            http_client=openai.DefaultHttpxClient(trust_env=False, verify=self._tls),
        )

    def status(self):
        return self.http.get("/status").raise_for_status().json()

    def wait_until_ready(self):
        assert self.model
        return self

    def wait_until_idle(self):
        wait_until(lambda: is_idle(self.status()), "the server to hold nothing")

    def wait_for_counters(self):
        """A status may be a second old, so an idle one may predate work that has come and gone."""
        self.wait_until_idle()
        time.sleep(1)
        self.wait_until_idle()

    def stop(self):
        for name in ("http", "client"):
            if name in vars(self):
                vars(self).pop(name).close()
        super().stop()

    def __enter__(self):
        try:
            return self.wait_until_ready()
        except BaseException:
            self.stop()
            raise


def _is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
