"""The format of a step log."""

from typing import Literal, NamedTuple

import msgspec

from splitserve.config.model import DType, KVQuantization
from splitserve.config.parallel import Layout
from splitserve.models.identity import cost_sizes
from splitserve.models.spec import ModelSource
from splitserve.protocol.step_shape import StepShape

STEP_LOG_VARIABLE = "SPLITSERVE_STEP_LOG"
STEP_LOG_SUFFIX = ".steps.jsonl"
STEP_LOG_VERSION = 2
LOGGED_SHAPE_FIELDS = 6  # the format has no `other_tokens`
MAX_STEP_LOG_BYTES = 64 << 20


class ProfiledModel(msgspec.Struct, frozen=True, kw_only=True):
    """What was timed. Models of one shape cost the same, whatever their names and weights."""

    name: str
    sizes: dict[str, int]
    dtype: DType
    quantization: str | None
    kv_quantization: KVQuantization | None = None  # version 1 has none

    @classmethod
    def of(cls, model: ModelSource, dtype: DType) -> "ProfiledModel":
        spec, packing = model.spec, model.spec.quantization
        in_blocks = spec.block_quantization.name if spec.block_quantization else None
        return cls(
            name=model.name,
            sizes=cost_sizes(spec),
            dtype=dtype,
            quantization=f"{packing.method} in {packing.bits} bits" if packing else in_blocks,
            kv_quantization=spec.kv_quantization,
        )


class StepLogHeader(msgspec.Struct, frozen=True, kw_only=True):
    """A step log's first line. Each line after it is a `LoggedStep`."""

    format: Literal["splitserve-steps"] = "splitserve-steps"
    version: int = STEP_LOG_VERSION
    subject: ProfiledModel
    instance: str
    layout: Layout
    device: Literal["cpu", "cuda"]
    backend: str


class LoggedStep(NamedTuple):
    began: float  # on the machine's monotonic clock
    seconds: float
    threads: int
    shape: StepShape
