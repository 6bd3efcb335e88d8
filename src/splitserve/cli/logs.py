"""Where a command's log goes, as text or as one JSON object a line."""

import argparse
import datetime
import io
import json
import logging
import sys
import threading

_log = logging.getLogger("splitserve")
_MOST_UNFINISHED_CHARS = 1 << 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("log")
    group.add_argument(
        "--log-format",
        choices=("text", "json"),
        default="text",
        help="json makes each line of the log one object (default: %(default)s)",
    )
    group.add_argument(
        "--log-requests",
        action=argparse.BooleanOptionalAction,
        help="a line for each HTTP request that ends; by default only with --log-format json",
    )


def set_up(arguments: argparse.Namespace) -> None:
    is_json = getattr(arguments, "log_format", "text") == "json"
    wants_requests = getattr(arguments, "log_requests", None)
    handler = logging.StreamHandler()
    if is_json:
        handler.setFormatter(JsonFormatter())
        logging.getLogger().addHandler(handler)
        logging.captureWarnings(True)
        sys.stderr = _StrayLines(handler)
    else:
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    for name in ("splitserve", "uvicorn"):
        logging.getLogger(name).addHandler(handler)
        logging.getLogger(name).propagate = False
    _log.setLevel(logging.INFO)
    if not (is_json if wants_requests is None else wants_requests):
        logging.getLogger("splitserve.requests").setLevel(logging.WARNING)


def report_failure(error: Exception) -> None:
    if isinstance(sys.stderr, _StrayLines):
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


class _StrayLines(io.TextIOBase):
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
