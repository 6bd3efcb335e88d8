"""Where a command's log goes, as text or as one JSON object a line."""

import argparse
import datetime
import io
import json
import logging
import os
import select
import sys
import threading

from splitserve.cli.arguments.flags import FlagGroup

_log = logging.getLogger("splitserve")
_MOST_UNFINISHED_CHARS = 1 << 16
WRITE_TIMEOUT_S = 0.5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    log = FlagGroup(parser, "log")
    log.add(
        "--log-format",
        "json makes each line of the log one object",
        default="text",
        choices=("text", "json"),
    )
    log.add(
        "--log-requests",
        "a line for each HTTP request that ends; by default only with --log-format json",
        action=argparse.BooleanOptionalAction,
    )


def set_up(arguments: argparse.Namespace) -> None:
    is_json = getattr(arguments, "log_format", "text") == "json"
    wants_requests = getattr(arguments, "log_requests", None)
    handler = _NonBlockingHandler() if "log_format" in arguments else logging.StreamHandler()
    if is_json:
        handler.setFormatter(JsonFormatter())
        logging.getLogger().addHandler(handler)
        logging.captureWarnings(True)
        sys.stderr = _StderrToLog(handler)
    else:
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    for name in ("splitserve", "uvicorn"):
        logging.getLogger(name).addHandler(handler)
        logging.getLogger(name).propagate = False
    _log.setLevel(logging.INFO)
    if not (is_json if wants_requests is None else wants_requests):
        logging.getLogger("splitserve.requests").setLevel(logging.WARNING)


def report_failure(error: Exception) -> None:
    if isinstance(sys.stderr, _StderrToLog):
        _log.error("%s", error)
    else:
        print(f"splitserve: error: {error}", file=sys.stderr)


class JsonFormatter(logging.Formatter):
    """A record's `fields`, given through `extra`, become keys of their own."""

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.datetime.fromtimestamp(record.created, datetime.UTC)
        line = {
            "time": moment.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        # In ASCII, so that no character of anyone's text can end the line.
        return json.dumps(line, default=str)


class _NonBlockingHandler(logging.Handler):
    """Drops lines while nobody reads them, since a full pipe would freeze the whole server."""

    def __init__(self, descriptor: int = 2) -> None:
        super().__init__()
        self._descriptor = descriptor
        self._poller = select.poll()
        self._poller.register(descriptor, select.POLLOUT)
        self._unwritten = b""  # the end of a line that was begun
        self._dropped = 0

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if self._unwritten and not self._write(b"", timeout_s=0):
                self._dropped += 1
                return
            records = [record]
            if self._dropped:
                text = f"{self._dropped} lines were dropped, since nothing was reading this log"
                records.insert(
                    0, _log.makeRecord(_log.name, logging.WARNING, "", 0, text, (), None)
                )
                self._dropped = 0
            lines = "".join(f"{self.format(each)}\n" for each in records)
            self._write(lines.encode(errors="backslashreplace"), WRITE_TIMEOUT_S)
        except OSError:  # the reader has gone
            self._unwritten = b""
        except Exception:
            self.handleError(record)

    def _write(self, more: bytes, timeout_s: float) -> bool:
        self._unwritten += more
        while self._unwritten and self._poller.poll(1000 * timeout_s):
            # A pipe that polls as writable has room for this much.
            written = os.write(self._descriptor, self._unwritten[: select.PIPE_BUF])
            self._unwritten = self._unwritten[written:]
        return not self._unwritten


class _StderrToLog(io.TextIOBase):
    """Stands in for standard error, so that what libraries print there is JSON too."""

    def __init__(self, handler: logging.Handler) -> None:
        self._handler = handler
        self._unfinished = ""
        self._lock = threading.RLock()

    def fileno(self) -> int:
        return 2

    def write(self, text: str) -> int:
        with self._lock:
            *lines, self._unfinished = (self._unfinished + text).replace("\r", "\n").split("\n")
            if len(self._unfinished) > _MOST_UNFINISHED_CHARS:
                lines, self._unfinished = [*lines, self._unfinished], ""
        for line in filter(str.strip, lines):
            self._handler.handle(
                logging.LogRecord("stderr", logging.WARNING, "", 0, line, (), None)
            )
        return len(text)
