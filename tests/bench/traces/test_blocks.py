"""Traces with Mooncake's keys, but another block size or time unit."""

import json

import pytest

from splitserve.bench.traces.reader import read_trace
from splitserve.bench.workloads.prompts import prompt_token_ids
from splitserve.errors import ConfigError
from splitserve.planning.simulator.traffic import shared_tokens

LENGTHS = (5210, 3305, 9000, 777)


@pytest.fixture
def read(tmp_path):
    def read(records, limit=None):
        (tmp_path / "trace").write_text("".join(json.dumps(each) + "\n" for each in records))
        return read_trace(str(tmp_path / "trace"), limit).workload

    return read


def records(block, times=(0, 1000, 2000, 3000), key="timestamp", partial=True):
    """Every prompt opens with the same three blocks."""
    for row, (time, length) in enumerate(zip(times, LENGTHS, strict=True)):
        count = -(-length // block) if partial else length // block
        ids = [place if place < 3 else 10_000 * row + place for place in range(count)]
        yield {key: time, "input_length": length, "output_length": 9, "hash_ids": ids}


@pytest.mark.parametrize("limit", [None, 2])
def test_a_bailian_trace_has_its_own_rate_and_shared_prefixes(read, limit):
    theirs = {"chat_id": 159, "parent_chat_id": -1, "type": "text", "turn": 1}
    workload = read(
        [theirs | each for each in records(16, (61.114, 61.614, 62.114, 62.614))], limit
    )
    first, second, *_ = workload.requests
    assert workload.rate == pytest.approx(2)
    assert shared_tokens(workload.requests, True)[:2] == [0, 48]
    ours, other = prompt_token_ids(first, 0), prompt_token_ids(second, 0)
    assert (len(ours), len(other)) == LENGTHS[:2]
    assert next(place for place in range(len(other)) if ours[place] != other[place]) == 48


@pytest.mark.parametrize(
    ("block", "partial"),
    [*((n, p) for n in (1, 16, 48, 64, 256, 512) for p in (True, False)), (1024, True)],
)
def test_the_count_of_ids_tells_the_block_size(read, block, partial):
    requests = read(records(block, partial=partial)).requests
    assert {each.prefix_span_tokens for each in requests} == {block}


@pytest.mark.parametrize("block", [16, 512])
def test_one_odd_line_changes_no_block_size(read, block):
    *usual, odd = records(block)
    assert read([*usual, odd | {"input_length": 20}]).requests[0].prefix_span_tokens == block


def test_ids_that_match_no_block_size_are_refused(read):
    with pytest.raises(ConfigError, match="line 1: 100 hash_ids for 5,210 tokens, and no block"):
        read(each | {"hash_ids": list(range(100))} for each in records(16))


@pytest.mark.parametrize(
    ("block", "key", "gap", "gap_s"),
    [
        (16, "timestamp", 2, 2),
        (16, "timestamp", 120.5, 120.5),
        (16, "timestamp", 250, 0.25),
        (16, "timestamp_ms", 2.5, 0.0025),
        (16, "timestamp_s", 30, 30),
        (64, "timestamp", 2, 0.002),
        (512, "timestamp", 2, 0.002),
        (512, "timestamp", 250.5, 0.2505),
        (512, "timestamp", 0.25, 0.25),
    ],
)
def test_the_time_unit(read, block, key, gap, gap_s):
    workload = read(records(block, [gap * step for step in range(4)], key))
    assert workload.requests[1].arrival_s == pytest.approx(gap_s)


@pytest.mark.parametrize(("block", "gap"), [(16, 30), (512, 2.5)])
def test_times_that_may_be_in_either_unit_are_refused(read, block, gap):
    with pytest.raises(ConfigError, match=r"line 1: .* name the time timestamp_s or timestamp_ms"):
        read(records(block, [gap * step for step in range(4)]))
