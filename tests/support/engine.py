"""A real `Deployment` on a loop of its own, driven from plain test code in token ids."""

import asyncio
import threading

import msgspec

from splitserve.config.engine import EngineConfig
from splitserve.models.loader.source import find_configured_model
from splitserve.protocol.request import Request, Sampling, Token, check_request
from splitserve.runtime.deployment import Deployment
from testkit.server import is_idle, wait_until


class Stream:
    def __init__(self):
        self.tokens = []
        self.error = None
        self.handle = None
        self._ended = threading.Event()

    def __call__(self, event):
        if isinstance(event, Token):
            self.tokens.append(event)
        else:
            self.error = event
        if self.error or event.finish_reason:
            self._ended.set()

    def wait_for_tokens(self, count):
        wait_until(lambda: len(self.tokens) >= count or self.error, f"{count} tokens", 120)

    def result(self):
        assert self._ended.wait(200), "the request hangs"
        if self.error:
            raise self.error
        return [token.token_id for token in self.tokens]


class Engine:
    """Starts at once, so that several can load side by side. `with` waits until it is ready."""

    def __init__(self, model, **options):
        self.model = model
        options = {"mode": "split"} | options  # most tests are of the hand-off
        config = EngineConfig(model, **options)
        source = find_configured_model(config)
        self._vocab_size = source.spec.vocab_size
        self.deployment = Deployment(config, source)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._started = asyncio.run_coroutine_threadsafe(self.deployment.start(), self._loop)

    def on_loop(self, function, *arguments):
        async def call():
            return function(*arguments)

        return asyncio.run_coroutine_threadsafe(call(), self._loop).result(30)

    def submit(self, prompt, max_tokens, *, stop=(), **sampling):
        request = Request(
            prompt=prompt, max_tokens=max_tokens, sampling=Sampling(**sampling), stop_token_ids=stop
        )
        check_request(request, self.deployment.max_model_len, self._vocab_size)
        stream = Stream()
        stream.handle = self.on_loop(self.deployment.submit, request, stream)
        return stream

    def abort(self, stream):
        self.on_loop(stream.handle.abort)

    def generate(self, prompts, max_tokens, **fields):
        streams = [self.submit(prompt, max_tokens, **fields) for prompt in prompts]
        return [stream.result() for stream in streams]

    def status(self):
        return self.on_loop(self.deployment.status)

    def instance(self, role):
        return next(each for each in self.status().instances if each.role == role)

    def clean_status(self):
        """The status once nothing is held, as every instance has reported since this call."""
        members = self.deployment._instances
        stale = self.on_loop(lambda: {member: member.load for member in members.values()})

        def clean():
            is_fresh = all(member.load is not stale.get(member) for member in members.values())
            status = self.deployment.status()
            return is_fresh and is_idle(msgspec.to_builtins(status)) and status

        return wait_until(lambda: self.on_loop(clean), "the deployment to hold nothing")

    def close(self):
        asyncio.run_coroutine_threadsafe(self.deployment.close(), self._loop).result(30)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(30)
        self._loop.close()

    def __enter__(self):
        try:
            self._started.result(200)
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exception):
        self.close()
