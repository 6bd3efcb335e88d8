"""The extension built from `csrc/`, whose headers say what each part does."""

import enum
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splitserve.spec.plan import Chunk, Draw

class DType(enum.Enum):
    bfloat16 = ...
    float16 = ...
    float32 = ...

class Activation(enum.Enum):
    silu = ...
    gelu = ...
    gelu_tanh = ...
    relu = ...

class ThreadPool:
    threads: int
    def __init__(self, threads: int) -> None: ...

class Limits:
    def __init__(
        self,
        *,
        vocab_size: int,
        positions: int,
        step_tokens: int,
        step_chunks: int,
        blocks: int,
        block_size: int,
    ) -> None: ...

class Matrix:
    @property
    def outputs(self) -> int: ...

class Buffer:
    @property
    def width(self) -> int: ...
    @property
    def per_draw(self) -> bool: ...

class OperandBuffer(Buffer): ...

class RowBuffer(Buffer):
    def array(self) -> NDArray[np.float32]:
        """A view of every row that the buffer has room for."""

class Program:
    def __init__(self, isa: str, dtype: DType, limits: Limits, pool: ThreadPool) -> None: ...
    def pack(
        self, parts: Sequence[tuple[NDArray[Any], DType, NDArray[np.float32] | None]], gated: bool
    ) -> Matrix:
        """Each part is its weights as unsigned integers, their real type, and a bias."""

    def rows(self, width: int, per_draw: bool) -> RowBuffer: ...
    def operands(self, width: int, per_draw: bool) -> OperandBuffer: ...
    def embed(
        self, tokens: Matrix, first_token: int, positions: Matrix | None, output: RowBuffer
    ) -> None: ...
    def find_rotations(self, frequencies: Sequence[float], output: RowBuffer) -> None: ...
    def normalise(
        self,
        input: RowBuffer,
        weight: Sequence[float],
        bias: Sequence[float],
        epsilon: float,
        centre: bool,
        output: OperandBuffer,
    ) -> None: ...
    def project(
        self, input: OperandBuffer, weights: Matrix, add: bool, output: RowBuffer
    ) -> None: ...
    def activate(
        self, input: OperandBuffer, weights: Matrix, activation: Activation, output: OperandBuffer
    ) -> None: ...
    def attend(
        self,
        projected: RowBuffer,
        rotations: RowBuffer | None,
        output: OperandBuffer,
        kv: NDArray[np.uint8],
        layer: int,
        heads: int,
        head_dim: int,
        group_size: int,
        group_offset: int,
        scale: float,
    ) -> None: ...
    def select_drawn(self, input: RowBuffer, output: RowBuffer) -> None: ...
    def call(self, buffer: RowBuffer, callback: Callable[[int], None]) -> None: ...
    def run(self, chunks: Iterable[Chunk]) -> tuple[int, int]:
        """Replay the ops, and return the numbers of tokens and of draws."""

class Probe:
    def __init__(self, isa: str, dtype: DType, size_bytes: int, pool: ThreadPool) -> None: ...
    def read_bytes_per_s(self, streams: int, prefetch_bytes: int) -> float: ...
    def flops_per_s(self) -> float: ...

def available_isas() -> list[str]: ...
def sample(
    isa: str, pool: ThreadPool, logits: NDArray[np.float32], draws: Iterable[Draw]
) -> list[int]: ...
