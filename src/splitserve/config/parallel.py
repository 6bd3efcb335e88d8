"""How an instance's ranks share the model, and the instance's role."""

from typing import Literal

import msgspec


class Layout(msgspec.Struct, frozen=True):
    """`pp` stages, each of `dp` groups, each of `tp` ranks. Ranks are numbered in that order."""

    tp: int = 1
    pp: int = 1
    dp: int = 1  # groups of ranks that attend for their own requests, and share the experts
    expert_parallel: bool = False  # a rank holds whole experts, instead of columns of them all

    @property
    def stage_size(self) -> int:
        return self.tp * self.dp

    @property
    def size(self) -> int:
        return self.stage_size * self.pp

    def __str__(self) -> str:
        groups = f" x DP {self.dp}" if self.dp > 1 else ""
        experts = " with expert parallelism" if self.expert_parallel else ""
        return f"TP {self.tp} x PP {self.pp}{groups}{experts}"


Role = Literal["prefill", "decode", "both"]
