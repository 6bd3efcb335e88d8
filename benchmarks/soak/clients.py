"""Clients that send bursts of requests, check each answer, and often disconnect early."""

import asyncio
import contextlib
import json
import math
import random
import time
from collections import Counter

from benchmarks.soak.answers import Answer, difference
from benchmarks.soak.cases import Body, SoakCase
from splitserve.bench.load.http import ClientConnection, Endpoint
from splitserve.errors import PeerError

# Far past any wait for a busy machine, so only a hang reaches it.
TIMEOUT_S = 300.0
DISCONNECT_POINTS = (
    "while sending",
    "once sent",
    "while waiting",
    "at the first token",
    "in mid-stream",
)

_BURSTS = (1, 1, 2, 4, 10)
_DISCONNECT_SHARE = 0.25


class Clients:
    def __init__(self, url: str, cases: list[SoakCase], rng: random.Random) -> None:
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
        connection = await self._endpoint.connect(TIMEOUT_S)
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

    async def _send(self, case: SoakCase) -> None:
        rng, answer = self._rng, Answer()
        disconnect = rng.choice(DISCONNECT_POINTS) if rng.random() < _DISCONNECT_SHARE else None
        leaves_after = {
            "at the first token": 1,
            "in mid-stream": rng.randint(2, max(2, case.answer.tokens)),
        }.get(disconnect or "", math.inf)
        streams = leaves_after < math.inf or rng.random() < 0.5
        message = self._endpoint.request(case.path, self._varied(case.body, streams))

        def read(piece: bytes, now: float) -> bool | None:
            answer.feed(piece)
            return None if answer.tokens >= leaves_after else True

        async def exchange(connection: ClientConnection, message: bytes) -> None:
            if body := await connection.send(message, read if streams else None):
                answer.add(json.loads(body))

        if disconnect == "while sending":
            message = message[: rng.randrange(1, len(message))]
        stays_s = {
            "while sending": 0.01,
            "once sent": 0.0,
            "while waiting": 10 ** rng.uniform(-3, -1),
        }.get(disconnect or "")
        try:
            connection = await self._endpoint.connect(TIMEOUT_S)
            async with asyncio.timeout(stays_s):
                await exchange(connection, message)
        except TimeoutError:
            assert stays_s is not None
        except PeerError as error:
            answer.error = str(error)
        self._check(case, answer, disconnect if answer.usage is None else None)

    def _varied(self, body: Body, streams: bool) -> Body:
        """Often a miss in the prefix and grammar caches, to show that both are bounded."""
        body, fresh = body.copy(), f"{self._rng.getrandbits(64):x}"
        if streams:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        if self._rng.random() < 0.4:
            body["cache_salt"] = fresh
        if "guided_json" in body and self._rng.random() < 0.5:
            body["guided_json"] = body["guided_json"] | {"title": fresh}
        return body

    def _check(self, case: SoakCase, answer: Answer, disconnect: str | None) -> None:
        about = f"case {self._cases.index(case)}"
        if answer.error:
            self.failed.append(f"{about}: {answer.error}")
        elif fault := difference(answer, case.answer, is_whole=disconnect is None):
            self.wrong.append(f"{about}: {fault}")
        elif disconnect:
            self.left[disconnect] += 1
        else:
            self.right += 1
