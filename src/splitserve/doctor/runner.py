"""Runs each check in a process of its own, since a broken library may crash or hang as it loads.

The processes are forked, so the caller must have started no thread and must not have used CUDA.
"""

import os
import signal
from collections.abc import Iterable, Iterator
from multiprocessing.connection import Connection, Pipe
from multiprocessing.context import ForkProcess
from typing import IO

import msgspec

from splitserve.doctor.results import Check, CheckResult, fail

_MOST_CHARS = 600
_SHORTEST_SECRET = 4  # hiding a shorter one would garble every word that holds it
_ORPHAN_GRACE_S = 5.0


def run_checks(
    checks: Iterable[Check], timeout_s: float, secrets: Iterable[str | None] = ()
) -> Iterator[CheckResult]:
    """A check is ended once it has reported nothing for `timeout_s`."""
    hidden = sorted((s for s in secrets if s and len(s) >= _SHORTEST_SECRET), key=len, reverse=True)
    for check in checks:
        yield from _run(check, timeout_s, hidden)


def _run(check: Check, timeout_s: float, hidden: list[str]) -> Iterator[CheckResult]:
    try:
        ours, theirs = Pipe(duplex=False)
        with ours, theirs, open(os.memfd_create("splitserve-doctor"), "w+b") as output:
            child = ForkProcess(target=_report, args=(check, theirs, output, timeout_s, hidden))
            child.start()
            theirs.close()
            problem = f"gave no answer in {timeout_s:g} s"
            try:
                while ours.poll(timeout_s):
                    if not (frame := ours.recv_bytes()):
                        return
                    yield msgspec.json.decode(frame, type=CheckResult)
            except EOFError:
                problem = _describe_exit(child, output)
            finally:
                child.kill()
        yield _printable(check.failure(f"the check {problem}"), hidden)
    except OSError as error:
        fix = "raise `ulimit -n` and `ulimit -u`, or the container's limit on processes"
        yield fail(check.name, f"the check could not start: {error.strerror}", fix)


def _report(
    check: Check, pipe: Connection, output: IO[bytes], timeout_s: float, hidden: list[str]
) -> None:
    """In the child. An empty frame says that the check is over."""
    for descriptor in (1, 2):
        os.dup2(output.fileno(), descriptor)
    # This ends a check that hangs after its parent has been killed.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, timeout_s + _ORPHAN_GRACE_S)
    for result in check.results():
        pipe.send_bytes(msgspec.json.encode(_printable(result, hidden)))
        signal.setitimer(signal.ITIMER_REAL, timeout_s + _ORPHAN_GRACE_S)
    pipe.send_bytes(b"")


def _describe_exit(child: ForkProcess, output: IO[bytes]) -> str:
    child.join()
    status = child.exitcode or 0
    how = f"crashed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
    output.seek(max(0, output.seek(0, os.SEEK_END) - (1 << 16)))
    last_line = output.read().decode(errors="replace").strip().rpartition("\n")[2]
    return f"{how}: {last_line}" if last_line else how


def _printable(result: CheckResult, hidden: list[str]) -> CheckResult:
    """One line each, with no secret and no control code: a peer or a library wrote some of it."""

    def clean(text: str) -> str:
        for secret in hidden:
            text = text.replace(secret, "***")
        text = "".join(char if char.isprintable() else " " for char in text[: _MOST_CHARS + 1])
        return " ".join(text[:_MOST_CHARS].split()) + ("..." if len(text) > _MOST_CHARS else "")

    fix = result.fix and clean(result.fix)
    return CheckResult(clean(result.name), result.status, clean(result.detail), fix)
