"""Lengths and times, as people and spreadsheets spell them. A `ValueError` says what is wrong."""

import contextlib
import datetime
import math
import re
import reprlib
from collections.abc import Mapping

from splitserve.bench.traces.files import BadRowError
from splitserve.bench.workloads.requests import MAX_TOKENS

DAY_S = 86_400.0

_SPACERS = re.compile("(?<=\\d)[ _'\u2019\xa0\u202f](?=\\d{3}(?!\\d))")
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*")
_CLOCK = re.compile(
    r"(?P<date>.*?)[\s,T_]*(?<![\d:])(?P<hour>\d\d?):(?P<minute>[0-5]\d)"
    r"(:(?P<second>[0-6]\d([.,]\d+)?))?\s*((?P<half>[ap])\.?m\.?)?"
    r"\s*(z|utc|gmt)?\s*((?P<sign>[+-])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?(\s*utc)?",
    re.IGNORECASE,
)
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)", re.IGNORECASE)
_DATE_FORMS = ("%Y %m %d", "%Y%m%d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y")
_DAY_FIRST = ("%d %m %Y", "%d %m %y")
_MONTH_FIRST = ("%m %d %Y", "%m %d %y")


class LengthReader:
    """Learns from a file's unambiguous values whether its 4.000 is four or four thousand."""

    def __init__(self) -> None:
        self._groups_with: dict[str, bool] = {}

    def read(self, value: object, what: str) -> int:
        try:
            number = self._number(value)
        except (ValueError, OverflowError):
            number = math.nan
        if number is None:
            raise ValueError(f"the {what} length {value} is ambiguous; write only its digits")
        if not (0 <= number <= MAX_TOKENS and number == int(number)):
            raise ValueError(
                f"the {what} length is {reprlib.repr(value)}, "
                f"not a whole number from 0 to {MAX_TOKENS:,}"
            )
        return int(number)

    def _number(self, value: object) -> float | None:
        if not isinstance(value, str) or value.isdecimal():
            return read_number(value)
        if grouped := _GROUPED.fullmatch(value):
            mark = grouped[1]
            if grouped[2] or not value.endswith("000"):
                self._groups_with[mark] = True
            if mark not in self._groups_with:
                return None
            if self._groups_with[mark]:
                return float(value.replace(mark, ""))
        elif decimal := re.search(r"([.,])0+$", value):
            self._groups_with[decimal[1]] = False
        return read_number(value)


def read_number(value: object) -> float:
    """A lone comma is a decimal mark. With both marks, the last is."""
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        raise ValueError(value)
    if isinstance(value, str) and not value.isdecimal():
        text = _SPACERS.sub("", value)
        for mark in ".,":
            if text.count(mark) > 1 or text.find(mark) < max(text.rfind("."), text.rfind(",")):
                text = re.sub(rf"(?<=\d)\{mark}(?=\d{{3}}(?!\d))", "", text)
        return float(text.replace(",", "."))
    return float(value)


def read_time(value: object) -> tuple[str | None, float]:
    """A date as written, or "" for none, and the seconds into it. A bare number has None."""
    if isinstance(value, str) and ":" in value[:100]:
        if (clock := _CLOCK.fullmatch(value[:100].strip())) and int(clock["hour"]) < 24:
            return clock["date"], _seconds_of_day(clock)
        if re.fullmatch(r"\d\d?:\d\d[.,]\d+", value):
            raise ValueError(f"the time {value} has lost its hour; export it as hh:mm:ss.000")
    else:
        with contextlib.suppress(ValueError, OverflowError):
            if abs(number := read_number(value)) < 1e20:
                return None, number
    raise ValueError(
        f"the time is {reprlib.repr(value)}, not a number or a date such as 2024-05-31 18:17:03.9"
    )


def _seconds_of_day(clock: re.Match[str]) -> float:
    hour = int(clock["hour"])
    if clock["half"]:
        hour = hour % 12 + 12 * (clock["half"] in "pP")
    minutes = 60 * hour + int(clock["minute"])
    if clock["sign"]:
        zone_minutes = 60 * int(clock["zone_hour"]) + int(clock["zone_minute"] or 0)
        minutes -= zone_minutes if clock["sign"] == "+" else -zone_minutes
    return 60 * minutes + float((clock["second"] or "0").replace(",", "."))


def days_apart(first_lines: Mapping[str, int]) -> dict[str, int]:
    """Days from the first date to each, given the line on which each first appears.

    01/02/2024 may be either way round, so long as that makes no difference or the rest settle it.
    """
    readings, unread = [], []
    for forms in (_DAY_FIRST, _MONTH_FIRST):
        days = {date: _day(date, _DATE_FORMS + forms) for date in first_lines}
        known = {date: day for date, day in days.items() if day is not None}
        if len(known) < len(days):
            unread.append(next(date for date in days if date not in known))
        else:
            first = next(iter(known.values()))
            readings.append({date: day - first for date, day in known.items()})
    if not readings:
        date = max(unread, key=first_lines.__getitem__)
        raise BadRowError(first_lines[date], f"the date is {date!r}; write it as 2024-05-31")
    for date, line in first_lines.items():
        if readings[0][date] != readings[-1][date]:
            raise BadRowError(
                line, f"the day and month of {date} are ambiguous; write dates as 2024-05-31"
            )
    return readings[0]


def _day(date: str, forms: tuple[str, ...]) -> int | None:
    words = " ".join(re.findall(r"[^\W_]+", _WEEKDAY.sub("", date)))
    for form in forms:
        with contextlib.suppress(ValueError):
            return datetime.datetime.strptime(words, form).toordinal()
    return None
