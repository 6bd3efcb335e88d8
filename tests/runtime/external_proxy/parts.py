"""A producer and a consumer as real servers, and a proxy's two calls."""

import contextlib

from testkit.checkpoints import random_prompt
from testkit.oracle import oracle
from testkit.server import COMMAND, Program, Server, wait_until
from tests.runtime.discovery.parts import completion

OUTPUT_TOKENS = 8


class KVRoleServer(Server):
    def __init__(self, model, *flags, env=None, inside=None):
        self.api_key, self.folder = None, model
        command = (*COMMAND, "serve", model, "--port", "0", "--threads", "1", *flags)
        Program.__init__(self, *(inside.command(*command) if inside else command), env=env)

    def complete(self, prompt, max_tokens, **fields):
        reply = self.http.post("/v1/completions", json=completion(prompt, max_tokens) | fields)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def produce(self, prompt):
        reply = self.complete(prompt, 1, kv_transfer_params={"do_remote_decode": True})
        return reply["kv_transfer_params"]

    def consume(self, prompt, params=None):
        reply = self.complete(prompt, OUTPUT_TOKENS, kv_transfer_params=params)
        assert reply["choices"][0]["token_ids"] == oracle(self.folder).greedy(prompt, OUTPUT_TOKENS)

    def instance(self):
        return self.status()["instances"][0]

    @contextlib.contextmanager
    def counting(self, **expected):
        """What is done inside must end this many hand-offs: `completed`, or failed for a reason."""

        def counts():
            handoffs = self.status()["handoffs"]
            return {"completed": handoffs["completed"], **handoffs["failures"]}

        def changes():
            changed = {name: count - before.get(name, 0) for name, count in counts().items()}
            return {name: change for name, change in changed.items() if change}

        before = counts()
        yield
        wait_until(lambda: sum(changes().values()) >= sum(expected.values()), "the counters")
        assert changes() == expected, self.log


@contextlib.contextmanager
def running(*programs):
    """They start side by side."""
    with contextlib.ExitStack() as stack:
        for program in programs:
            stack.callback(lambda program=program: print(program.log))
            stack.callback(program.stop)
        oracle(programs[0].folder).logits([1])
        yield [program.wait_until_ready() for program in programs]


def prompts(length, name):
    return (random_prompt(length, f"{name} {number}") for number in range(1000))
