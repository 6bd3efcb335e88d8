"""The command, under limits that the kernel enforces."""

import json
import re
import sys

import pytest

from testkit.checkpoints import SMOLLM, random_prompt
from testkit.server import COMMAND, Program, Server
from tests.support.cgroups import MemoryCgroup

GIB = 1 << 30


class LimitedServer(Server):
    api_key = None

    def __init__(self, limit, model, *flags):
        Program.__init__(self, *limit(*COMMAND, "serve", model, "--port", "0", *flags))


def ulimit(option, kib):
    return lambda *words: ["sh", "-c", f'ulimit {option} {kib} && exec "$@"', "sh", *words]


def last_words(program):
    try:
        assert program.wait(90) == 1, program.log
    finally:
        program.stop()
    assert "Traceback" not in program.log
    return program.log.splitlines()[-1]


@pytest.mark.heavy
def test_the_default_server_stays_within_one_gibibyte():
    with (
        MemoryCgroup(GIB) as cgroup,
        LimitedServer(cgroup.command, SMOLLM) as server,
    ):
        before, most = server.status()["instances"], 0
        for seed in range(200):
            body = {"prompt": random_prompt(100, seed), "max_tokens": 2}
            server.http.post("/v1/completions", json=body).raise_for_status()
            most = max(most, cgroup.held_bytes())
        after = server.status()["instances"]
        assert (cgroup.kills(), [e["pids"] for e in after]) == (0, [e["pids"] for e in before])
        assert most < GIB
        assert "cgroup limit of 1.0 GiB" in server.log
        pools = re.findall(r"KV room for ([\d,]+) tokens", server.log)
        assert sum(int(each.replace(",", "")) for each in pools) < 200 * 100  # so they were reused


def test_too_little_address_space_is_refused_with_a_pool_that_works(tiny_llama):
    limit = ulimit("-v", 2 << 20)
    refusal = last_words(LimitedServer(limit, tiny_llama, "--mode=split"))
    assert re.search(r"`ulimit -v` .* 2\.0 GiB of address space.* GiB for the KV pools", refusal)
    tokens = re.search(r"--kv-cache-tokens (\d+) or less", refusal)[1]
    with LimitedServer(limit, tiny_llama, "--mode=split", "--kv-cache-tokens", tokens) as server:
        body = {"prompt": random_prompt(40, 0), "max_tokens": 4, "ignore_eos": True}
        server.http.post("/v1/completions", json=body).raise_for_status()
        server.wait_for_counters()
        handoffs = server.status()["handoffs"]
        assert (handoffs["transport"], handoffs["completed"]) == ("shm", 1)


def test_too_little_address_space_for_the_imports_is_refused(tiny_llama):
    refusal = last_words(LimitedServer(ulimit("-v", 200 << 10), tiny_llama))
    assert re.search(r"`ulimit -v` gives 200 MiB .* need 384 MiB", refusal)


def test_a_pool_that_the_kernel_will_not_map_is_refused(tiny_llama):
    refusal = last_words(LimitedServer(ulimit("-f", 1 << 18), tiny_llama))
    assert re.search(r"can't map 2,04\d MiB of KV .* `ulimit -f`, or lower --kv-cache", refusal)


@pytest.mark.parametrize(("system", "name"), [("darwin", "macOS"), ("win32", "Windows")])
@pytest.mark.parametrize(
    "use",
    [
        "runpy.run_module('splitserve', run_name='__main__')",
        "from splitserve import LLM; LLM('model')",
        "import distserve",
    ],
)
def test_another_system_is_told_that_linux_is_needed(system, name, use):
    absent = json.dumps(["resource", "fcntl", "uvloop", "numpy"])
    script = f"""
import argparse, asyncio, runpy, sys
sys.platform = {system!r}
sys.modules |= dict.fromkeys({absent})
sys.excepthook = lambda kind, error, trace: print(error)
{use}
"""
    program = Program(sys.executable, "-c", script)
    assert last_words(program).startswith(f"splitserve needs Linux, and this is {name};")
    assert program.log.count("\n") == 1
