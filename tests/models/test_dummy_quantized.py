"""`--load-format dummy` for a 4-bit model."""

import numpy as np
import pytest

from splitserve.models.loader.checkpoint import open_weights
from splitserve.models.loader.source import find_model
from tests.models.cases import linear, values


def test_dummy_act_order_weights_have_scattered_groups_and_the_usual_scale(qwen3):
    scheme = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}
    qwen3.configure(quantization_config=scheme)
    weight = linear(open_weights(find_model(qwen3.path, dummy_weights=True)), "down", 2).matrix
    assert (np.diff(weight.groups) < 0).any()
    assert values(weight).std() == pytest.approx(0.02, rel=0.1)
