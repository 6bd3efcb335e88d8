"""Latent attention and the delta rule against the reference, at published and at extreme sizes."""

from functools import cache, partial

import numpy as np
import pytest

from splitserve.models.spec import Quantization
from tests.backends.cpu.mixer_models import MixerModel, delta, latent, native
from tests.backends.cpu.single_rank import VOCAB_SIZE, relative_error
from tests.support.ranks import REFERENCE, Ranks

TOLERANCE = {"float32": 1e-4, "bfloat16": 0.03}
_SCATTERED = Quantization(method="gptq", bits=4, group_size=32, act_order=True)
_INT8 = Quantization(method="int8", bits=8)

# A mixer, its weights' format, the block size, and the chunks' sizes.
CASES = {
    "latent-published": (latent(2, 512, 128, 128, 64), None, 16, [99, 1]),
    "latent-largest": (latent(1, 512, 512, 520, 128), None, 16, [17, 1]),
    "latent-smallest": (latent(1, 1, 1, 1, 2, None), None, 1, [5, 1]),
    "latent-odd": (latent(5, 37, 7, 33, 6), None, 7, [383, 1, 1, 20]),
    "latent-int4": (latent(query_rank=64), _SCATTERED, 16, [20, 1]),
    "latent-int8": (latent(query_rank=None), _INT8, 16, [20, 1]),
    "delta-published": (delta(1, 3, 128, 128), None, 16, [19, 1]),
    "delta-largest": (delta(1, 1, 256, 256, 8), None, 32, [3, 1, 9]),
    "delta-smallest": (delta(1, 1, 1, 2, 1), None, 4, [5, 1]),
    "delta-odd": (delta(3, 9, 7, 38, 3), None, 12, [1, 1, 35, 1]),
    "delta-int4": (delta(value_dim=32), _SCATTERED, 16, [20, 1]),
    "delta-int8": (delta(), _INT8, 16, [20, 1]),
}


@cache
def model_of(case):
    return MixerModel(CASES[case][0], quantization=CASES[case][1])


def logits(start, case, dtype):
    *_, block_size, sizes = CASES[case]
    token_ids = np.random.default_rng(0).integers(VOCAB_SIZE, size=sum(sizes)).tolist()
    return start(model_of(case), dtype, block_size=block_size, threads=2).logits(token_ids, sizes)


@cache
def expected(case):
    return logits(partial(Ranks, REFERENCE), case, "float32")


@pytest.mark.parametrize("case", CASES)
def test_any_size_is_right_and_stays_inside_the_pool(isa, dtype, case):
    assert relative_error(logits(native(isa), case, dtype), expected(case)) < TOLERANCE[dtype]
