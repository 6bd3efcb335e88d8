"""Requests through OpenAI's client, all at once, with every stream joined into a whole reply."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from testkit.server import wait_until

_GROWS = ("text", "content", "reasoning", "reasoning_content", "arguments")


class Exchange:
    """One request. `reply` is the JSON of a whole reply, even if it was streamed."""

    def __init__(self, server, body, *, stream):
        self._server, self._body, self._stream = server, body, stream
        self.events = []
        self.reply = None

    def run(self):
        client, body = self._server.client, {"return_token_ids": True} | self._body
        chat = "messages" in body
        fields = {key: body.pop(key) for key in ("messages", "prompt") if key in body}
        fields |= {"model": self._server.model, "extra_body": body}
        create = client.chat.completions.create if chat else client.completions.create
        if not self._stream:
            self.reply = create(**fields).to_dict(warnings=False)
            if chat:
                ChatCompletion.model_validate(self.reply)
            elif not body.get("echo"):  # OpenAI's type has no room for an echo's first null
                Completion.model_validate(self.reply)
            return self
        for event in create(**fields, stream=True, stream_options={"include_usage": True}):
            self.events.append(event.to_dict(warnings=False))
            if chat:
                ChatCompletionChunk.model_validate(self.events[-1])
        self.reply = _joined(self.events)
        return self

    def has_ended_a_choice(self):
        return any(each["finish_reason"] for event in self.events[:] for each in event["choices"])


def _joined(events):
    choices, reply = {}, {}
    for event in events:
        reply |= event
        for part in event["choices"]:
            choice = choices.setdefault(part["index"], {})
            assert not choice.get("finish_reason")
            _grow(choice, {"message" if key == "delta" else key: part[key] for key in part})
    return reply | {"choices": [choices[index] for index in sorted(choices)]}


def _grow(whole, part):
    for key, value in part.items():
        if key == "tool_calls":
            calls = whole.setdefault(key, [])
            for call in value:
                calls += [{}] * (call["index"] == len(calls))
                _grow(calls[call["index"]], {k: call[k] for k in call if k != "index"})
        elif isinstance(value, dict):
            _grow(whole.setdefault(key, {}), value)
        elif whole.get(key) is None:
            whole[key] = value
        elif isinstance(value, list) or (key in _GROWS and value is not None):
            whole[key] = whole[key] + value
        else:
            assert value is None or key == "index", f"{key} came twice"


def run_all(exchanges):
    with ThreadPoolExecutor(len(exchanges)) as pool:
        return list(pool.map(Exchange.run, exchanges))


def run_all_and_kill_decode(server, exchanges, watched):
    """Decode runs in short bursts, and dies once it has made tokens for every watched stream."""
    [[pid]] = [each["pids"] for each in server.status()["instances"] if each["role"] == "decode"]

    def burst():
        os.kill(pid, signal.SIGCONT)
        time.sleep(0.002)
        os.kill(pid, signal.SIGSTOP)
        return all(len(each.events) > 8 for each in watched)

    with ThreadPoolExecutor(1) as pool:
        os.kill(pid, signal.SIGSTOP)
        try:
            done = pool.submit(run_all, exchanges)
            wait_until(lambda: all(each.events for each in watched), "first tokens", 60)
            wait_until(burst, "tokens from the decode instance", 60)
            assert not any(each.has_ended_a_choice() for each in watched)
        finally:
            os.kill(pid, signal.SIGKILL)
        done.result()
    server.wait_for_log("decode-0 rank 0 .* was killed")
