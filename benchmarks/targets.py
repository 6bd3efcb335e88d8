"""Figures beside their targets, for the programs that fail on a miss."""

import sys
from collections.abc import Iterable
from typing import NamedTuple, NoReturn


class TargetCheck(NamedTuple):
    name: str
    figure: str
    target: str
    is_met: bool


def missed(checks: Iterable[TargetCheck]) -> list[str]:
    return [check.name for check in checks if not check.is_met]


def conclude(checks: list[TargetCheck]) -> NoReturn:
    width = max(len(check.name) for check in checks)
    for name, figure, target, is_met in checks:
        print(f"{'met ' if is_met else 'MISS'}  {name:{width}}  {figure}; target: {target}")
    sys.exit(f"missed: {'; '.join(names)}" if (names := missed(checks)) else 0)
