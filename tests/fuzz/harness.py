"""What every parser must do with any bytes: give a usable value or its own error, within limits."""

import contextlib
import functools
import os
import random
import resource
import signal
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tests.fuzz.mutation import mutate_bytes

MAX_INPUT_BYTES = 1 << 16
# Of CPU time, so that a busy machine fails nothing. An input takes a few milliseconds.
MAX_CPU_S = 5.0
MAX_GROWTH_BYTES = 512 << 20


class HangError(BaseException):
    """Not an `Exception`, so that no parser can take it for bad input."""


@dataclass(frozen=True)
class Target:
    samples: Callable[[], list[bytes]]  # valid inputs
    mutate_syntax: Callable  # (data, rng) -> data
    use: Callable[[bytes, Path], object]  # parses, and puts the value to work; may write there
    refusal: type[Exception] | tuple[type[Exception], ...]
    quick_runs: int = 400

    def mutate(self, data, rng):
        for _ in range(rng.choice((1, 1, 1, 2, 2, 4))):
            change = self.mutate_syntax if rng.random() < 0.85 else mutate_bytes
            data = change(data, rng)[:MAX_INPUT_BYTES]
        return data

    def inputs(self, seed, count):
        rng, samples = random.Random(seed), self.samples()
        return (self.mutate(rng.choice(samples), rng) for _ in range(count))

    def accepts(self, data, folder):
        try:
            with _limits():
                self.use(data, folder)
        except self.refusal as error:
            cause = str(error)
        else:
            return True
        assert cause, "a refusal must say why"
        return False


def written(folder, name, data):
    (folder / name).write_bytes(data)
    return str(folder / name)


@contextlib.contextmanager
def _limits():
    def hang(*_):
        raise HangError(f"over {MAX_CPU_S:g} s of CPU time")

    memory = resource.getrlimit(resource.RLIMIT_AS)
    handler = signal.signal(signal.SIGPROF, hang)
    resource.setrlimit(resource.RLIMIT_AS, (_mapped_bytes() + MAX_GROWTH_BYTES, memory[1]))
    signal.setitimer(signal.ITIMER_PROF, MAX_CPU_S)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, memory)
        signal.signal(signal.SIGPROF, handler)


def _mapped_bytes():
    return int(os.pread(_memory_status(), 32, 0).split()[0]) * resource.getpagesize()


@functools.cache
def _memory_status():
    return os.open("/proc/self/statm", os.O_RDONLY)
