"""How little the cache groups hold. That they are never wrong is the simulation's to show."""

import pytest

from splitserve.protocol.step import NULL_BLOCK
from tests.core.scheduler.test_scheduler import Bench, sizes

PROMPT = list(range(4000))


def bench_with(*windows, num_blocks=300, **limits):
    shape = {"block_size": 16, "max_num_batched_tokens": 256}
    return Bench(num_blocks=num_blocks, partitions=(windows,), **shape | limits)


def held(table):
    return len(table) - table.count(NULL_BLOCK)


def prefill(bench, sequence):
    """The most blocks that were in use meanwhile."""
    most = 0
    while not sequence.generated:
        plan = bench.planner.plan()
        most = max(most, bench.scheduler.kv.pool.in_use)
        bench.finish(plan)
    return most


def test_a_long_prompt_holds_its_window_and_a_step_and_then_only_its_window():
    bench = bench_with(128)
    sequence = bench.add(0, prompt=PROMPT, max_tokens=200)
    assert prefill(bench, sequence) == (128 + 256) // 16 + 2
    for _ in range(100):
        assert bench.scheduler.kv.pool.in_use == 128 // 16 + 1
        bench.step()


def test_a_full_group_keeps_everything_beside_one_with_a_window():
    bench = bench_with(None, 128)
    sequence = bench.add(0, prompt=PROMPT)
    prefill(bench, sequence)
    assert list(map(held, sequence.block_tables)) == [250, 9]


def test_windows_let_more_long_sequences_run_in_the_same_pool():
    bench = bench_with(128, max_num_batched_tokens=512)
    sequences = [bench.add(4000, max_tokens=200) for _ in range(10)]
    prefill(bench, sequences[-1])
    assert bench.scheduler.running == sequences
    assert bench.scheduler.counters.preemptions == 0


@pytest.mark.parametrize("windows", [(128,), (None, 128)])
@pytest.mark.parametrize("shared", [4000, 1600])
def test_released_blocks_still_give_prefix_hits(windows, shared):
    bench = bench_with(*windows, num_blocks=600)
    prefill(bench, bench.add(0, prompt=PROMPT))
    second = bench.add(0, prompt=PROMPT[:shared] + [1] * 20)
    assert sizes(bench.step())[-1] == (1, 20)
    assert second.cached_tokens == shared


def test_a_hit_needs_only_the_blocks_in_its_window_but_all_of_those():
    bench = bench_with(128, num_blocks=40)
    first = bench.add(0, prompt=PROMPT[:640], max_tokens=1)
    prefill(bench, first)
    bench.scheduler.remove(first)
    pool = bench.scheduler.kv.pool
    pool.release(pool.take(0, 20))  # evicts half of the prompt, which left the window first
    whole, half = (bench.add(0, prompt=[*PROMPT[:length], 1]) for length in (640, 320))
    assert list(map(bench.scheduler.kv.cached_tokens, (whole, half))) == [640, 0]
