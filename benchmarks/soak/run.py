"""One server's soak, in rounds.

    traffic, with kills -> no traffic, until nothing is held -> every process is sampled

In the first quarter any worker may be killed, or all at once. After that the first instance of each
role is spared, so that it lives long enough to show a leak.
"""

import asyncio
import contextlib
import json
import os
import random
import signal
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import psutil

from benchmarks.soak.cases import SoakCase
from benchmarks.soak.clients import DISCONNECT_POINTS, TIMEOUT_S, Clients
from benchmarks.soak.resources import ResourceUsage, check_no_growth, resource_usage
from benchmarks.targets import TargetCheck
from splitserve.errors import PeerError
from testkit.server import Server, is_idle

Status = dict[str, Any]

_SENDERS = 2
_KILL_EVERY_S = 15.0
_FRONT_END = "front end"


class SoakRun:
    def __init__(
        self,
        mode: str,
        server: Server,
        cases: list[SoakCase],
        seed: int,
        timeout_s: float = TIMEOUT_S,
    ) -> None:
        self.mode = mode
        self._server = server
        self._timeout_s = timeout_s
        self._rng = random.Random(f"{mode} {seed}")
        self._clients = Clients(server.url, cases, self._rng)
        self._kills: Counter[str] = Counter()
        self._status: Status = server.status()
        self._latest: dict[int, Status] = {}  # every instance's last status, dead ones too, by pid
        self._samples: defaultdict[str, list[ResourceUsage]] = defaultdict(list)
        self._hang: str | None = None

    async def run(self, seconds: float, rounds: int, rate: float) -> None:
        began, warm_rounds = time.monotonic(), max(1, rounds // 4)
        try:
            for number in range(1, rounds + 1):
                ends_at = began + seconds * number / rounds
                await self._traffic(ends_at, rate, spares_first=number > warm_rounds)
                await self._until(_is_ready_and_idle, "every instance to be ready and hold nothing")
                held = self._sample()
                if number > warm_rounds:
                    for name, usage in held.items():
                        self._samples[name].append(usage)
                memory = ", ".join(f"{name} {each.memory_mb:.1f}" for name, each in held.items())
                faults = len(self._clients.wrong + self._clients.failed)
                print(
                    f"{self.mode}, round {number} of {rounds}: {self._clients.requests} requests, "
                    f"{faults} faults, {self._kills.total()} kills; MB: {memory}",
                    flush=True,
                )
        except* (TimeoutError, PeerError, psutil.Error) as errors:
            self._hang = str(errors.exceptions[0])

    def checks(self) -> list[TargetCheck]:
        """Once it has run, and the server has been stopped."""
        clients, instances = self._clients, self._status["instances"]
        blocks = sum(each["kv_blocks_in_use"] for each in instances)
        deaths = sum(each["restarts"] for each in instances) - self._kills.total()
        checks = [
            _expect_none("wrong answers", clients.wrong),
            _expect_none("failed answers", clients.failed),
            _expect_none("hangs", [self._hang] if self._hang else []),
            _expect_none("tracebacks", self._server.log.split("Traceback")[1:]),
            TargetCheck("blocks held at the end", str(blocks), "0", not blocks),
            TargetCheck("workers that died by themselves", str(deaths), "0", not deaths),
            TargetCheck(
                "exit status", str(code := self._server.process.returncode), "0", code == 0
            ),
            *(TargetCheck(name, f"{count:,}", "some", count > 0) for name, count in self._events()),
            *(check_no_growth(name, samples) for name, samples in self._samples.items()),
        ]
        return [check._replace(name=f"{self.mode}: {check.name}") for check in checks]

    def _events(self) -> list[tuple[str, int]]:
        """Counts that must be above zero, or the soak did not exercise what it checks."""

        def total(counter: str) -> int:
            return sum(each[counter] for each in self._latest.values())

        tiers = self._status["kv_store"]
        events = {
            "right answers": self._clients.right,
            **{f"clients that left {when}": self._clients.left[when] for when in DISCONNECT_POINTS},
            "kills": self._kills.total(),
            "fail-overs": self._status["failovers"],
            "preemptions": total("preemptions"),
            "prompt tokens from the cache": total("prompt_tokens_cached"),
            **{f"tokens from {tier}": each["hit_tokens"] for tier, each in tiers.items()},
            "reads that met damage": tiers["disk"]["errors"],
        }
        if self.mode == "split":  # on one CPU, auto seldom hands off
            events["hand-offs"] = self._status["handoffs"]["completed"]
            events["migrations"] = self._status["migrations"]["completed"]
        return list(events.items())

    async def _traffic(self, ends_at: float, rate: float, *, spares_first: bool) -> None:
        done = asyncio.Event()
        async with asyncio.TaskGroup() as group:
            for _ in range(_SENDERS):
                group.create_task(self._clients.send_bursts(rate / _SENDERS, done))
            while True:  # a kill in every round, however slow the machine is
                span_s = min(_KILL_EVERY_S, max(0.0, ends_at - time.monotonic()))
                await asyncio.sleep(self._rng.uniform(0, span_s))
                await self._kill(spares_first)
                for path in ("/metrics", "/dashboard.json"):
                    await self._clients.get(path)
                if (left_s := ends_at - time.monotonic()) < _KILL_EVERY_S / 2:
                    break
            await asyncio.sleep(left_s)
            done.set()

    async def _kill(self, spares_first: bool) -> None:
        """Waits for the interrupted requests to end, since four kills in a row fail a request."""
        victims = [
            each["id"]
            for each in self._status["instances"]
            if not (spares_first and _is_first_of_role(each))
        ]
        if spares_first or self._kills:
            victims = self._rng.sample(victims, self._rng.choice((1, 1, len(victims))))
        await self._until(_is_ready, "every instance to be ready")
        with contextlib.suppress(TimeoutError):  # auto may leave an instance idle
            await self._until(
                lambda status: any(
                    each["running"] or each["leased"] or each["importing"]
                    for each in status["instances"]
                    if each["id"] in victims and self._clients.in_flight
                ),
                "work to interrupt",
                _KILL_EVERY_S / 3 if self._kills else self._timeout_s,
            )
        own = {process.pid for process in self._server.descendants()}
        pids = {
            self._rng.choice(e["pids"]) for e in self._status["instances"] if e["id"] in victims
        }
        for pid in pids & own:
            os.kill(pid, signal.SIGKILL)
        self._kills.update(victims)
        if self._clients.in_flight:
            await asyncio.wait(self._clients.in_flight)
        await self._until(
            lambda status: (
                _is_ready(status) and all(pids.isdisjoint(e["pids"]) for e in status["instances"])
            ),
            "the killed workers to be replaced",
        )

    async def _until(
        self, holds: Callable[[Status], object], what: str, timeout_s: float | None = None
    ) -> None:
        deadline = time.monotonic() + (timeout_s or self._timeout_s)
        while True:
            self._status = json.loads(await self._clients.get("/status"))
            self._latest |= {e["pids"][0]: e for e in self._status["instances"] if _is_up(e)}
            if holds(self._status):
                return
            if time.monotonic() > deadline:
                raise TimeoutError(f"timed out waiting for {what}: {self._status}")
            await asyncio.sleep(0.1)

    def _sample(self) -> dict[str, ResourceUsage]:
        pids = {_FRONT_END: self._server.process.pid}
        pids |= {e["id"]: e["pids"][0] for e in self._status["instances"] if _is_first_of_role(e)}
        return {name: resource_usage(pid) for name, pid in pids.items()}


def _is_first_of_role(instance: Status) -> bool:
    return instance["id"].endswith("-0")


def _is_up(instance: Status) -> bool:
    return instance["state"] == "ready"


def _is_ready(status: Status) -> bool:
    return all(map(_is_up, status["instances"]))


def _is_ready_and_idle(status: Status) -> bool:
    return _is_ready(status) and is_idle(status)


def _expect_none(name: str, faults: list[str]) -> TargetCheck:
    figure = f"{len(faults)}, the first being {faults[0][:3000]}" if faults else "0"
    return TargetCheck(name, figure, "0", not faults)
