"""A test that takes `target` runs on every back end, and with `dtype` in each of its types."""

import os
import re
from functools import partial

import pytest

from tests.support.devices import MARKS
from tests.support.ranks import Ranks, targets

# For Triton, each dtype of each shape is compiled anew, or interpreted slowly.
_IN_16_BITS_TOO = re.compile(
    "mqa-128|head-80|gpt2-silu|held_before|last_position|-bfloat16-(one-rank|mixed-1-1-16|2x1-1x3)"
)
_SLOW_TO_INTERPRET = re.compile(
    "last_position|to_the_last|softmax|tiny_llama-(3-1|9-1|4-2)|tiny_gpt2-2-3|"
    r"other_block_sizes.*-(2|8|48)]|odd_block_size.*-1]|mixed_batches.*gpt2"
)
# Of `test_ops.py`, the interpreter takes only these. The kernels' own tests cover each packing.
_OPS_TO_INTERPRET = re.compile(
    r"float32-(window-in-one-layer|head-norms-of-24|post-rms-norm|float-query-and-up|int4-head)]|"
    r"-bfloat16-(packed-projections|head-norms)]|float32-post-norm-projected-2-2|"
    r"packed_head_by.*-float16"
)
# And of `test_experts.py`. `cuda/test_expert_kernels.py` has each tiling.
_EXPERTS_TO_INTERPRET = re.compile(
    r"float32-(sigmoid-corrected|int4-scattered-apart|sinks-odd-3|multipliers-1|top-1-3-1-ep)]|"
    r"float32-norms-across-odd-heads-3]"
)


def pytest_collection_modifyitems(config, items):
    if os.environ.get("SPLITSERVE_TEST_EVERY_CASE") != "1":
        config.hook.pytest_deselected(items=[item for item in items if _is_left_out(item)])
        items[:] = [item for item in items if not _is_left_out(item)]


def _is_left_out(item):
    name = item.name
    if item.path.name == "test_ops.py" and "[triton-interpreter" in name:
        return not _OPS_TO_INTERPRET.search(name)
    if item.path.name == "test_experts.py" and "[triton-interpreter" in name:
        return not _EXPERTS_TO_INTERPRET.search(name)
    if item.path.name == "test_sandwich.py" and "[triton-interpreter" in name:
        return not re.search(r"right_logits\S+float32-(gated-odd|shared-kv|spread-heads)]", name)
    if item.path.name == "test_quantized_kv.py" and "[triton-interpreter" in name:
        return not re.search("odd-int8|spread-heads-fp8|qwen3.5|value-int8", name)
    if item.path.name == "test_data_parallel.py" and "[triton-interpreter" in name:
        return "whole_step[triton-interpreter-float32]" not in name  # `test_serving.py` has more
    if re.search(r"\[triton-\w+-b?float16", name) and not _IN_16_BITS_TOO.search(name):
        return True
    return "[triton-interpreter" in name and bool(_SLOW_TO_INTERPRET.search(name))


def pytest_generate_tests(metafunc):
    if "target" not in metafunc.fixturenames:
        return
    chosen = [each for each in targets() if getattr(metafunc.module, "applies_to", bool)(each)]
    if "dtype" in metafunc.fixturenames:
        cases = [_case(each, dtype) for each in chosen for dtype in each.dtypes]
        metafunc.parametrize(("target", "dtype"), cases)
    else:
        metafunc.parametrize("target", [_case(each) for each in chosen], scope="module")


def _case(target, *dtype):
    name = "-".join(filter(None, (target.name, target.device, *dtype)))
    return pytest.param(target, *dtype, id=name, marks=MARKS.get(target.device, ()))


@pytest.fixture
def start(target, dtype):
    """`start(model, **options)` gives the `Ranks` of the back end and dtype under test."""
    return partial(Ranks, target, dtype=dtype)
