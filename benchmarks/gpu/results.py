"""What stages measure, as a table and as JSON lines."""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

FORMAT_VERSION = 1

Outcome = Literal["passed", "skipped", "failed", "timed out", "interrupted", "not run"]


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    unit: str = ""
    at_least: float | None = None
    at_most: float | None = None
    is_check: bool = False  # it is about being right, so a miss fails the run
    note: str = ""

    @property
    def is_met(self) -> bool | None:
        """None if it has no target. NaN meets none."""
        if self.at_least is not None:
            return self.value >= self.at_least
        return None if self.at_most is None else self.value <= self.at_most

    def cells(self) -> tuple[str, ...]:
        """Its name, value, target, verdict and note."""
        bounds = ((">=", self.at_least), ("<=", self.at_most))
        target = "".join(f"{sign} {bound:g}" for sign, bound in bounds if bound is not None)
        verdicts = {None: "", True: "met", False: "FAILED" if self.is_check else "missed"}
        value = f"{self.value:.4g} {self.unit}".rstrip()
        return self.name, value, target, verdicts[self.is_met], self.note


@dataclass(frozen=True)
class StageResult:
    stage: str
    outcome: Outcome
    seconds: float = 0.0
    reason: str = ""
    machine: str = ""
    figures: Sequence[Figure] = ()

    @property
    def is_ok(self) -> bool:
        return self.outcome in ("passed", "skipped")

    def json_line(self) -> str:
        record = {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        for fields, figure in zip(record["figures"], self.figures, strict=True):
            fields["is_met"] = figure.is_met
        # JSON has no NaN or infinity, so they become null.
        return json.dumps(json.loads(json.dumps(record), parse_constant=lambda _: None)) + "\n"


def table(results: Sequence[StageResult]) -> Iterator[str]:
    yield from dict.fromkeys(result.machine for result in results if result.machine)
    for result in results:
        reason = f": {result.reason}" if result.reason else ""
        yield f"{result.stage}: {result.outcome} ({result.seconds:.0f} s){reason}"
        rows = [figure.cells() for figure in result.figures]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            yield "  " + "  ".join(map(str.ljust, row, widths)).rstrip()
