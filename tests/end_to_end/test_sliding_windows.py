"""Layers with a sliding window hold and hand off only the window, and give transformers' tokens."""

import pytest

from splitserve.config.engine import EngineConfig
from splitserve.models.footprint import kv_token_bytes
from splitserve.models.loader.source import find_model
from splitserve.models.sharding import shard_of
from splitserve.runtime.resolve_config import resolve_config
from testkit.checkpoints import make_model, random_prompt
from testkit.oracle import oracle
from tests.end_to_end.test_layouts import layouts
from tests.support.engine import Engine

WINDOW_BLOCKS = 128 // 16 + 1


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """Two full layers, and then four with a window: three cache groups."""
    sliding = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 2}
    return make_model(tmp_path_factory.mktemp("qwen2"), "qwen2", num_hidden_layers=6, **sliding)


def test_a_long_sequence_holds_and_hands_off_only_its_window(tmp_path):
    model = make_model(tmp_path, "mistral", sliding_window=128, max_position_embeddings=16384)
    prompt = random_prompt(4000, "window")
    with Engine(model, kv_cache_tokens=1024) as engine:  # less than the prompt, but enough
        assert engine.generate([prompt], 20) == [oracle(model).greedy(prompt, 20)]
        window_bytes = engine.clean_status().instances[-1].handoff_bytes
        engine.generate([random_prompt(16, "one block")], 2)
        block_bytes = engine.clean_status().instances[-1].handoff_bytes - window_bytes
        assert window_bytes == WINDOW_BLOCKS * block_bytes

        stream, seen = engine.submit(prompt, 4000), set()
        for count in range(100, 4000, 100):
            stream.wait_for_tokens(count)
            seen.add(engine.instance("decode").kv_blocks_in_use)
        assert stream.tokens[0].cached_tokens == 3984
        assert WINDOW_BLOCKS <= max(seen) <= WINDOW_BLOCKS + 1


@pytest.mark.parametrize(
    ("pairing", "transport"),
    [
        ("1x3 1x2", "shm"),
        pytest.param("1x2 2x1", "shm", marks=pytest.mark.heavy),
        pytest.param("2x1 1x4", "tcp", marks=pytest.mark.heavy),
    ],
)
def test_cache_groups_cross_unlike_layouts_and_outlast_preemption(hybrid, pairing, transport):
    prompts = [random_prompt(1 + 23 * n, "groups") for n in range(8)]
    options = {"kv_cache_tokens": 256, "swap_space": 0.0003, "max_num_batched_tokens": 24}
    with Engine(hybrid, transport=transport, **options | layouts(pairing)) as engine:
        assert engine.generate(prompts, 80) == [oracle(hybrid).greedy(p, 80) for p in prompts]
        status = engine.clean_status()
    assert (status.handoffs.completed, status.handoffs.failed) == (len(prompts), 0)
    assert status.instances[-1].preemptions > 0


def test_the_stages_of_a_pipeline_keep_to_the_swap_space_together(hybrid):
    config = EngineConfig(hybrid, mode="colocated", pipeline_parallel_size=3, swap_space=0.25)
    [instance] = resolve_config(config, model := find_model(hybrid), config.instance_roles())
    shards = [shard_of(model.spec, instance.layout, rank) for rank in range(3)]
    token_bytes = sum(kv_token_bytes(model.spec, instance.dtype, shard) for shard in shards)
    assert token_bytes == kv_token_bytes(model.spec, instance.dtype)  # as with no pipeline
    assert 0.24 < instance.cache.swap_blocks * 16 * token_bytes / 2**30 <= 0.25
