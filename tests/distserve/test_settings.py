"""Each of DistServe's settings reaches the instances, or is refused by name."""

import argparse

import pytest

from distserve import SamplingParams
from distserve.config import (
    CacheConfig,
    ContextStageSchedConfig,
    DecodingStageSchedConfig,
    ModelConfig,
    ParallelConfig,
    engine_config,
)
from distserve.engine import add_engine_cli_args, configs_from_args
from splitserve.config.parallel import Layout
from splitserve.models.loader.source import find_model
from splitserve.runtime.resolve_config import resolve_config
from tests.distserve.configs import configs


def from_flags(model, flags=""):
    parser = argparse.ArgumentParser()
    add_engine_cli_args(parser)
    return engine_config(*configs_from_args(parser.parse_args(["--model", model, *flags.split()])))


def test_each_stages_flags_reach_its_own_instance(tiny_llama):
    config = from_flags(
        tiny_llama,
        "--context-tensor-parallel-size 2 --context-pipeline-parallel-size 3 "
        "--decoding-tensor-parallel-size 4 --decoding-pipeline-parallel-size 5 "
        "--context-max-batch-size 6 --context-max-tokens-per-batch 70 "
        "--decoding-max-batch-size 800 --decoding-max-tokens-per-batch 900",
    )
    prefill, decode = resolve_config(config, find_model(tiny_llama), config.instance_roles())
    assert (prefill.layout, decode.layout) == (Layout(2, 3), Layout(4, 5))
    assert (prefill.scheduler.max_num_seqs, prefill.scheduler.max_num_batched_tokens) == (6, 70)
    assert (decode.scheduler.max_num_seqs, decode.scheduler.max_num_batched_tokens) == (800, 800)
    assert (prefill.scheduler.max_context_tokens, decode.scheduler.max_context_tokens) == (
        None,
        900,
    )


def test_the_model_and_cache_flags_reach_the_engine():
    config = from_flags(
        "some/model",
        "--tokenizer other/model --trust-remote-code --seed 7 --use-dummy-weights "
        "--block-size 8 --gpu-memory-utilization 0.5 --swap-space 3",
    )
    assert (config.tokenizer, config.trust_remote_code, config.seed) == ("other/model", True, 7)
    assert (config.load_format, config.dtype, config.mode) == ("dummy", "float16", "split")
    assert (config.block_size, config.gpu_memory_utilization, config.swap_space) == (8, 0.5, 3)
    assert config.launcher == "local"


@pytest.mark.parametrize(("blocks", "limit"), [(10, 80), (10_000, 2048)])
def test_the_length_limit_is_the_lesser_of_the_models_and_the_blocks(tiny_llama, blocks, limit):
    config = engine_config(**configs(tiny_llama, cache_config=CacheConfig(8, blocks)))
    assert [
        each.max_model_len
        for each in resolve_config(config, find_model(tiny_llama), config.instance_roles())
    ] == [limit] * 2


def test_positional_arguments_come_in_distserves_order():
    assert ModelConfig("m", "t", "auto", True, "fp32", 5, False) == ModelConfig(
        model="m", tokenizer="t", trust_remote_code=True, dtype="fp32", seed=5
    )
    assert ParallelConfig(2, 0, 3, 0).options("decode") == {"decode_tp": 2, "decode_pp": 3}
    assert CacheConfig(8, 4, 0.5, 2).options()["swap_space"] == 2
    params = SamplingParams(1, None, 0.1, 0.2, 0.3, 0.4, 5, False, "x", True, 6).translated()
    assert (params.presence_penalty, params.frequency_penalty) == (0.1, 0.2)
    assert (params.temperature, params.top_p, params.top_k) == (0.3, 0.4, 5)
    assert (params.stop, params.ignore_eos, params.max_tokens) == (("x",), True, 6)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: SamplingParams(use_beam_search=True, best_of=4, temperature=0), "use_beam_search"),
        (lambda: SamplingParams(n=2), "^n = 2"),
        (lambda: SamplingParams(best_of=2), "best_of"),
        (lambda: SamplingParams(logprobs=0), "logprobs"),
        (lambda: SamplingParams(top_p=2), "top_p"),
        (lambda: ModelConfig("m", None, tokenizer_mode="slow"), "tokenizer_mode"),
        (lambda: ModelConfig("m", None, dtype="int8"), "dtype = 'int8'"),
        (lambda: ParallelConfig(2, 1), "tensor_parallel_rank"),
        (lambda: ParallelConfig(pipeline_parallel_size=0), "pipeline_parallel_size"),
        (lambda: CacheConfig(16, 0), "max_num_blocks_per_req"),
        (lambda: CacheConfig(16, 8, cpu_swap_space=-1), "cpu_swap_space"),
        (lambda: ContextStageSchedConfig("srpt", 1, 1), "policy = 'srpt'"),
        (lambda: DecodingStageSchedConfig("mlfq", 1, 1), "policy = 'mlfq'"),
        (lambda: DecodingStageSchedConfig("fcfs", "4", 1), "max_batch_size"),
        (lambda: DecodingStageSchedConfig("fcfs", 1, 1, None, 0.5), "waiting_block_prop"),
    ],
)
def test_a_setting_that_cannot_take_effect_is_refused_by_name(make, name):
    with pytest.raises(ValueError, match=name):
        make()


def test_a_setting_changed_after_construction_is_checked_too():
    arguments = configs("some/model")
    arguments["decoding_sched_config"].policy = "srpt"
    with pytest.raises(ValueError, match="policy = 'srpt'"):
        engine_config(**arguments)
