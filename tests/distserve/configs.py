from distserve.config import (
    CacheConfig,
    ContextStageSchedConfig,
    DecodingStageSchedConfig,
    DisaggParallelConfig,
    ModelConfig,
    ParallelConfig,
)


def configs(model, **overrides):
    """The five keyword arguments of `OfflineLLM` and `AsyncLLM`."""
    return {
        "model_config": ModelConfig(model, None, dtype="fp32"),
        "disagg_parallel_config": DisaggParallelConfig(ParallelConfig(), ParallelConfig()),
        "cache_config": CacheConfig(16, 1024),
        "context_sched_config": ContextStageSchedConfig("fcfs", 4, 16384),
        "decoding_sched_config": DecodingStageSchedConfig("fcfs", 4, 16384),
    } | overrides
