"""What a check is, and what it yields."""

from collections.abc import Callable, Iterable, Iterator
from typing import Literal, NamedTuple

import msgspec

from splitserve.errors import SplitserveError

# warn: it serves, but slowly or without some feature. fail: what was asked for would not work.
CheckStatus = Literal["ok", "warn", "fail", "skip"]


class CheckResult(msgspec.Struct, frozen=True):
    name: str
    status: CheckStatus
    detail: str
    fix: str | None = None


class Check(NamedTuple):
    name: str  # for the result that reports its error, its crash or its timeout
    run: Callable[[], Iterable[CheckResult]]
    fix: str  # likewise
    is_needed: bool = True  # if not, those are only warnings

    def results(self) -> Iterator[CheckResult]:
        try:
            yield from self.run()
        except SplitserveError as error:
            yield from_error(self.name, error, self.fix, is_needed=self.is_needed)
        except (Exception, SystemExit) as error:
            yield self.failure(f"{type(error).__name__}: {error}")

    def failure(self, detail: str) -> CheckResult:
        return fail(self.name, detail, self.fix, is_needed=self.is_needed)


def ok(name: str, detail: str) -> CheckResult:
    return CheckResult(name, "ok", detail)


def skip(name: str, detail: str, fix: str | None = None) -> CheckResult:
    return CheckResult(name, "skip", detail, fix)


def warn(name: str, detail: str, fix: str) -> CheckResult:
    return CheckResult(name, "warn", detail, fix)


def fail(name: str, detail: str, fix: str, *, is_needed: bool = True) -> CheckResult:
    return CheckResult(name, "fail" if is_needed else "warn", detail, fix)


def from_error(name: str, error: object, fix: str, *, is_needed: bool = True) -> CheckResult:
    """Our own errors end with a fix, after a semicolon. `fix` is for those with none."""
    cause, _, own_fix = str(error).rpartition("; ")
    detail, fix = (cause, own_fix) if cause else (own_fix, fix)
    return fail(name, detail, fix, is_needed=is_needed)


def cause_of(error: OSError) -> str:
    return error.strerror or str(error) or "timed out"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def gib(size_bytes: int) -> str:
    return f"{size_bytes / 2**30:.1f} GiB"
