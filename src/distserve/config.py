"""DistServe's configs. Each checks itself, and gives the engine options that it stands for."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from splitserve.config.engine import OPTIONS, EngineConfig
from splitserve.errors import ConfigError
from splitserve.runtime.launchers.ray.cluster import has_running_cluster

Options = dict[str, Any]  # keyword arguments of `EngineConfig`

_OPTIONS = {option.name: option for option in OPTIONS}
_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}
_WAITING_BLOCK_SHARE = 0.05
# A decode step takes a token from each request of a full batch, or recomputes a preempted one.
_LEAST_DECODE_STEP_TOKENS = 512


@dataclass
class ModelConfig:
    model: str | os.PathLike[str]
    tokenizer: str | os.PathLike[str] | None = None
    tokenizer_mode: str = "auto"
    trust_remote_code: bool = False
    dtype: str = "fp16"
    seed: int = 1
    use_dummy_weights: bool = False

    def __post_init__(self) -> None:
        self.tokenizer = self.tokenizer or self.model
        self.options()

    def options(self) -> Options:
        _require(self, "tokenizer_mode", ["auto"])
        _require(self, "dtype", list(_DTYPES))
        _require(self, "use_dummy_weights", [False, True])
        return _renamed(self, trust_remote_code="trust_remote_code", seed="seed") | {
            "tokenizer": None if self.tokenizer == self.model else self.tokenizer,
            "dtype": _DTYPES[self.dtype],
            "load_format": "dummy" if self.use_dummy_weights else "auto",
        }


@dataclass
class ParallelConfig:
    tensor_parallel_size: int = 1
    tensor_parallel_rank: int = 0
    pipeline_parallel_size: int = 1
    pipeline_parallel_rank: int = 0

    def __post_init__(self) -> None:
        self.options("prefill")

    @property
    def world_size(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    def options(self, role: str) -> Options:
        # The engine starts every rank, and numbers them itself.
        _require(self, "tensor_parallel_rank", [0])
        _require(self, "pipeline_parallel_rank", [0])
        return _renamed(
            self, tensor_parallel_size=f"{role}_tp", pipeline_parallel_size=f"{role}_pp"
        )


@dataclass
class DisaggParallelConfig:
    context: ParallelConfig
    decoding: ParallelConfig

    def get_num_workers(self) -> int:
        return self.context.world_size + self.decoding.world_size

    def options(self) -> Options:
        return self.context.options("prefill") | self.decoding.options("decode")


@dataclass
class CacheConfig:
    block_size: int
    max_num_blocks_per_req: int
    gpu_memory_utilization: float = 0.9
    cpu_swap_space: float = 0  # GiB

    def __post_init__(self) -> None:
        self.options()

    def options(self) -> Options:
        return _renamed(
            self,
            block_size="block_size",
            max_num_blocks_per_req="max_request_blocks",
            gpu_memory_utilization="gpu_memory_utilization",
            cpu_swap_space="swap_space",
        )


@dataclass
class ContextStageSchedConfig:
    policy: str
    max_batch_size: int
    max_tokens_per_batch: int

    def __post_init__(self) -> None:
        self.options()

    def options(self) -> Options:
        _require(self, "policy", ["fcfs"])
        return _renamed(
            self,
            max_batch_size="prefill_max_num_seqs",
            max_tokens_per_batch="prefill_max_num_batched_tokens",
        )


@dataclass
class DecodingStageSchedConfig:
    policy: str
    max_batch_size: int
    max_tokens_per_batch: int  # context tokens
    model_name: str | None = None  # only a label
    waiting_block_prop_threshold: float = _WAITING_BLOCK_SHARE

    def __post_init__(self) -> None:
        self.options()

    def options(self) -> Options:
        _require(self, "policy", ["fcfs"])
        _require(self, "waiting_block_prop_threshold", [_WAITING_BLOCK_SHARE])
        options = _renamed(
            self,
            max_batch_size="decode_max_num_seqs",
            max_tokens_per_batch="decode_max_context_tokens",
        )
        step_tokens = max(self.max_batch_size or 0, _LEAST_DECODE_STEP_TOKENS)
        return options | {"decode_max_num_batched_tokens": step_tokens}


def engine_config(
    model_config: ModelConfig,
    disagg_parallel_config: DisaggParallelConfig,
    cache_config: CacheConfig,
    context_sched_config: ContextStageSchedConfig,
    decoding_sched_config: DecodingStageSchedConfig,
) -> EngineConfig:
    return EngineConfig(
        model_config.model,  # type: ignore[arg-type]
        mode="split",
        launcher="ray" if has_running_cluster() else "local",
        **model_config.options(),
        **disagg_parallel_config.options(),
        **cache_config.options(),
        **context_sched_config.options(),
        **decoding_sched_config.options(),
    )


def _renamed(config: object, **option_names: str) -> Options:
    """The config's fields under the engine's names. A refusal uses the caller's."""
    options = {}
    for field, name in option_names.items():
        options[name] = getattr(config, field)
        _OPTIONS[name].check(options[name], f"{type(config).__name__}.{field}")
    return options


def _require(config: object, field: str, supported: Collection[object]) -> None:
    if (value := getattr(config, field)) not in supported:
        choices = " or ".join(map(repr, supported))
        raise ConfigError(
            f"{type(config).__name__}.{field} = {value!r} is not supported; use {choices}"
        )
