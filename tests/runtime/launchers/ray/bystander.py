"""Other programs in a test's cluster: `python -m tests.runtime.launchers.ray.bystander ROLE`."""

import signal
import sys
import threading
from http.server import ThreadingHTTPServer
from pathlib import Path

import httpx

from testkit.server import wait_until
from tests.runtime.launchers.ray.cluster import ADDRESS, HEAD, HUB_PORT, TOKEN


def wait_until_empty():
    import ray

    def is_empty():
        actors = [each for each in ray._private.state.actors().values() if each["State"] != "DEAD"]
        groups = [g for g in ray.util.placement_group_table().values() if g["state"] != "REMOVED"]
        return not actors and not groups and ray.available_resources().get("CPU") == 2

    ray.init(ADDRESS)
    wait_until(is_empty, "every actor and placement group to go")
    state = ray._private.state
    records = [state.actors(), state.jobs(), state.workers(), ray.util.placement_group_table()]
    assert TOKEN not in str(records)


def occupy():
    import ray

    ray.init(ADDRESS)
    ray.get(ray.util.placement_group([{"CPU": 1}] * 2).ready(), timeout=60)
    wait_until(lambda: not ray.available_resources().get("CPU"), "the CPUs to show as taken")
    print("occupied", flush=True)
    signal.pause()


def hub(folder):
    from tests.models.loader.test_hub import Handler

    with ThreadingHTTPServer((HEAD, HUB_PORT), Handler) as server:
        server.folder, server.requests, server.sent = Path(folder), [], set()
        server.gated, server.stalls_on, server.closing = False, None, threading.Event()
        server.is_silent = False
        print("serving", flush=True)
        server.serve_forever()


def ask(url):
    body = {"prompt": "The harbour", "max_tokens": 5, "ignore_eos": True}
    print(httpx.post(f"{url}/generate", json=body, timeout=60).raise_for_status().text)


if __name__ == "__main__":
    roles = {"wait-until-empty": wait_until_empty, "occupy": occupy, "hub": hub, "ask": ask}
    roles[sys.argv[1]](*sys.argv[2:])
