"""What the conformance suite doesn't reach: real vocabularies, and counts kept between steps."""

import math

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from msgspec.structs import replace

from splitserve.backends import noise
from splitserve.backends.cuda import token_counts
from splitserve.backends.cuda.kernels import sampling
from splitserve.backends.cuda.sampler import DeviceSampler
from splitserve.backends.reference.sampler import sample_row
from splitserve.protocol.request import Sampling
from splitserve.protocol.step import PENDING_TOKEN, SamplingMetadata
from tests.support.devices import to_device

PENALTIES = Sampling(repetition_penalty=2.0, presence_penalty=0.5, frequency_penalty=0.25)
LIMITS = [
    {"temperature": 0.0},
    {},
    {"top_p": 0.9},
    {"top_p": 0.02},
    {"top_k": 50},
    {"top_k": 50, "top_p": 0.3},
    {"top_k": 300, "min_p": 0.2, "top_p": 0.7},
    {"top_k": 9000, "top_p": 0.6},
    {"top_k": 2**63, "min_p": 0.05},
    {"temperature": 1e-30, "top_p": 0.9},
]


@triton.jit
def _noise(out, key, SIZE: tl.constexpr):
    token = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    tl.store(out + token, sampling.gumbel(sampling.random_bits(token, key)))


@triton.jit
def _excess(out, bits, SIZE: tl.constexpr):
    each = tl.load(bits + tl.arange(0, SIZE)).to(tl.uint32, bitcast=True)
    tl.store(out + tl.arange(0, SIZE), sampling.noise_bound(each) - sampling.gumbel(each))


def rows_with(limits):
    return [
        SamplingMetadata(Sampling(**{"temperature": 1.1, "seed": 9} | each), position, 0, [])
        for position, each in enumerate(limits)
    ]


def sampled(device, logits, samples):
    return list(DeviceSampler(device, *logits.shape)(to_device(device, logits), samples, []))


def in_bfloat16(logits):
    """As a model gives them, with many ties."""
    return torch.from_numpy(logits).bfloat16().float().numpy()


def test_the_noise_is_the_defined_noise_at_both_ends_of_its_range(device):
    key, out = noise.noise_key(2**64 - 1, 77), torch.empty(1 << 17, device=device.place)
    halves = to_device(device, np.array([key], np.uint64).view(np.int32))
    device.launch(_noise, (32,), out, halves, SIZE=4096)
    assert np.abs(out.cpu().numpy() - noise.gumbel(key, len(out))).max() < 1e-5


def test_the_bound_that_rules_groups_out_holds_for_the_least_and_the_most_noise(device):
    low = np.geomspace(1, 2**30, 2048).astype(np.int32) - 1
    bits = to_device(device, np.concatenate([low, 2**31 - 1 - low]))
    excess = torch.empty(len(bits), device=device.place)
    device.launch(_excess, (1,), excess, bits, SIZE=len(bits))
    assert -1e-5 < excess.min() < excess.max() < sampling.NOISE_SLACK.value - 0.01


@pytest.mark.parametrize(("vocab", "spread"), [(128_256, 3.0), (20_011, 0.3)])
def test_a_real_vocabulary_is_sampled_as_defined(device, vocab, spread):
    """Only a GPU has time for enough rows to show a race."""
    samples = rows_with(LIMITS * (1 if device.interpreted else 25))
    logits = np.random.default_rng(0).normal(-2, spread, (len(samples), vocab)).astype(np.float32)
    logits[::3] = in_bfloat16(logits[::3])
    logits[1::3] = in_bfloat16(logits[1::3]) if spread > 1 else logits[1::3].round(1)
    assert sampled(device, logits, samples) == list(map(sample_row, logits, samples))


@pytest.mark.parametrize("is_clustered", [False, True], ids=["scattered", "clustered"])
def test_top_k_keeps_the_last_token_inside_it_and_not_the_first_outside(device, is_clustered):
    """The token with the most noise is put on each side of the limit, one float apart."""
    vocab, limits = 9001, [2, 50, 129, 141, 142, 5000, 9000]
    samples = rows_with([{"temperature": 1e9, "top_k": k} for k in limits for _ in range(2)])
    random, rows, luckiest = np.random.default_rng(0), [], []
    for each in samples:
        row, k = random.normal(0, 5, vocab).astype(np.float32), each.sampling.top_k
        row = np.sort(row) if is_clustered else row
        luckiest.append(int(noise.gumbel(noise.noise_key(9, each.position), vocab).argmax()))
        row[luckiest[-1]] = -math.inf
        kth = np.sort(row)[-k]
        row[luckiest[-1]] = np.nextafter(kth, np.float32(-99 if each.position % 2 else 99))
        rows.append(row)
    outputs = sampled(device, np.stack(rows), samples)
    assert outputs == list(map(sample_row, rows, samples))
    is_luckiest = [each.token_id == token for each, token in zip(outputs, luckiest, strict=True)]
    assert is_luckiest == [True, False] * len(limits)


def test_odd_values_in_any_part_of_a_long_row_are_seen(device):
    vocab, kinds = 9001, [LIMITS[0], LIMITS[2], LIMITS[5]]
    rows = np.zeros((6, vocab), np.float32)
    rows[0, -1], rows[1, 4100] = math.nan, -math.nan
    rows[2:4] = -math.inf
    rows[3, [70, 5000, -1]] = -3e38
    rows[4, [4500, -1]] = math.inf
    rows[5, :5000] = -0.0
    logits, samples = rows.repeat(len(kinds), axis=0), rows_with(kinds * len(rows))
    assert sampled(device, logits, samples) == list(map(sample_row, logits, samples))


class Steps:
    """Checks every penalised logit of every step, in a sampler with room for three histories."""

    def __init__(self, device, vocab=40):
        self.device, self.vocab = device, vocab
        self.sampler = DeviceSampler(device, 3, vocab)

    def check(self, *rows, prompt_length=2, pending=False):
        """A row is an id and a history. With `pending`, its last token is only on the device."""
        before = np.resize(np.float32([8, -8]), (len(rows), self.vocab))
        expected, samples = before.copy(), []
        for row, (history_id, history) in enumerate(rows):
            scores, seen = expected[row], list(set(history))
            scores[seen] = np.where(scores[seen] > 0, 4, -16)
            times = np.bincount(np.array(history[prompt_length:], int), minlength=self.vocab)
            scores -= 0.5 * (times > 0) + 0.25 * times
            if pending and history:
                self.sampler.sampled[2 - row] = history[-1]
                history = [*history[:-1], PENDING_TOKEN]
            metadata = SamplingMetadata(PENALTIES, len(history), prompt_length, history)
            samples.append(replace(metadata, history_id=history_id))
        logits = to_device(self.device, before)
        list(self.sampler(logits, samples, [-3, -2, -1]))
        assert np.array_equal(logits.cpu().numpy(), expected)


@pytest.mark.parametrize("pending", [False, True], ids=["known", "pending"])
def test_counts_stay_right_as_more_histories_come_and_go_than_have_room(device, pending):
    random, steps = np.random.default_rng(0), Steps(device)
    histories = {each: [] for each in range(5)}
    for _ in range(40):
        chosen = random.choice(5, random.integers(1, 4), replace=False, p=[0.3, 0.3, 0.2, 0.1, 0.1])
        for each in chosen:
            histories[each] += random.integers(12, size=random.choice([1, 1, 3])).tolist()
        rows = [(int(each), histories[each]) for each in chosen]
        if len(rows) < 3:
            rows.insert(0, (None, random.integers(12, size=random.choice([0, 4])).tolist()))
        steps.check(*rows, pending=pending)


def test_a_token_that_is_thrown_away_is_not_counted(device):
    steps = Steps(device)
    steps.check((0, [1, 2, 3, 7]), pending=True)
    steps.check((0, [1, 2, 3, 8]))
    steps.check((0, [1, 2, 3, 9, 9]))


def test_later_rows_of_a_sequence_count_proposed_tokens_for_themselves_alone(device):
    steps = Steps(device)
    steps.check((0, [1, 2, 3]), (0, [1, 2, 3, 7]), (0, [1, 2, 3, 7, 7]))
    steps.check((1, [4, 4]), (0, [1, 2, 3, 7, 5]), (0, [1, 2, 3, 7, 5, 1]))
    steps.check((0, [1, 2, 3, 7, 5, 6]))


def test_a_long_history_is_sent_once_and_then_only_its_new_tokens(device, monkeypatch):
    sizes, upload = [], token_counts.upload
    monkeypatch.setattr(token_counts, "upload", lambda d, a: sizes.append(a.size) or upload(d, a))
    steps = Steps(device, vocab=5003)
    history = [*np.random.default_rng(0).integers(5003, size=5000).tolist(), *[5002] * 70_000]
    for length in range(len(history) - 2, len(history) + 1):
        steps.check((0, history[:length]), prompt_length=3000, pending=True)
    assert sizes[0] > 70_000
    assert max(sizes[1:]) < 20
