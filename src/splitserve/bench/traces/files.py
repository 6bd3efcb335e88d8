"""The records of a trace file, CSV or JSON, each with its line. Files are read as a stream."""

import contextlib
import csv
import functools
import gzip
import io
import itertools
import json
import os
import re
import zlib
from collections.abc import Iterator
from typing import Any, TextIO

from splitserve.errors import ConfigError

MAX_FILE_CHARS = 1 << 31
MAX_RECORD_CHARS = 1 << 24
MAX_LINES_ABOVE_HEADER = 100

# By the names that `column_of` gives.
TraceRecord = dict[str, Any]
TIME_UNITS_S = {"days": 86_400.0, "time_s": 1.0, "time_ms": 1e-3, "time_us": 1e-6, "time_ns": 1e-9}

_COUNT = "(tokens?|len|lengths?|size|count)*"
_TIME = "(timestamp|ts|time|datetime|(arrival|start)(time|timestamp)?|arrivedat|createdat)"
_COLUMNS = {
    "prompt": f"(num|n)?(prompt|input|context|prefill){_COUNT}|requesttokens|isl",
    "output": f"(num|n)?(output|generated|completion|decode|response){_COUNT}|osl",
    "time": f"{_TIME}(utc)?",
    "time_s": f"{_TIME}(s|secs?|seconds)",
    "time_ms": f"{_TIME}(ms|millis|milliseconds)",
    "time_us": f"{_TIME}(us|micros|microseconds)",
    "time_ns": f"{_TIME}(ns|nanos|nanoseconds)",
    "days": f"{_TIME}days",
    "date": "date",
    "prefix": "hashids",
    "turns": "conversations?|messages",
}
_SEPARATORS = ",;\t| "
_BETWEEN_OBJECTS = re.compile(r"(?:[\s,\x1a]|(?:#|//|```)[^\n]*\n|```\Z)*+")
_OBJECT_OR_ARRAY = re.compile(_BETWEEN_OBJECTS.pattern + r"(\{|\[\s*[{\]])")
_COMMENT = re.compile(r"//|```|#(?!#|[A-Z/0]+[!?]?$)")  # but not a spreadsheet's #REF! or ####
_SNIFF_CHARS = 8192  # enough to tell JSON from CSV
_READ_CHARS = 1 << 20


class BadRowError(Exception):
    """The reader adds the file's name."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


@functools.lru_cache(maxsize=1024)
def column_of(title: str) -> str | None:
    letters = re.sub(r"[\W_]", "", re.sub("[\xb5\u03bc]", "u", title.lower()))
    return next((name for name, form in _COLUMNS.items() if re.fullmatch(form, letters)), None)


@contextlib.contextmanager
def open_records(path: str) -> Iterator[tuple[bool, Iterator[tuple[int, TraceRecord]]]]:
    """Whether the file is JSON, and its records. Reading errors become a `ConfigError`."""
    try:
        with contextlib.ExitStack() as stack:
            file: Any = stack.enter_context(open(os.path.expanduser(path), "rb"))
            if file.peek(2).startswith(b"\x1f\x8b"):
                file = stack.enter_context(gzip.open(file))
            head = file.peek(4)
            if head.startswith((b"PK\x03\x04", b"PAR1", b"\xd0\xcf\x11\xe0")):
                raise ConfigError(f"{path} is a spreadsheet, archive or Parquet; save it as CSV")
            # A Windows code page reads as UTF-8 too, since only its ASCII matters.
            with io.TextIOWrapper(file, json.detect_encoding(head), errors="replace") as text:
                start = text.read(_SNIFF_CHARS)
                if _OBJECT_OR_ARRAY.match(start):
                    yield True, _json_records(start, text)
                else:
                    yield False, _csv_records(_lines(start, text))
    except BadRowError as error:
        raise ConfigError(f"{path}, {error}") from None
    except (OSError, EOFError, zlib.error) as error:
        raise ConfigError(f"can't read {path}: {getattr(error, 'strerror', 0) or error}") from None


def _lines(start: str, rest: TextIO) -> Iterator[str]:
    later = iter(lambda: rest.readline(MAX_RECORD_CHARS), "")
    size = 0
    for number, line in enumerate(itertools.chain(io.StringIO(start + next(later, "")), later), 1):
        size += len(line)
        _check_sizes(number, len(line), size)
        yield line


def _check_sizes(line: int, record_chars: int, file_chars: int) -> None:
    if record_chars >= MAX_RECORD_CHARS:
        raise BadRowError(line, f"a record is over the limit of {MAX_RECORD_CHARS >> 20} MiB")
    if file_chars > MAX_FILE_CHARS:
        raise BadRowError(
            line, f"the file is over the limit of {MAX_FILE_CHARS >> 30} GiB; use --num-requests"
        )


def _csv_records(lines: Iterator[str]) -> Iterator[tuple[int, TraceRecord]]:
    above, separator, titles, rest = _find_header(lines)
    names = list(map(column_of, titles))
    columns = {name: position for position, name in enumerate(names) if name}
    # Beside `prompt_tokens`, a bare `prompt` is the text.
    for position, (name, title) in enumerate(zip(names, titles, strict=True)):
        if name and columns[name] != position and len(title) > len(titles[columns[name]]):
            columns[name] = position
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    reader = csv.reader(rest, delimiter=separator, skipinitialspace=separator != "\t")
    line = above + 1
    try:
        for row in reader:
            cells = [cell.strip(" \t\xa0\x1a") for cell in row]
            if any(cells) and cells != titles and not _COMMENT.match(cells[0]):
                if len(cells) <= max(columns.values()) or any(cells[len(titles) :]):
                    raise BadRowError(line, f"expected {len(titles)} values, found {len(cells)}")
                yield line, {name: cells[position] for name, position in columns.items()}
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise BadRowError(line, str(error)) from None


def _find_header(lines: Iterator[str]) -> tuple[int, str, list[str], Iterator[str]]:
    """How many lines come before the data, the separator, the titles, and the data."""
    opening = list(itertools.islice(lines, MAX_LINES_ABOVE_HEADER + 1))
    splits = [
        (number, separator, [cell.strip() for cell in cells])
        for number, line in enumerate(opening)
        for separator in _SEPARATORS
        for cells in csv.reader([line[:10_000].strip("\n")], delimiter=separator)
    ]
    # A title may well say "prompt and output lengths", so spaces are the last resort.
    for number, separator, cells in sorted(splits, key=lambda split: split[1] == " "):
        cells = [cell for cell in cells if cell] if separator == " " else cells
        is_comment = separator == " " and cells[:1] == ["#"]
        if {"prompt", "output"} <= set(map(column_of, cells)) and not is_comment:
            return number + 1, separator, cells, itertools.chain(opening[number + 1 :], lines)
    first = next((number for number, line in enumerate(opening) if line.strip()), None)
    if first is None:
        return 0, ",", ["prompt", "output"], iter(())
    for number, separator, cells in splits:
        if number == first and len(cells) == 2 and all(map(str.isdecimal, cells)):
            return 0, separator, ["prompt", "output"], itertools.chain(opening, lines)
    raise BadRowError(
        first + 1,
        "no header names the lengths; use one such as timestamp,prompt_tokens,output_tokens",
    )


def _json_records(buffer: str, text: TextIO) -> Iterator[tuple[int, TraceRecord]]:
    """Objects a line each, in an array, or simply one after another."""
    decode = json.JSONDecoder(strict=False).raw_decode
    position, line, size, open_arrays = 0, 1, len(buffer), 0
    while True:
        start = _BETWEEN_OBJECTS.match(buffer, position).end()  # type: ignore[union-attr]
        line, position = line + buffer.count("\n", position, start), start
        if bracket := {"[": 1, "]": -1}.get(buffer[position : position + 1]):
            open_arrays, position = open_arrays + bracket, position + 1
            continue
        try:
            value, end = decode(buffer, position)
        except json.JSONDecodeError as error:
            if len(buffer) - position < MAX_RECORD_CHARS and (more := text.read(_READ_CHARS)):
                buffer, position, size = buffer[position:] + more, 0, size + len(more)
                _check_sizes(line, 0, size)
                continue
            if position < len(buffer):
                is_cut = error.pos > len(buffer) - 16 or error.msg.startswith("Unterminated")
                _check_sizes(line, len(buffer) - position if is_cut else 0, size)
                raise BadRowError(line, f"this record is not valid JSON ({error.msg})") from None
            if open_arrays:
                raise BadRowError(line, "the brackets do not match; is the file cut?") from None
            return
        except (RecursionError, ValueError):
            raise BadRowError(line, "this record nests too deep, or has a huge number") from None
        if not isinstance(value, dict):
            raise BadRowError(line, "expected a JSON object")
        # Of two keys for one column the longer wins, as in a CSV header.
        yield line, {name: value[k] for k in sorted(value, key=len) if (name := column_of(k))}
        line, position = line + buffer.count("\n", position, end), end
