"""What the kernels can't run is refused by name, before any memory is touched."""

import re
import subprocess
import sys

import numpy as np
import pytest
from msgspec.structs import replace
from numpy.testing import assert_array_equal

from splitserve.backends.cpu.isa import ISA_VARIABLE, available_isas, chosen_isa
from splitserve.backends.cpu.limits import check_supported
from splitserve.config.parallel import Layout
from splitserve.errors import ConfigError, PeerError
from splitserve.protocol.request import Sampling
from splitserve.protocol.step import NULL_BLOCK, PENDING_TOKEN, SamplingMetadata
from tests.backends.cpu.single_rank import chunk, model_with, start

GOOD = chunk(0, 20, [0, 1])
BAD_STEPS = {
    "block 8 is outside 0 to 7": [replace(GOOD, block_tables=[[0, 8]])],
    "block -1 is outside": [replace(GOOD, block_tables=[[NULL_BLOCK, 0]])],
    "block_tables has the wrong type or is out of range": [
        replace(GOOD, block_tables=[[0, 1 << 32]])
    ],
    "positions for a chunk's blocks: 20, and the most is 16": [replace(GOOD, block_tables=[[0]])],
    "one block table for each cache group": [replace(GOOD, block_tables=[[0, 1], [2, 3]])],
    "rows of logits for a chunk: 21": [replace(GOOD, samples=GOOD.samples * 21)],
    "token id 100 is outside 0 to 99": [replace(GOOD, token_ids=[1, 100])],
    "token id -1 is outside": [replace(GOOD, token_ids=[PENDING_TOKEN])],
    "token_ids has the wrong type": [replace(GOOD, token_ids=["1"])],
    "no tokens": [replace(GOOD, token_ids=[])],
    "negative position": [replace(GOOD, start=-1)],
    "positions in a sequence: 101": [chunk(100, 101, range(8))],
    "positions in a sequence: 2147483667": [replace(GOOD, start=2**31 - 1)],
    "tokens in a step: 65": [chunk(0, 45, range(3))],
    "chunks in a step: 5": [chunk(0, 1, [block]) for block in range(4)],
}


def python(code):
    return subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True, timeout=60
    ).stdout


@pytest.mark.parametrize("message", BAD_STEPS)
def test_a_bad_step_raises_and_changes_nothing(message):
    backend, pool = start(max_model_len=100, max_num_batched_tokens=64, max_num_seqs=4)
    expected, before = backend.forward([GOOD]).copy(), pool.copy()
    with pytest.raises(ValueError, match=re.escape(message)):
        backend.forward([chunk(0, 20, [6, 7]), *BAD_STEPS[message]])
    assert_array_equal(pool, before)
    assert_array_equal(backend.forward([GOOD]), expected)


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ([[0, 1, 2], [NULL_BLOCK, NULL_BLOCK, 5]], "block -1 is outside"),  # position 31 is seen
        ([[0, 1, 2], [NULL_BLOCK, 4, NULL_BLOCK]], "block -1 is outside"),
        ([[NULL_BLOCK, 1, 2], [NULL_BLOCK, 4, 5]], "block -1 is outside"),  # it has no window
        ([[0, 1, 2], [-2, 4, 5]], "block -2 is outside"),
        ([[0, 1, 2], [8, 4, 5]], "block 8 is outside"),
        ([[0, 1, 2], [NULL_BLOCK, 4]], "positions for a chunk's blocks: 41"),
        ([[0, 1, 2]], "one block table for each cache group"),
        ([], "one block table for each cache group"),
    ],
    ids=str,
)
def test_a_table_may_lack_only_the_blocks_behind_its_window(tables, message):
    backend, pool = start(model_with(windows=(None, 10)))
    backend.forward([replace(chunk(0, 40, []), block_tables=[[0, 1, 2], [3, 4, 5]])])
    good = replace(chunk(40, 41, []), block_tables=[[0, 1, 2], [NULL_BLOCK, 4, 5]])
    before = pool.copy()
    with pytest.raises(ValueError, match=message):
        backend.forward([replace(good, block_tables=tables)])
    assert_array_equal(pool, before)
    assert np.isfinite(backend.forward([good])).all()


def test_a_step_with_too_many_rows_of_logits_is_refused():
    backend, _ = start(blocks=32)
    with pytest.raises(ValueError, match="rows of logits in a step: 257, and the most is 256"):
        backend.forward([replace(chunk(0, 300, range(19)), samples=GOOD.samples * 257)])


def test_a_step_may_be_empty():
    backend, _ = start()
    assert backend.sample(backend.forward([]), []) == []


@pytest.mark.parametrize("residual", [None, np.zeros((19, 72), np.float32)])
def test_a_later_stage_needs_a_row_of_residual_for_each_token(residual):
    backend, _ = start(layout=Layout(pp=2), rank=1)
    with pytest.raises(ValueError, match=r"residual of shape \(20, 72\)"):
        backend.forward([GOOD], residual)


def test_bad_sampling_metadata_raises():
    backend, _ = start()
    logits = np.zeros((1, 100), np.float32)
    with pytest.raises(ValueError, match="token id 100"):
        backend.sample(logits, [SamplingMetadata(Sampling(presence_penalty=1), 1, 0, [100])])
    with pytest.raises(ValueError, match="token id 100"):
        backend.sample(logits, [replace(GOOD.samples[0], logprobs=0, given=100)])
    with pytest.raises(ValueError, match="logprobs is negative"):
        backend.sample(logits, [replace(GOOD.samples[0], logprobs=-1)])
    with pytest.raises(ValueError, match="one row of logits"):
        backend.sample(logits, GOOD.samples * 2)


def test_an_error_in_a_collective_reaches_the_caller():
    class Broken:
        def all_reduce(self, rows):
            raise PeerError("rank 1 is gone")

    backend, _ = start(layout=Layout(tp=2), collective=Broken(), threads=2)
    with pytest.raises(PeerError, match="rank 1 is gone"):
        backend.forward([GOOD])


@pytest.mark.parametrize(
    ("head_dim", "block_size", "message"),
    [
        (514, 16, "head size of at most 512"),
        (15, 16, "even head size"),
        (16, 7, "even --block-size"),
        (6, 4, "--block-size of at least 6, not 4"),
    ],
)
def test_an_unsupported_shape_is_named(head_dim, block_size, message):
    with pytest.raises(ConfigError, match=message):
        check_supported(model_with(head_dim=head_dim), block_size)


def test_the_best_instruction_set_is_the_default(monkeypatch):
    monkeypatch.delenv(ISA_VARIABLE, raising=False)
    ranking = ["avx512bf16", "avx512", "avx2", "portable"]
    assert available_isas() == tuple(ranking[ranking.index(chosen_isa()) :])


def test_an_instruction_set_that_cannot_run_is_refused(monkeypatch):
    monkeypatch.setenv(ISA_VARIABLE, "sse9")
    with pytest.raises(ConfigError, match=r"'sse9'.*portable"):
        start()


def test_a_missing_extension_is_explained():
    output = python("""
import sys
sys.modules["splitserve.backends.cpu._native"] = None
from splitserve.backends.cpu import isa, limits
print(isa.available_isas())
try:
    isa.chosen_isa()
except ValueError as error:
    print(error)
""")
    assert output.startswith("()\nthe native kernels are not built")


def test_the_back_end_does_not_import_torch():
    code = "import sys, splitserve.backends.cpu.backend; print('torch' in sys.modules)"
    assert python(code) == "False\n"
