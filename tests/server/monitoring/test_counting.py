"""The monitor over an engine whose status the test sets."""

import random
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec.structs import astuple

from splitserve.config.engine import EngineConfig
from splitserve.protocol.expert_load import ExpertLoad
from splitserve.protocol.request import Timeline
from splitserve.protocol.status import InstanceLoad, TierStats
from splitserve.runtime.router.status import TierTotals
from splitserve.server.monitoring.counter_deltas import MOST_REMEMBERED, REMEMBERED_S, CounterDeltas
from splitserve.server.monitoring.metrics import Metrics
from splitserve.server.monitoring.monitor import Monitor
from splitserve.server.monitoring.request_record import spans_of
from splitserve.server.monitoring.window import Quantiles, summarise
from tests.server.monitoring.parts import MARKUP, OBJECTIVES, Scrape, instance, record, status

PAGE = Path(__file__).parents[3] / "docs" / "monitoring.md"


def scraper(model_name="tiny"):
    engine = SimpleNamespace(config=EngineConfig("tiny"))
    monitor = Monitor(engine, model_name)

    async def scrape(*instances):
        engine.status = lambda: status(*instances)
        return Scrape((await monitor.metrics()).decode())

    return scrape


async def test_counters_add_up_through_restarts_silences_and_changes_of_role():
    scrape, rng = scraper(), random.Random(0)
    restarts = tokens = made = 0
    before = await scrape()
    for _ in range(60):
        role = rng.choice(["prefill", "decode", "both"])
        if rng.random() < 0.2:
            restarts, tokens = restarts + 1, 0
        if rng.random() < 0.2:
            now = await scrape(instance("a", role, state="failed", restarts=restarts))
        else:
            more = rng.randrange(50)
            tokens, made = tokens + more, made + more
            now = await scrape(instance("a", role, restarts=restarts, tokens_generated=tokens))
        assert not now.went_back_from(before)
        assert now.total("generation_tokens_total") == made
        assert now.total("instance_restarts_total") == restarts
        assert now.values("kv_cache_blocks") == now.values("kv_cache_blocks", role=role) == [100]
        before = now


async def test_a_new_run_with_the_same_pids_is_counted_from_nothing():
    scrape = scraper()
    await scrape(instance("decode-0", tokens_generated=90, handoff_failures={"lapsed": 2}))
    after = await scrape(instance("decode-0", tokens_generated=5, handoff_failures={"lapsed": 1}))
    assert after.total("generation_tokens_total") == 95
    assert after.total("handoff_failures_total", reason="lapsed") == 3


async def test_each_ranks_expert_load_adds_up_through_a_restart():
    scrape = scraper()
    assert (await scrape(instance("decode-0"))).values("expert_tokens_total") == []
    await scrape(instance("decode-0", expert_load=(ExpertLoad(90, 9), ExpertLoad(30, 5))))
    again = instance("decode-0", restarts=1, expert_load=(ExpertLoad(4, 2), ExpertLoad()))
    after = await scrape(again)
    assert [after.total("expert_tokens_total", rank=rank) for rank in "01"] == [94, 30]
    assert [after.total("expert_reads_total", rank=rank) for rank in "01"] == [11, 5]


async def test_each_tiers_counts_add_up_through_a_restart():
    scrape, totals = scraper(), TierTotals()
    stats = {"ram": TierStats(hit_tokens=5, used_bytes=3), "disk": TierStats(used_bytes=70)}
    first, other = instance("decode-0", kv_store=stats), instance("decode-1", kv_store=stats)
    again = instance("decode-0", restarts=1, kv_store=stats | {"disk": TierStats(read_bytes=9)})
    await scrape(first, other)
    after = await scrape(again, other)
    assert after.total("kv_store_hit_tokens_total", tier="ram") == 15
    assert after.total("kv_store_read_bytes_total", tier="disk") == 9
    assert after.values("kv_store_used_bytes", tier="disk") == [0, 70]
    for each in (first, other, again):
        totals.count(InstanceLoad(), each)
    assert totals.status([again, other, other]) == {
        "ram": TierStats(hit_tokens=15, used_bytes=9),
        "disk": TierStats(read_bytes=9, used_bytes=70),
    }


async def test_series_stay_bounded_as_instances_come_and_go():
    scrape = scraper()
    for first in range(0, 200, 10):
        last = await scrape(*(instance(f"decode-{first + n}") for n in range(10)))
    assert len(last.values("instance_up")) == 10
    assert len(last.values("generation_tokens_total")) == 10 + MOST_REMEMBERED


def test_an_instance_that_left_is_forgotten_in_time():
    deltas = CounterDeltas()
    deltas.since_last(instance("decode-0"), 0)
    assert deltas.forget_departed(REMEMBERED_S) == []
    assert deltas.forget_departed(REMEMBERED_S + 1) == ["decode-0"]


async def test_two_servers_in_one_process_keep_apart_and_names_stay_text():
    one, other = scraper(MARKUP), scraper()
    first = await one(instance("decode-0", tokens_generated=7))
    second = await other(instance("decode-0", tokens_generated=1))
    assert first.values("generation_tokens_total", model_name=MARKUP) == [7]
    assert second.values("generation_tokens_total") == [1]


def test_a_request_is_counted_where_each_phase_ran():
    metrics = Metrics("tiny", OBJECTIVES)
    for name in ("prefill-0", "decode-0"):
        metrics.count_instance(instance(name), CounterDeltas().since_last(instance(name), 0))
    for queue in (0.5, 3):
        served = record(queue=queue, on=("prefill-0", "decode-0"))
        metrics.count_first_token(served)
        metrics.count_ending(served)
    scrape = Scrape(metrics.render().decode())
    on_prefill = {"instance_id": "prefill-0", "role": "prefill"}
    on_decode = {"instance_id": "decode-0", "role": "decode"}
    assert scrape.values("time_to_first_token_seconds_bucket", le="2.0", **on_prefill) == [1]
    assert scrape.values("request_queue_time_seconds_sum", **on_prefill) == [3.5]
    assert scrape.values("request_time_per_output_token_seconds_count", **on_decode) == [2]
    assert scrape.values("slo_requests_total", **on_decode) == [2]
    assert scrape.values("slo_requests_met_total", **on_decode) == [1]
    metrics.forget("decode-0")
    assert b"decode-0" not in metrics.render()


def test_the_manual_names_every_series():
    text = Metrics("tiny", OBJECTIVES).render().decode()
    names = re.findall(r"# TYPE splitserve:(\w+)", text)
    assert len(names) > 30
    assert [name for name in names if f"`{name}`" not in PAGE.read_text()] == []


@pytest.mark.parametrize(
    ("reached", "spans"),
    [
        ((12, 14, 17, 21, 26), (1, 1, 2, 3, 4, 5)),
        ((12, 14, None, None, 26), (1, 1, 2, 0, 0, 12)),  # decoded in place
        ((12, 14, 13, 15, 26), (1, 1, 2, 0, 1, 11)),  # the transfer began during the prefill
        ((None, None, None, None, 26), (1, 15, 0, 0, 0, 0)),  # cancelled in the queue
        ((12, None, None, None, None), (1, 1, 18, 0, 0, 0)),  # still in its prefill
    ],
)
def test_time_goes_to_the_phase_that_a_request_was_in(reached, spans):
    assert astuple(spans_of(10, Timeline(11, *reached), now=30)) == spans


def test_attainment_counts_failures_and_lateness_but_not_early_leavers():
    counted = [record(), record(decode=9), record("error"), record("running", queue=5)]
    window = summarise([*counted, record("abort"), record("running")], OBJECTIVES)
    assert (window.requests, window.attainment) == (4, 0.25)
    assert (window.late_first_tokens, window.slow_streams, window.errors) == (1, 1, 1)
    assert Quantiles.of([None, *range(100, 0, -1)]) == Quantiles(50, 90, 99)
