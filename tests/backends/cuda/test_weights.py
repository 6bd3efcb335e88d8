"""Weights reach a device with their values, and with no needless copy on the host."""

import tracemalloc

import numpy as np
import pytest
import torch

from splitserve.backends.cuda.host_arrays import copy_source
from splitserve.models.loader.checkpoint import open_weights
from splitserve.models.loader.source import find_model
from splitserve.models.loader.stores import numpy_dtype
from testkit.checkpoints import write_llama_8b


@pytest.mark.parametrize("method", [None, "gptq", "int8"])
def test_a_dummy_matrix_is_never_made_on_the_host(tmp_path, method):
    model = write_llama_8b(tmp_path, num_hidden_layers=1)
    source = find_model(model, dummy_weights=True, quantization=method)
    weights = open_weights(source)
    [up] = (weight for weight in source.spec.weights() if weight.name == "up")
    tracemalloc.start()
    matrix = weights.linear(up).matrix
    sent = copy_source(matrix.codes if method else matrix.values, torch.device("meta"))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (sent.shape, sent.device.type) == ((14336, 4096), "meta")
    assert max(peak_bytes, sent.untyped_storage().nbytes()) < up.size / 20


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_any_view_keeps_its_values_and_is_not_copied(device, dtype):
    noise = np.random.default_rng(0).normal(size=600).astype(numpy_dtype(dtype))
    windows = np.lib.stride_tricks.sliding_window_view(noise, 40, writeable=True)[7::3]
    matrix = noise.reshape(20, 30)
    for values in (matrix, matrix.T, matrix[3:, 5:9], matrix[:0], windows, windows[2:9, 1:].T):
        source = copy_source(values, device.place)
        assert source.float().tolist() == values.astype(np.float32).tolist()
    assert copy_source(matrix[3:, 5:9], device.place).data_ptr() == matrix[3:, 5:9].ctypes.data
