"""What a check is, and what it yields."""

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

import msgspec

# warn: it serves, but slowly or without some feature. fail: what was asked for would not work.
Verdict = Literal["ok", "warn", "fail", "skip"]


class Finding(msgspec.Struct, frozen=True):
    name: str
    status: Verdict
    detail: str
    fix: str | None = None


class Check(NamedTuple):
    name: str  # for the finding that reports its crash or its silence
    run: Callable[[], Iterable[Finding]]
    fix: str  # likewise
    is_needed: bool = True  # if not, either is only a warning


def ok(name: str, detail: str) -> Finding:
    return Finding(name, "ok", detail)


def skip(name: str, detail: str, fix: str | None = None) -> Finding:
    return Finding(name, "skip", detail, fix)


def warn(name: str, detail: str, fix: str) -> Finding:
    return Finding(name, "warn", detail, fix)


def fail(name: str, detail: str, fix: str, *, is_needed: bool = True) -> Finding:
    return Finding(name, "fail" if is_needed else "warn", detail, fix)


def refusal(name: str, error: object, fix: str, *, is_needed: bool = True) -> Finding:
    """Our own errors end with their way out, after a semicolon. `fix` is for those with none."""
    cause, _, way_out = str(error).rpartition("; ")
    detail, fix = (cause, way_out) if cause else (way_out, fix)
    return fail(name, detail, fix, is_needed=is_needed)


def cause_of(error: OSError) -> str:
    return error.strerror or str(error) or "timed out"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def gib(size_bytes: int) -> str:
    return f"{size_bytes / 2**30:.1f} GiB"
