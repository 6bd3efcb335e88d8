"""A trace file as a workload. Its format is told from its contents, never from its name."""

import contextlib
import itertools
import json
import os
import reprlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from splitserve.bench.traces.blocks import HashedPrompt, block_tokens, time_unit_s
from splitserve.bench.traces.files import TIME_UNITS_S, BadRowError, TraceRecord, open_records
from splitserve.bench.traces.values import DAY_S, LengthReader, days_apart, read_time
from splitserve.bench.workloads.requests import MAX_REQUESTS, Workload, WorkloadRequest
from splitserve.errors import ConfigError

_TIME_COLUMNS = (*TIME_UNITS_S, "time")
_USER_ROLES = ("human", "user")
_ASSISTANT_ROLES = ("gpt", "assistant", "chatgpt", "bing", "bard", "model")
# A number this large is a Unix timestamp, and its magnitude gives its unit.
_EPOCH_UNITS_S = ((1e18, 1e-9), (1e15, 1e-6), (1e12, 1e-3), (1e9, 1.0))


class Trace(NamedTuple):
    workload: Workload
    is_timed: bool  # if not, every arrival is at 0
    empty_lines: list[int]  # of the records left out for having no prompt or no output


class _Row(NamedTuple):
    line: int
    date: str | None
    time: float | None
    prompt_tokens: int
    output_tokens: int
    prefix_ids: tuple[int, ...]


def estimate_tokens(text: str) -> int:
    return (len(text.encode(errors="replace")) + 3) // 4


def read_trace(
    path: str, limit: int | None = None, count_tokens: Callable[[str], int] = estimate_tokens
) -> Trace:
    """The earliest `limit` requests. If the file's first are in order, no more of it is read."""
    with open_records(path) as (is_json, records):
        reader = _RowReader(is_json, count_tokens)
        unread = reader.rows(records)
        rows = list(itertools.islice(unread, limit))
        block = _block_tokens(rows)
        times = reader.arrivals_s(rows, block)
        if limit and any(earlier > later for earlier, later in itertools.pairwise(times)):
            rows += unread
            block = _block_tokens(rows)
            times = reader.arrivals_s(rows, block)
    if not rows:
        raise ConfigError(f"{path} holds no request with both a prompt and an output")
    order = sorted(range(len(rows)), key=times.__getitem__)[:limit]
    requests = [
        WorkloadRequest(
            index,
            round(times[position] - times[order[0]], 9),  # any finer, and a rate could overflow
            (row := rows[position]).prompt_tokens,
            row.output_tokens,
            row.prefix_ids,
            block if row.prefix_ids else 0,
        )
        for index, position in enumerate(order)
    ]
    name = os.path.basename(path).encode(errors="replace").decode()
    workload = Workload(name, (), None).with_requests(requests)
    return Trace(workload, rows[0].time is not None, reader.empty_lines)


class _RowReader:
    def __init__(self, is_json: bool, count_tokens: Callable[[str], int]) -> None:
        self.empty_lines: list[int] = []
        self._is_mooncake = is_json
        self._count_tokens = count_tokens
        self._lengths = LengthReader()
        self._time_column: str | None = None

    def rows(self, records: Iterator[tuple[int, TraceRecord]]) -> Iterator[_Row]:
        for count, (line, record) in enumerate(records):
            if count == MAX_REQUESTS:
                problem = f"over the limit of {MAX_REQUESTS:,} requests; use --num-requests"
                raise BadRowError(line, problem)
            try:
                row = self._row(line, record)
            except ValueError as error:
                raise BadRowError(line, str(error)) from None
            if row.prompt_tokens and row.output_tokens:
                yield row
            else:
                self.empty_lines.append(line)

    def arrivals_s(self, rows: list[_Row], block: int) -> list[float]:
        for row in rows:
            if _time_kind(row) != _time_kind(rows[0]):
                problem = f"has {_time_kind(row)}, but line {rows[0].line} has"
                raise BadRowError(row.line, f"{problem} {_time_kind(rows[0])}")
        times = [row.time or 0.0 for row in rows]
        if not rows or rows[0].date is None:
            start = min(times, default=0.0)
            if self._time_column == "time" and not self._is_mooncake and _may_be_days(times):
                raise BadRowError(
                    rows[0].line,
                    f"the time {times[0]} may be seconds, or a spreadsheet's date; "
                    "name the column time_s or time_days",
                )
            unit_s = self._unit_s(times, block, rows[0].line) if rows else 1.0
            return [(time - start) * unit_s for time in times]
        if not rows[0].date:
            return _past_midnight(times)
        first_lines: dict[str, int] = {}
        for row in rows:
            first_lines.setdefault(row.date or "", row.line)
        days = days_apart(first_lines)
        return [days[row.date or ""] * DAY_S + time for row, time in zip(rows, times, strict=True)]

    def _unit_s(self, times: list[float], block: int, line: int) -> float:
        if self._time_column in TIME_UNITS_S:
            return TIME_UNITS_S[self._time_column]
        earliest = min(times)
        if unit_s := next((unit for least, unit in _EPOCH_UNITS_S if earliest >= least), None):
            return unit_s
        if block:
            return time_unit_s(times, block, line)
        return 1e-3 if self._is_mooncake else 1.0

    def _row(self, line: int, record: TraceRecord) -> _Row:
        if "turns" in record and not {"prompt", "output"} <= record.keys():
            prompt, output = map(self._count_tokens, _first_exchange(record["turns"]))
        elif "prompt" in record and "output" in record:
            prompt = self._lengths.read(record["prompt"], "prompt")
            output = self._lengths.read(record["output"], "output")
        else:
            raise ValueError("expected input_length and output_length, or conversations")
        date = time = None
        if column := next((name for name in _TIME_COLUMNS if name in record), None):
            self._time_column = column
            date, time = read_time(record[column])
            date = str(record.get("date", "")) if date == "" else date
        elif ":" in str(record.get("date")):
            date, time = read_time(record["date"])
        self._is_mooncake |= "prefix" in record
        return _Row(line, date, time, prompt, output, _prefix_ids(record.get("prefix")))


def _block_tokens(rows: list[_Row]) -> int:
    named = (row for row in rows if row.prefix_ids)
    return block_tokens([HashedPrompt(r.line, r.prompt_tokens, len(r.prefix_ids)) for r in named])


def _time_kind(row: _Row) -> str:
    if row.date is None:
        return "no time" if row.time is None else "a number for its time"
    return "a date and a time" if row.date else "a time without a date"


def _may_be_days(times: list[float]) -> bool:
    """A spreadsheet keeps a date as days since 1900."""
    return bool(times) and 43_000 < min(times) < max(times) < min(times) + 366 < 55_000


def _past_midnight(times: list[float]) -> list[float]:
    """Times of day, each on the day that puts it nearest to the one before."""
    return list(
        itertools.accumulate(times, lambda last, time: time + DAY_S * round((last - time) / DAY_S))
    )


def _prefix_ids(value: Any) -> tuple[int, ...]:
    if not value:
        return ()
    with contextlib.suppress(ValueError, TypeError, OverflowError, RecursionError):
        ids = json.loads(value) if isinstance(value, str) else value  # a list in a CSV cell
        if isinstance(ids, list) and all(float(each).is_integer() for each in ids):
            return tuple(map(int, ids))
    raise ValueError(f"hash_ids is {reprlib.repr(value)}, not a list of whole numbers")


def _first_exchange(turns: Any) -> tuple[str, str]:
    """All that comes before the first answer to a user, and that answer. Empty if there is none."""
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise ValueError("a conversation is a list of objects with `from` and `value`")
    before: list[str] = []
    is_asked = False
    for turn in turns:
        fields = {key.lower(): value for key, value in turn.items()}
        speaker = str(fields.get("from", fields.get("role"))).lower()
        text = fields.get("value", fields.get("content")) or ""
        if not isinstance(text, str):
            raise ValueError(f"a turn's text is {reprlib.repr(text)}, not a string")
        if is_asked and speaker in _ASSISTANT_ROLES:
            return "\n".join(before), text
        before.append(text)
        is_asked |= speaker in _USER_ROLES
    return "", ""
