"""DistServe's engine flags, with its defaults, and the configs that they fill."""

import argparse

from distserve import config

Configs = tuple[
    config.ModelConfig,
    config.DisaggParallelConfig,
    config.CacheConfig,
    config.ContextStageSchedConfig,
    config.DecodingStageSchedConfig,
]


def add_engine_cli_args(parser: argparse.ArgumentParser) -> None:
    def add(flag: str, default: int | float | str, meaning: str) -> None:
        metavar = {int: "N", float: "X", str: "NAME"}[type(default)]
        help = f"{meaning} (default: {default})"
        parser.add_argument(flag, type=type(default), default=default, metavar=metavar, help=help)

    parser.add_argument("--model", required=True, help="a Hugging Face name or a folder")
    parser.add_argument("--tokenizer", help="tokenizer name or folder; by default the model's")
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="let the tokenizer run its own code"
    )
    parser.add_argument(
        "--use-dummy-weights", action="store_true", help="random weights, from config.json alone"
    )
    add("--dtype", "fp16", "fp16, bf16 or fp32")
    add("--seed", 0, "makes sampling repeatable")
    add("--block-size", 16, "tokens in a KV block")
    add("--max-num-blocks-per-req", 256, "most KV blocks for one request")
    add("--gpu-memory-utilization", 0.9, "share of each GPU's memory to use")
    add("--swap-space", 16.0, "most GiB for preempted requests' KV")
    for stage, tokens, counted in (("context", 4096, "new"), ("decoding", 8192, "context")):
        add(f"--{stage}-tensor-parallel-size", 1, "ranks that share each layer")
        add(f"--{stage}-pipeline-parallel-size", 1, "stages that the layers are divided into")
        add(f"--{stage}-sched-policy", "fcfs", "only fcfs is supported")
        add(f"--{stage}-max-batch-size", 256, "most requests in a batch")
        add(f"--{stage}-max-tokens-per-batch", tokens, f"most {counted} tokens in a batch")


def configs_from_args(args: argparse.Namespace) -> Configs:
    def parallel(stage: str) -> config.ParallelConfig:
        return config.ParallelConfig(
            tensor_parallel_size=getattr(args, f"{stage}_tensor_parallel_size"),
            pipeline_parallel_size=getattr(args, f"{stage}_pipeline_parallel_size"),
        )

    def scheduling(stage: str) -> tuple[str, int, int]:
        return (
            getattr(args, f"{stage}_sched_policy"),
            getattr(args, f"{stage}_max_batch_size"),
            getattr(args, f"{stage}_max_tokens_per_batch"),
        )

    model = config.ModelConfig(
        args.model,
        args.tokenizer,
        trust_remote_code=args.trust_remote_code,
        dtype=getattr(args, "dtype", "fp16"),  # a parser made for DistServe lacks this flag
        seed=args.seed,
        use_dummy_weights=args.use_dummy_weights,
    )
    cache = config.CacheConfig(
        args.block_size, args.max_num_blocks_per_req, args.gpu_memory_utilization, args.swap_space
    )
    return (
        model,
        config.DisaggParallelConfig(parallel("context"), parallel("decoding")),
        cache,
        config.ContextStageSchedConfig(*scheduling("context")),
        config.DecodingStageSchedConfig(*scheduling("decoding")),
    )
