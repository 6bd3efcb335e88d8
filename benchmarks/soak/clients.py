"""Clients that send bursts of requests, hold each answer to the right one, and often leave."""

import asyncio
import contextlib
import json
import math
import random
import time
from collections import Counter

from benchmarks.soak.answers import Answer, difference
from benchmarks.soak.cases import Body, Case
from splitserve.bench.load.http import ClientConnection, Endpoint
from splitserve.errors import PeerError

# Far past any wait for a busy machine, so only a hang reaches it.
PATIENCE_S = 300.0
DEPARTURES = ("while sending", "once sent", "while waiting", "at the first token", "in mid-stream")

_BURSTS = (1, 1, 2, 4, 10)
_LEAVING_SHARE = 0.25


class Clients:
    def __init__(self, url: str, cases: list[Case], rng: random.Random) -> None:
        self.right = 0
        self.left: Counter[str] = Counter()
        self.wrong: list[str] = []
        self.failed: list[str] = []
        self.in_flight: set[asyncio.Task[None]] = set()
        self._endpoint = Endpoint.parse(url)
        self._cases = cases
        self._rng = rng

    @property
    def requests(self) -> int:
        return self.right + self.left.total() + len(self.wrong) + len(self.failed)

    async def get(self, path: str) -> bytes:
        connection = await self._endpoint.connect(PATIENCE_S)
        return await connection.send(self._endpoint.request(path))

    async def send_bursts(self, rate: float, done: asyncio.Event) -> None:
        """Each waits for the last, so a slow machine gets fewer and no queue grows."""
        while not done.is_set():
            began, size = time.monotonic(), self._rng.choice(_BURSTS)
            async with asyncio.TaskGroup() as burst:
                for _ in range(size):
                    task = burst.create_task(self._send(self._rng.choice(self._cases)))
                    self.in_flight.add(task)
                    task.add_done_callback(self.in_flight.discard)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(done.wait(), began + size / rate - time.monotonic())

    async def _send(self, case: Case) -> None:
        rng, answer = self._rng, Answer()
        departure = rng.choice(DEPARTURES) if rng.random() < _LEAVING_SHARE else None
        leaves_after = {
            "at the first token": 1,
            "in mid-stream": rng.randint(2, max(2, case.answer.tokens)),
        }.get(departure or "", math.inf)
        streams = leaves_after < math.inf or rng.random() < 0.5
        message = self._endpoint.request(case.path, self._varied(case.body, streams))

        def read(piece: bytes, now: float) -> bool | None:
            answer.feed(piece)
            return None if answer.tokens >= leaves_after else True

        async def exchange(connection: ClientConnection, message: bytes) -> None:
            if body := await connection.send(message, read if streams else None):
                answer.add(json.loads(body))

        if departure == "while sending":
            message = message[: rng.randrange(1, len(message))]
        stays_s = {
            "while sending": 0.01,
            "once sent": 0.0,
            "while waiting": 10 ** rng.uniform(-3, -1),
        }.get(departure or "")
        try:
            connection = await self._endpoint.connect(PATIENCE_S)
            async with asyncio.timeout(stays_s):
                await exchange(connection, message)
        except TimeoutError:
            assert stays_s is not None
        except PeerError as error:
            answer.error = str(error)
        self._judge(case, answer, departure if answer.usage is None else None)

    def _varied(self, body: Body, streams: bool) -> Body:
        """With the same answer, but often new to every cache, to show that each is bounded."""
        body, fresh = body.copy(), f"{self._rng.getrandbits(64):x}"
        if streams:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        if self._rng.random() < 0.4:
            body["cache_salt"] = fresh
        if "guided_json" in body and self._rng.random() < 0.5:
            body["guided_json"] = body["guided_json"] | {"title": fresh}
        return body

    def _judge(self, case: Case, answer: Answer, departure: str | None) -> None:
        about = f"case {self._cases.index(case)}"
        if answer.error:
            self.failed.append(f"{about}: {answer.error}")
        elif fault := difference(answer, case.answer, is_whole=departure is None):
            self.wrong.append(f"{about}: {fault}")
        elif departure:
            self.left[departure] += 1
        else:
            self.right += 1
