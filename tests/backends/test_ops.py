"""Windows, head norms, post-norm, projections and packed weights, on every back end."""

import numpy as np
import pytest

from tests.backends.cases import CASES, PACKED, STRUCTURES, WINDOWS
from tests.backends.compare import check_alone, check_together
from tests.backends.synthetic import Packing, SyntheticModel, everywhere


@pytest.mark.parametrize("case", WINDOWS)
def test_a_window_hides_older_tokens_from_prompts_and_from_decoding(start, dtype, case):
    model = CASES[case]
    check_alone(start(model), model, dtype, [3, 12, 1, 1, 6, 1, 50, 1, 1, 20, 1])


def test_sequences_inside_and_past_their_window_share_steps(start, dtype):
    model = CASES["window-23"]
    check_together(start(model, threads=2), model, dtype, [2, 23, 24, 61])


@pytest.mark.parametrize("block_size", [2, 48])
def test_a_window_works_with_other_block_sizes(start, dtype, block_size):
    model = CASES["window-23"]
    check_alone(start(model, block_size=block_size), model, dtype, [30, 1, 40, 1, 1])


def test_a_window_may_span_hundreds_of_tokens(start, dtype):
    model = SyntheticModel(shape={"num_heads": 2, "num_kv_heads": 1}, windows=(300,))
    check_alone(start(model, threads=2), model, dtype, [299, 1, 1, 280, 1])


@pytest.mark.parametrize("case", STRUCTURES)
def test_norms_and_projections_go_where_they_are_put(start, dtype, case):
    model = CASES[case]
    check_alone(start(model, threads=2), model, dtype, [37, 1, 5, 1])


@pytest.mark.parametrize("case", PACKED)
def test_packed_weights_act_as_the_matrices_that_they_stand_for(start, dtype, case):
    model = CASES[case]
    check_alone(start(model, threads=2), model, dtype, [70, 1, 3, 19])


def test_packed_weights_serve_mixed_batches(start, dtype):
    model = CASES["mixed-bits-and-groups"]
    check_together(start(model), model, dtype, [1, 2, 3, 17, 30])


@pytest.mark.parametrize("bits", [4, 8])
def test_packed_rows_may_be_thousands_of_inputs_long(start, dtype, bits):
    model = SyntheticModel(
        everywhere(Packing(bits, 128 if bits == 4 else None)), {"mlp_size": 2176}
    )
    check_alone(start(model, threads=3), model, dtype, [40, 1, 2])


@pytest.mark.parametrize(
    ("case", "tp", "pp"),
    [
        ("window-in-one-layer", 1, 2),
        ("head-norms", 3, 1),
        ("post-norm-projected", 2, 1),  # positions are added once, after the projection
        ("post-norm-projected", 2, 2),  # a stage ends on a norm
        ("int4-groups-of-128", 3, 1),  # shards begin and end inside groups, or lie within one
        ("int4-groups-of-32", 3, 1),
        ("int8-groups-of-48", 2, 1),
        ("int8-whole-odd-rows", 2, 1),
        ("int4-scattered-apart", 4, 1),  # a shard has some of every group
        ("int8-scattered-odd", 3, 1),
        ("int4-head", 2, 1),
        ("packed-projections", 2, 1),
    ],
)
def test_shards_add_up_to_the_whole(start, dtype, case, tp, pp):
    model = CASES[case]
    check_alone(start(model, tp=tp, pp=pp, pool_tokens=64), model, dtype, [21, 1, 2])


def test_a_step_with_no_logit_rows_passes_a_packed_head_by(start):
    for model in (CASES["int4-head"], CASES["packed-projections"]):
        ranks = start(model)
        sequence = ranks.admit(range(6))
        assert len(ranks.forward([sequence.take(5, rows=0)])) == 0
        assert np.isfinite(ranks.forward([sequence.take(1)])).all()
