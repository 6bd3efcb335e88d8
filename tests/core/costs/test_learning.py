"""Step costs are learned from noisy steps, and follow the machine when it changes."""

import random

import pytest

from splitserve.core.costs.learner import CostLearner
from splitserve.core.costs.step_stats import StepStats
from splitserve.models.windows import Window
from splitserve.protocol.step import StepPlan
from splitserve.protocol.step_costs import LearnedCosts
from splitserve.protocol.step_shape import StepShape, spread

CPU = LearnedCosts(floor_s=7e-3, free_tokens=10, token_s=4e-4, context_s=6e-7, pair_s=1e-7)
GPU = LearnedCosts(floor_s=6e-3, free_tokens=180, token_s=3e-5, context_s=5e-8, pair_s=2e-9)


def shape(streams, tokens=0, start=0):
    return StepShape(streams, 400 * streams, tokens, start, tokens * (start + tokens // 2), streams)


def seconds(costs, step):
    return costs.step_s(step.streams, step.stream_context, step.prompt_tokens, step.prompt_pairs)


def teach(learner, truth, steps, *, threads=1, most_tokens=400, seed=0):
    draw = random.Random(seed)
    for _ in range(steps):
        tokens = draw.choice([0, draw.randint(0, most_tokens)])
        step = shape(draw.randint(1, 24), tokens, draw.randint(0, 1500))
        noise = draw.lognormvariate(0, 0.08) * (10 if draw.random() < 0.02 else 1)
        learner.observe(step, threads, seconds(truth, step) * noise)


def assert_knows(costs, truth, most_tokens=400):
    for step in (shape(2), shape(20), shape(8, most_tokens // 4, 1200), shape(0, most_tokens)):
        assert seconds(costs, step) == pytest.approx(seconds(truth, step), rel=0.2)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("truth", "most_tokens"), [(CPU, 400), (GPU, 2000)])
def test_costs_are_learned_through_noise_and_hiccups(truth, most_tokens, seed):
    learner = CostLearner()
    teach(learner, truth, 400, most_tokens=most_tokens, seed=seed)
    assert_knows(learner.costs, truth, most_tokens)


def sparse_s(step):
    """8 of 128 experts a token, of which some are three times as popular as the rest."""
    read = 1 - ((1 - 3 / 32) ** step.tokens + (1 - 1 / 32) ** step.tokens) / 2
    return 4e-3 + 22e-3 * read + 8e-6 * step.tokens + 4e-8 * step.stream_context


def test_a_step_with_experts_is_forecast_from_one_stream_to_a_full_prompt():
    learner, draw = CostLearner(expert_share=8 / 128), random.Random(0)
    for _ in range(400):
        step = shape(round(2 ** draw.uniform(0, 6)), draw.choice([0, draw.randint(2, 4000)]))
        learner.observe(step, 1, sparse_s(step) * draw.lognormvariate(0, 0.05))
    for step in (shape(1), shape(4), shape(16), shape(60), shape(2, 30), shape(0, 4000)):
        assert seconds(learner.costs, step) == pytest.approx(sparse_s(step), rel=0.12)


def test_steps_past_a_window_and_with_states_are_forecast_from_shorter_ones():
    def step(streams, context, tokens=0, start=0):
        pairs = tokens * (start + tokens // 2)
        whole = StepShape(streams, streams * context, tokens, start, pairs)
        read = streams * (0.1 * context + 0.9 * min(context, 1024))
        pairs = sum(0.2 * at + 0.8 * min(at, 1024) for at in range(start, start + tokens, 16)) * 16
        return whole, 0.02 + 2e-4 * whole.tokens + 1e-3 * streams + 2e-6 * read + 1e-7 * pairs

    learner, draw = CostLearner(windows=(Window(1024, 0.9, 0.8),)), random.Random(0)
    for _ in range(400):
        sizes = draw.randint(1, 24), round(2 ** draw.uniform(6, 12))
        shape, step_s = step(*sizes, draw.choice([0, 64, 400]), draw.randint(0, 4000))
        learner.observe(shape, 1, step_s * draw.lognormvariate(0, 0.05))
    for sizes in ((2, 100), (20, 100), (20, 1000), (8, 50_000), (0, 0, 400, 50_000)):
        shape, step_s = step(*sizes)
        assert seconds(learner.costs, shape) == pytest.approx(step_s, rel=0.2)
    for start, count in ((0, 100), (900, 400), (0, 5000), (50_000, 300)):
        time_s = learner.costs.prompt_s(start, count)
        assert learner.costs.tokens_within(time_s, start) == pytest.approx(count)


def test_with_groups_a_step_follows_the_busiest():
    def step_s(step):
        return sparse_s(step) + 3e-5 * step.prompt_tokens + 1e-6 * step.stream_context

    learner, draw = CostLearner(expert_share=8 / 128, groups=4), random.Random(0)
    for _ in range(400):
        whole = shape(draw.randint(1, 200), draw.choice([0, draw.randint(2, 4000)]))
        step = spread(whole, 4, prompts=draw.randint(1, 4))
        learner.observe(step, 1, step_s(step) * draw.lognormvariate(0, 0.05))
    for whole in (shape(8), shape(160), shape(8, 3000)):
        assert seconds(learner.costs, whole) == pytest.approx(step_s(spread(whole, 4)), rel=0.12)
    even = spread(shape(8, 3000), 4, prompts=4)
    assert learner.costs.shape_s(even) == pytest.approx(step_s(even), rel=0.12)


def test_a_machine_that_slows_down_is_followed():
    learner, slower = CostLearner(), CPU.scaled(2, 1.5)
    teach(learner, CPU, 300)
    teach(learner, slower, 300)
    assert_knows(learner.costs, slower)


def test_a_long_spell_of_decoding_does_not_erase_what_prompts_cost():
    learner = CostLearner()
    teach(learner, CPU, 300)
    teach(learner, CPU, 4000, most_tokens=0)
    assert_knows(learner.costs, CPU)


@pytest.mark.parametrize("scaling", [0.3, 0.9])
def test_a_change_of_threads_teaches_their_worth_and_spoils_nothing(scaling):
    learner, slower = CostLearner(), CPU.scaled(2**scaling, 2**scaling)
    for turn in range(12):
        teach(learner, CPU, 30, threads=8, seed=turn)
        teach(learner, slower, 4, threads=4, seed=turn + 100)
    assert learner.costs.scaling == pytest.approx(scaling, abs=0.2)
    assert_knows(learner.costs.on(8), CPU)


def test_tokens_within_a_time_take_that_time():
    assert CPU.prompt_s(900, CPU.tokens_within(0.04, 900)) == pytest.approx(0.04)
    assert CPU.tokens_within(float("inf"), 900) == float("inf")
    assert CPU.tokens_within(-1, 900) == 0


def test_one_step_is_enough_to_predict_a_queue_of_its_like():
    learner = CostLearner()
    learner.observe(shape(0, 90), 1, 0.1)
    assert learner.costs.prefill_token_s == pytest.approx(0.1 / 90, rel=0.01)
    assert learner.costs.most_streams == 0


def test_decoding_alone_says_nothing_of_prompts_and_leaves_them_time_enough():
    learner = CostLearner()
    for _ in range(40):
        learner.observe(shape(4), 1, seconds(CPU, shape(4)))
    assert learner.costs.prefill_token_s == 0
    assert learner.costs.worst_case_s(shape(0, 2000)) > seconds(CPU, shape(0, 2000))


@pytest.mark.parametrize(("idle_s", "speed", "expected"), [(11, 4, 4), (1, 4, 1), (11, 0.25, 1)])
def test_only_a_fast_step_after_idleness_replaces_what_was_learned(idle_s, speed, expected):
    learner, step = CostLearner(), shape(0, 200)
    teach(learner, CPU, 300)
    learner.observe(step, 1, seconds(CPU, step) / speed, idle_s)
    assert seconds(learner.costs, step) == pytest.approx(seconds(CPU, step) / expected, rel=0.3)


def test_a_steps_time_is_that_of_one_stage_however_full_the_pipeline():
    steps, plan = StepStats(stages=2), StepPlan([], [], [], [], 0)
    steps.began(plan, 20)
    assert steps.ended(22) == (plan, 1, 20)
    steps.began(plan, 22)  # 5 s in each stage
    steps.began(plan, 22)  # 1 s in each, behind it
    assert [steps.ended(now)[1:] for now in (32, 33)] == [(5, 0), (1, 0)]
