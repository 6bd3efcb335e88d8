"""A script in DistServe's interface: `python examples/distserve_script.py [MODEL]`."""

import sys

from distserve import OfflineLLM, SamplingParams
from distserve.config import (
    CacheConfig,
    ContextStageSchedConfig,
    DecodingStageSchedConfig,
    DisaggParallelConfig,
    ModelConfig,
    ParallelConfig,
)

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
prompts = ["The capital of France is", "Water boils at"]

llm = OfflineLLM(
    ModelConfig(model, tokenizer=None, dtype="fp32"),
    DisaggParallelConfig(
        context=ParallelConfig(tensor_parallel_size=2, pipeline_parallel_size=2),
        decoding=ParallelConfig(),
    ),
    CacheConfig(block_size=16, max_num_blocks_per_req=128),
    ContextStageSchedConfig("fcfs", max_batch_size=8, max_tokens_per_batch=2048),
    DecodingStageSchedConfig("fcfs", max_batch_size=32, max_tokens_per_batch=8192),
)
for steps in llm.generate(prompts, sampling_params=SamplingParams(temperature=0, max_tokens=16)):
    print(f"{steps[0].prompt!r} -> {''.join(step.new_token for step in steps)!r}")
