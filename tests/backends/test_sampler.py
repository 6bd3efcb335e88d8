"""Every sampler follows the definition in `Backend.sample`."""

import math

import numpy as np
import pytest
from msgspec.structs import replace

from splitserve.backends.noise import gumbel, noise_key
from splitserve.protocol.request import Sampling, TokenLogprobs
from splitserve.protocol.step import SamplerOutput, SamplingMetadata
from testkit.checkpoints import make_llama
from tests.support.ranks import Ranks

VOCAB = 333  # no multiple of any vector's width
BATCH = 64


@pytest.fixture(scope="session")
def odd_vocab(tmp_path_factory):
    return make_llama(tmp_path_factory.mktemp("odd-vocab"), vocab_size=VOCAB, num_hidden_layers=1)


@pytest.fixture(scope="module")
def outputs(target, odd_vocab):
    backend = Ranks(target, odd_vocab, threads=2, max_num_seqs=BATCH).backends[0]

    def outputs(rows, samples):
        rows = np.broadcast_to(np.asarray(rows, np.float32), (len(samples), VOCAB))
        batches = [slice(first, first + BATCH) for first in range(0, len(samples), BATCH)]
        return [each for b in batches for each in backend.sample(rows[b].copy(), samples[b])]

    return outputs


@pytest.fixture(scope="module")
def sample(outputs):
    """Gives only the tokens."""
    return lambda rows, samples: [each.token_id for each in outputs(rows, samples)]


def metadata(position=0, prompt=(), output=(), banned=(), allowed=None, **sampling):
    settings = Sampling(**sampling)
    history = [*prompt, *output] if settings.needs_history else []
    mask = None if allowed is None else sum(1 << t for t in set(allowed)).to_bytes(44, "little")
    return SamplingMetadata(settings, position, len(prompt), history, banned=banned, allowed=mask)


def many(count=200, **settings):
    return [metadata(position, **{"temperature": 1.0} | settings) for position in range(count)]


def row(values, rest=-math.inf):
    return [values.get(token, rest) for token in range(VOCAB)]


def defined(logits, asked):
    """The definition word for word, with no sorting and nothing shared with a back end."""
    settings, output = asked.sampling, asked.history[asked.prompt_length :]
    scores = [float(logit) for logit in logits]
    for token, bias in settings.logit_bias:
        scores[token] += bias
    for token in range(VOCAB):
        is_masked = asked.allowed is not None and not asked.allowed[token // 8] >> token % 8 & 1
        if is_masked or token in asked.banned:
            scores[token] = -math.inf
    for token in set(asked.history):
        penalty = settings.repetition_penalty
        scores[token] *= 1 / penalty if scores[token] > 0 else penalty
        scores[token] -= settings.presence_penalty * (token in output)
        scores[token] -= settings.frequency_penalty * output.count(token)
    if settings.temperature == 0:
        return scores.index(max(scores))
    scores = np.array(scores) / settings.temperature
    beats = scores[None, :] > scores[:, None]
    stays = beats.sum(axis=1) < (settings.top_k or VOCAB)
    stays &= np.exp(scores - scores.max()) >= settings.min_p
    mass = np.exp(scores - scores.max()) * stays
    stays &= beats @ mass < settings.top_p * mass.sum()
    noisy = scores + gumbel(noise_key(settings.seed, asked.position), VOCAB)
    return max(np.flatnonzero(stays), key=lambda token: noisy[token])


@pytest.mark.parametrize("tied", [False, True], ids=["distinct", "tied"])
def test_random_settings_give_the_defined_token(sample, tied):
    random = np.random.default_rng(tied)

    def one_of(*choices):
        return choices[random.integers(len(choices))]

    rows = np.float32(
        [random.normal(one_of(-9, 0, 4), one_of(0.3, 2, 6), VOCAB) for _ in range(500)]
    )
    rows = rows.round() if tied else rows
    samples = [
        metadata(
            position=int(random.integers(1 << 20)),
            prompt=random.choice(np.argsort(logits)[-12:], 5).tolist(),
            output=random.choice(np.argsort(logits)[-12:], one_of(0, 1, 9)).tolist(),
            seed=int(random.integers(1 << 64, dtype=np.uint64)),
            temperature=one_of(0.0, 0.2, 0.7, 1.0, 2.0, 50.0),
            top_k=one_of(0, 0, 1, 2, 40, VOCAB - 1, VOCAB, 10**6),
            top_p=one_of(1.0, 1.0, 0.987, 0.9, 0.513, 0.051),
            min_p=one_of(0.0, 0.0, 0.0, 0.003, 0.31, 1.0),
            logit_bias=((int(logits.argmax()), -1.5), (int(logits.argmin()), 16.0))[
                : one_of(0, 1, 2)
            ],
            banned=tuple(np.argsort(-logits)[: one_of(0, 0, 3)].tolist()),
            allowed=None if one_of(0, 1) else random.choice(VOCAB, one_of(9, 1500)).tolist(),
            repetition_penalty=one_of(1.0, 1.0, 0.5, 2.0),
            presence_penalty=one_of(0.0, 0.0, -1.5, 0.75),
            frequency_penalty=one_of(0.0, 0.0, -0.25, 2.0),
        )
        for logits in rows
    ]
    assert sample(rows, samples) == [defined(*case) for case in zip(rows, samples, strict=True)]


def test_greedy_takes_the_first_of_equal_logits(sample):
    firsts = [0, 7, 15, 16, 100, VOCAB - 2]
    rows = [row({first: -1.0, first + 1: -1.0, VOCAB - 1: -1.0}, rest=-2.0) for first in firsts]
    assert sample(rows, [metadata()] * len(rows)) == firsts


@pytest.mark.parametrize("limit", [{"top_k": 1}, {"top_p": 1e-9}, {"top_p": 1e-300}], ids=str)
def test_tokens_that_tie_at_a_limit_all_stay(sample, limit):
    logits = row({3: 2.0, 200: 2.0, VOCAB - 1: 2.0}, rest=1.99)
    assert set(sample(logits, many(**limit))) == {3, 200, VOCAB - 1}


def test_top_p_measures_what_top_k_left(sample):
    logits = row({1: math.log(0.4), 2: math.log(0.3), 3: math.log(0.2), 4: math.log(0.1)})
    assert set(sample(logits, many(top_p=0.5))) == {1, 2}
    assert set(sample(logits, many(top_p=0.5, top_k=2))) == {1}


def test_min_p_comes_after_the_temperature_and_before_top_p(sample):
    logits = row({1: math.log(0.4), 2: math.log(0.3), 3: math.log(0.2), 4: math.log(0.1)})
    assert set(sample(logits, many(64, min_p=0.4))) == {1, 2, 3}
    assert set(sample(logits, many(64, min_p=0.4, temperature=0.5))) == {1, 2}
    assert set(sample(logits, many(64, min_p=0.6, top_p=0.5))) == {1}


def test_no_bias_lifts_a_token_past_a_ban_or_a_mask(sample):
    bias = {"logit_bias": ((7, 100.0),)}
    samples = [
        metadata(**bias),
        metadata(**bias, banned=(7, 0)),
        metadata(**bias, allowed=[VOCAB - 1, VOCAB + 5]),
        metadata(banned=(8,), allowed=[8]),
    ]
    assert sample(row({}, rest=0.0), samples) == [7, 1, VOCAB - 1, None]


def test_logprobs_are_the_models_own_whatever_the_rules_of_sampling(sample, outputs):
    rows = np.random.default_rng(1).normal(0, 4, (40, VOCAB)).astype(np.float32)
    rules = {"logit_bias": ((5, 9.0),), "repetition_penalty": 2.0, "prompt": range(0, VOCAB, 2)}
    plain = many(40, temperature=3.0, allowed=range(200), banned=(1, 2), **rules)
    counts, given = [None, 0, 1, 20] * 10, [None] * 30 + list(range(300, 310))
    samples = [
        replace(d, logprobs=c, given=g) for d, c, g in zip(plain, counts, given, strict=True)
    ]
    answers = zip(rows, samples, sample(rows, plain), outputs(rows, samples), strict=True)
    for logits, asked, token, output in answers:
        if asked.logprobs is None:
            assert output == SamplerOutput(token)
            continue
        answer = output.logprobs
        logprobs = logits - np.log(np.exp(logits.astype(np.float64)).sum())
        order = np.argsort(-logits).tolist()
        assert output.token_id == answer.token_id == (asked.given or token)
        assert answer.rank == order.index(answer.token_id) + 1
        assert [other for other, _ in answer.top_logprobs] == order[: asked.logprobs]
        for other, logprob in [(answer.token_id, answer.logprob), *answer.top_logprobs]:
            assert logprob == pytest.approx(logprobs[other], abs=1e-5)


@pytest.mark.parametrize("count", [0, 3, 7, 40, VOCAB, VOCAB + 1])
def test_logprobs_are_right_with_ties_and_impossible_tokens(sample, outputs, count):
    rows = np.random.default_rng(count).normal(30, 3, (24, VOCAB)).round().astype(np.float32)
    rows[::3, 5:] = -math.inf
    rows[1] = 1.0
    plain = many(24, temperature=2.0)
    samples = [replace(each, logprobs=count) for each in plain]
    for logits, token, output in zip(
        rows, sample(rows, plain), outputs(rows, samples), strict=True
    ):
        logprobs = logits - np.log(np.exp(logits.astype(np.float64)).sum())
        found = output.logprobs
        assert output.token_id == found.token_id == token
        assert found.rank == 1 + (logits > logits[token]).sum()
        assert [value for _, value in found.top_logprobs] == pytest.approx(
            sorted(logprobs, reverse=True)[:count], abs=1e-5
        )
        assert len({other for other, _ in found.top_logprobs}) == min(count, VOCAB)
        for other, logprob in [(token, found.logprob), *found.top_logprobs]:
            assert logprob == pytest.approx(logprobs[other], abs=1e-5)


def test_no_rule_of_sampling_applies_to_a_given_token(outputs):
    asked = replace(metadata(banned=(8,), allowed=[8]), logprobs=0)
    samples = [replace(asked, given=8), replace(asked, given=9), asked]
    assert outputs(row({8: 2.0}), samples) == [
        SamplerOutput(8, TokenLogprobs(8, 0, 1, [])),
        SamplerOutput(9, TokenLogprobs(9, -math.inf, 2, [])),
        SamplerOutput(None),
    ]


def test_an_infinite_logit_has_no_logprobs(outputs):
    assert outputs(row({4: math.inf}), [replace(metadata(), logprobs=1)]) == [SamplerOutput(None)]


def test_a_row_that_is_not_numbers_has_no_logprobs_even_behind_a_mask(outputs):
    rows = [row({3: math.nan}, rest=0.0)] * 2 + [row({9: 0.0})]
    samples = [replace(metadata(), given=9), metadata(allowed=[9]), metadata()]
    *broken, good = outputs(rows, [replace(each, logprobs=1) for each in samples])
    assert broken == [SamplerOutput(None)] * 2
    assert good == SamplerOutput(9, TokenLogprobs(9, 0, 1, [(9, 0)]))


def test_only_the_repetition_penalty_counts_the_prompt(sample):
    logits = row({1: 3.0, 2: 2.0, 3: 1.25})
    samples = [
        metadata(prompt=[1], presence_penalty=2.0, frequency_penalty=2.0),
        metadata(prompt=[1], repetition_penalty=2.0),
        metadata(prompt=[1, 1], output=[1, 2], repetition_penalty=2.0),  # once, however often seen
        metadata(output=[1, 1], presence_penalty=0.75),
        metadata(output=[1, 1], frequency_penalty=0.75),
    ]
    assert sample(logits, samples) == [1, 2, 1, 1, 2]


@pytest.mark.parametrize("temperature", [1e-6, 1e-30, 1e-42, 5e-324])
def test_a_tiny_temperature_gives_the_best_token(sample, temperature):
    rows = np.random.default_rng(0).normal(0, 30, (32, VOCAB)).astype(np.float32)
    for limits in ({}, {"top_k": 5, "top_p": 0.9}):
        samples = many(32, temperature=temperature, **limits)
        assert sample(rows, samples) == rows.argmax(axis=1).tolist()


@pytest.mark.parametrize(
    "settings", [{}, {"top_k": 50}, {"top_p": 0.999}, {"temperature": 1e300}], ids=str
)
def test_a_masked_token_is_never_sampled(sample, settings):
    assert set(sample(row({5: -80.0, 330: -80.5}), many(**settings))) == {5, 330}


@pytest.mark.parametrize(
    "settings", [{}, {"temperature": 0.0}, {"top_k": 3, "top_p": 0.5}], ids=str
)
def test_a_row_that_is_not_numbers_fails_alone(sample, settings):
    good = row({9: 0.0})
    rows = [good, row({}, rest=math.nan), row({}), good]
    rows += [row({token: math.nan}, rest=1.0) for token in (0, 100, VOCAB - 1)]
    assert sample(rows, many(7, **settings)) == [9, None, None, 9] + [None] * 3


@pytest.mark.parametrize("limit", [{}, {"top_k": 9, "top_p": 0.9}], ids=str)
def test_an_infinite_logit_beats_every_finite_one(sample, limit):
    logits = row({4: math.inf, 300: math.inf}, rest=3e38)
    assert set(sample(logits, many(**limit))) == {4, 300}


@pytest.mark.parametrize("varied", ["position", "seed"])
def test_tokens_follow_the_softmax(sample, varied):
    count, temperature = 4000, 0.8
    logits = np.linspace(2, -1, 16)
    samples = [metadata(temperature=temperature, **{varied: index}) for index in range(count)]
    sampled = sample(row({20 * i: logit for i, logit in enumerate(logits)}), samples)
    observed = np.bincount(sampled, minlength=VOCAB)[:320:20]
    expected = count * np.exp(logits / temperature) / np.exp(logits / temperature).sum()
    assert observed.sum() == count
    assert ((observed - expected) ** 2 / expected).sum() < 37.7  # chi-squared, 15 degrees, 99.9%
