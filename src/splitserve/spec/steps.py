"""The few sums over a step's chunks that decide how long it takes, and a log of them."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import msgspec

from splitserve.spec.geometry import Layout
from splitserve.spec.model import DType, ModelSource
from splitserve.spec.plan import Chunk

STEP_LOG_VARIABLE = "SPLITSERVE_STEP_LOG"
STEP_LOG_SUFFIX = ".steps.jsonl"
STEP_LOG_VERSION = 1
MAX_STEP_LOG_BYTES = 64 << 20

_COSTLY_FIELDS = (
    "num_layers", "hidden_size", "mlp_size", "gated_mlp", "num_heads", "num_kv_heads", "head_dim",
    "vocab_size",
)  # fmt: skip


class StepShape(NamedTuple):
    """A stream is a chunk of one token. A piece is any longer chunk: all or part of a prompt."""

    streams: int = 0
    stream_context: int = 0  # positions that the streams attend to, their own included
    prompt_tokens: int = 0  # in the pieces
    prompt_context: int = 0  # positions before the pieces, whose KV they read
    prompt_pairs: int = 0  # (token of a piece, position that it attends to)
    draws: int = 0

    @property
    def tokens(self) -> int:
        return self.streams + self.prompt_tokens


def step_shape(chunks: Iterable[Chunk]) -> StepShape:
    streams = stream_context = tokens = context = pairs = draws = 0
    for chunk in chunks:
        length = len(chunk.token_ids)
        if length == 1:
            streams += 1
            stream_context += chunk.start + 1
        else:
            tokens += length
            context += chunk.start
            pairs += length * chunk.start + length * (length + 1) // 2
        if chunk.draw is not None:
            draws += 1
    return StepShape(streams, stream_context, tokens, context, pairs, draws)


def decode_shape(streams: int, context: int) -> StepShape:
    """Of a step of streams that each attend to `context` positions."""
    return StepShape(streams, streams * context, draws=streams)


def prefill_shape(tokens: int, start: int = 0) -> StepShape:
    """Of a step that ends one prompt, whose first `start` positions are computed already."""
    return StepShape(0, 0, tokens, start, tokens * start + tokens * (tokens + 1) // 2, 1)


class Subject(msgspec.Struct, frozen=True, kw_only=True):
    """What was timed. Models of one shape cost the same, whatever their names and weights."""

    name: str
    sizes: dict[str, int]
    dtype: DType
    quantization: str | None

    @classmethod
    def of(cls, model: ModelSource, dtype: DType) -> "Subject":
        spec, packing = model.spec, model.spec.quantization
        return cls(
            name=model.name,
            sizes={name: int(getattr(spec, name)) for name in _COSTLY_FIELDS},
            dtype=dtype,
            quantization=f"{packing.method} in {packing.bits} bits" if packing else None,
        )


class StepLogHeader(msgspec.Struct, frozen=True, kw_only=True):
    """A step log's first line. Each line after it is a `LoggedStep`."""

    format: Literal["splitserve-steps"] = "splitserve-steps"
    version: int = STEP_LOG_VERSION
    subject: Subject
    instance: str
    layout: Layout
    device: Literal["cpu", "cuda"]
    backend: str


class LoggedStep(NamedTuple):
    began: float  # on the machine's monotonic clock
    seconds: float
    threads: int
    shape: StepShape
