"""How an instance's ranks share the model, and the instance's role."""

from typing import Literal

import msgspec


class Layout(msgspec.Struct, frozen=True):
    """`tp` ranks share each layer, in `pp` stages. Rank `r` is in stage `r // tp`."""

    tp: int = 1
    pp: int = 1
    dp: int = 1  # groups of ranks that attend for their own requests, and share the experts
    expert_parallel: bool = False  # a rank holds whole experts, instead of columns of them all

    @property
    def size(self) -> int:
        return self.tp * self.pp

    def __str__(self) -> str:
        return f"TP {self.tp} x PP {self.pp}"


Role = Literal["prefill", "decode", "both"]
