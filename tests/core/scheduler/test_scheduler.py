"""What the scheduler prefers. That it is never wrong is the simulation's to show."""

import itertools

from splitserve.core.scheduler.scheduler import Scheduler
from splitserve.core.scheduler.step_planner import StepPlanner
from splitserve.core.sequence import Sequence
from splitserve.protocol.messages import Attempt
from splitserve.protocol.request import Request, TokenLogprobs
from splitserve.protocol.step import PENDING_TOKEN, SamplerOutput
from tests.core.node import Limits


class Bench:
    def __init__(self, **limits):
        defaults = {
            "num_blocks": 100,
            "block_size": 4,
            "max_num_batched_tokens": 16,
            "max_num_seqs": 16,
        }
        self.scheduler = Scheduler(*Limits(**defaults | limits).build())
        self.planner = StepPlanner(self.scheduler)
        self._ids = itertools.count()

    def add(self, length, max_tokens=50, **fields):
        number = next(self._ids)
        request = Request(**{"prompt": [number] * length, "max_tokens": max_tokens} | fields)
        sequence = Sequence(number, Attempt(number, 0), 0, request, request.prompt.copy())
        self.scheduler.add(sequence)
        return sequence

    def finish(self, plan):
        outputs = [
            SamplerOutput(7, TokenLogprobs(7, 0.0, 1, []))
            for chunk in plan.chunks
            for _ in chunk.samples
        ]
        for sequence, _, output in self.planner.finish_step(outputs):
            if output:
                sequence.append(output.token_id)
        return plan

    def step(self):
        return self.finish(self.planner.plan())

    def fill_pipeline(self):
        return list(iter(self.planner.plan, None))


def sizes(plan):
    return [(chunk.sequence, len(chunk.token_ids)) for chunk in plan.chunks]


def test_a_long_prompt_runs_in_chunks_beside_the_streams():
    bench = Bench()
    bench.add(3)
    bench.step()
    bench.add(40)
    bench.add(8)
    assert [sizes(bench.step()) for _ in range(4)] == [
        [(0, 1), (1, 15)],
        [(0, 1), (1, 15)],
        [(0, 1), (1, 10), (2, 5)],
        [(0, 1), (1, 1), (2, 3)],
    ]


def test_the_chunks_of_one_prompt_follow_each_other_down_a_pipeline():
    bench = Bench(pipeline_stages=3)
    bench.add(60)
    assert [plan.chunks[0].start for plan in bench.fill_pipeline()] == [0, 16, 32]


def test_a_pipeline_shares_its_streams_between_its_steps():
    bench = Bench(pipeline_stages=2)
    for _ in range(6):
        bench.add(2)
    bench.step()
    assert [len(plan.chunks) for plan in bench.fill_pipeline()] == [3, 3]


def test_looking_ahead_counts_a_token_before_it_is_known_but_never_past_the_last():
    bench = Bench(async_scheduling=True)
    bench.add(3, max_tokens=2)
    first, second = bench.fill_pipeline()
    assert second.chunks[0].token_ids == [PENDING_TOKEN]
    bench.finish(first)
    assert bench.planner.plan() is None


def crowd_out_the_youngest(bench):
    old, young = bench.add(4), bench.add(4)
    plans = [bench.step() for _ in range(6)]
    assert (bench.scheduler.running, list(bench.scheduler.waiting)) == ([old], [young])
    bench.scheduler.remove(old)
    return plans[-1], bench.step()


def test_the_youngest_gives_way_and_is_recomputed():
    out, back = crowd_out_the_youngest(Bench(num_blocks=4, enable_prefix_caching=False))
    assert (out.swap_out, sizes(back)) == ([], [(1, 9)])


def test_a_batch_keeps_to_its_context_limit_as_it_grows():
    bench = Bench(max_context_tokens=10)
    first, _, _ = bench.add(4), bench.add(4), bench.add(12)
    assert [len(bench.step().chunks) for _ in range(4)] == [2, 2, 1, 1]
    bench.scheduler.remove(first)
    assert sizes(bench.step()) == [(1, 1)]
    bench.scheduler.remove(bench.scheduler.running[0])
    assert sizes(bench.step()) == [(2, 12)]


def test_a_prompt_is_scored_in_chunks_as_long_as_the_logits_have_rows():
    bench = Bench(num_blocks=400, max_num_batched_tokens=512)
    bench.add(2)
    bench.step()
    scored = bench.add(600, prompt_logprobs=1)
    plans = [bench.step() for _ in range(3)]
    assert [sizes(plan) for plan in plans] == [[(0, 1), (1, count)] for count in (255, 255, 90)]
    assert all(len(c.samples) == len(c.token_ids) for plan in plans for c in plan.chunks)
    assert [[chunk.is_prefill for chunk in plan.chunks] for plan in plans] == [[False, True]] * 3
    assert (len(scored.prompt_logprobs), scored.generated) == (599, 1)
