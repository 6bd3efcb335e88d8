"""Standard output, as plain text and tables or as JSON with a format version."""

import io
import sys
from collections.abc import Mapping, Sequence

import msgspec

FORMAT_VERSION = 1  # of every command's `--json`


def print_text(text: str) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may lack a character
    print(text, flush=True)


def print_json(fields: Mapping[str, object]) -> None:
    sys.stdout.flush()
    sys.stdout.buffer.write(json_line(fields))
    sys.stdout.buffer.flush()


def json_line(fields: Mapping[str, object]) -> bytes:
    """Values may be structs and dataclasses; infinity becomes null."""
    return msgspec.json.encode({"format_version": FORMAT_VERSION, **fields}) + b"\n"


def table(rows: Sequence[Sequence[str]], *, left: Sequence[int] = (0,)) -> str:
    """Plain aligned text, titles first. Columns other than those in `left` align right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if index in left else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    )


def milliseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{1e3 * seconds:,.1f}"


def figure(value: float) -> str:
    """Three significant digits, and never an exponent for a large value."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
