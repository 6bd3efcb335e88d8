"""A recurrent state and its snapshots, on every back end."""

import pytest
import torch
from msgspec.structs import replace

from splitserve.protocol.step import Snapshot
from testkit.checkpoints import make_model
from tests.backends.compare import assert_right, tokens_for
from tests.models.cases import BACK_ENDS, SMALL_STATE, TRITON
from tests.support.ranks import Ranks, Sequence


@pytest.mark.parametrize("target", BACK_ENDS)
@pytest.mark.parametrize(("start", "length"), [(0, 1), (0, 16), (6, 7), (6, 19), (19, 20), (6, 20)])
def test_a_sequence_goes_on_from_a_snapshot_as_from_its_own_state(saved, target, start, length):
    check_snapshot(saved("qwen3.5"), target, start, length)


@pytest.mark.parametrize("target", TRITON)
def test_triton_takes_a_snapshot_within_a_chunk(tmp_path, target):
    """`cuda/test_delta_rule.py` has the other places."""
    check_snapshot(make_model(tmp_path, "qwen3_5_text", **SMALL_STATE), target, 2, 3)


@pytest.mark.parametrize("target", TRITON)
def test_warming_up_and_capturing_again_leave_a_state_as_it_was(tmp_path, target):
    model = make_model(tmp_path, "qwen3_5_text", **SMALL_STATE)
    ranks = Ranks(target, model, max_num_batched_tokens=4, max_num_seqs=2)
    ranks.forward([ranks.admit([5, 6]).take(2)])
    [backend], before = ranks.backends, torch.from_numpy(ranks.pools[0])
    pool, capture = before.to(backend.device.place, copy=True), backend.device.capture
    backend.device.capture = lambda run: run() or capture(run)  # as a GPU's does
    backend.inner.attach(pool)
    backend.inner.warm_up()
    assert torch.equal(pool.cpu(), before)


def check_snapshot(model, target, start, length):
    ranks, token_ids = Ranks(target, model), tokens_for(model, 22, 0, 512)
    first, snapshot = ranks.admit(token_ids), Snapshot(length, ranks.tables(0))
    if start:
        ranks.forward([first.take(start)])
    ranks.forward([replace(first.take(20 - start), snapshot=snapshot)])
    assert_right(ranks.forward([first.take(2)]), model, token_ids, [22], "float32")

    tables = [state or own for state, own in zip(snapshot.block_tables, first.tables, strict=True)]
    second = Sequence(token_ids, tables, computed=length)
    assert_right(ranks.forward([second.take(1)]), model, token_ids, [length + 1], "float32")
