"""Packed matmuls in each of their forms, and the memory that their weights take."""

import numpy as np
import pytest
import torch

from splitserve.backends.cuda import packing
from splitserve.backends.cuda.kernels.matmul import WIDENING_TOKENS, PackedMatmul
from splitserve.models.weights import GroupQuantized
from tests.backends.cuda.shapes import SHARED_BYTES
from tests.backends.synthetic import Packing, dense
from tests.support.devices import make_device

TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
FORMS = {
    "int4": Packing(4, 128),
    "int4-extreme-zeros": Packing(4, 32, extreme_zeros=True),
    "int4-scattered": Packing(4, 48, order=0),
    "int8": Packing(8),
    "int8-scattered-extreme-zeros": Packing(8, 64, order=0, extreme_zeros=True),
}


def matrix_of(form, outputs, inputs):
    return form.matrix(np.random.default_rng(0), outputs, inputs, inputs**-0.5)


def columns(matrix, part):
    codes, groups = matrix.codes[:, part], matrix.groups[part]
    return GroupQuantized(matrix.bits, codes, matrix.scales, matrix.zeros, groups)


def matmul_of(device, matrix, dtype):
    bias = torch.linspace(-1, 1, len(matrix.codes)).to(device.place, dtype)
    return PackedMatmul(device, packing.pack([matrix], device.place), bias), bias


def check(device, matrix, dtype, counts):
    matmul, bias = matmul_of(device, matrix, dtype)
    whole = torch.from_numpy(dense(matrix)).to(device.place)
    for count in counts:
        x = torch.randn(
            count + 1, matrix.codes.shape[1], generator=torch.Generator().manual_seed(0)
        )
        x[count] = torch.nan  # just past the end
        x = x.to(device.place, dtype)[:count]
        errors = matmul(x) - (x.double() @ whole.T + bias)
        assert errors.square().mean(1).sqrt().max() < TOLERANCE[dtype], count
        assert errors.abs().max() < 8 * TOLERANCE[dtype], count


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_every_size_of_batch_gets_the_same_result(device, form, dtype):
    counts = (1, 17, WIDENING_TOKENS) if dtype == torch.float32 else (1, 17, 130, WIDENING_TOKENS)
    check(device, matrix_of(FORMS[form], 70, 150), dtype, counts)


@pytest.mark.parametrize("form", ["int4", "int4-scattered", "int8"])
def test_a_shard_may_cut_groups_and_its_inputs_be_split_unevenly(device, form):
    device.processors = 132
    check(device, columns(matrix_of(FORMS[form], 20, 2000), slice(75, 1200)), torch.float32, [3])


@pytest.mark.parametrize("form", ["int4", "int4-scattered", "int8"])
def test_a_gpu_without_wgmma_gets_the_same_result(device, form):
    device.shared_bytes = SHARED_BYTES[89]
    check(device, matrix_of(FORMS[form], 70, 150), torch.bfloat16, (1, 130))


def test_matrices_are_packed_a_few_rows_at_a_time(device, monkeypatch):
    monkeypatch.setattr(packing, "_CODES_AT_ONCE", 1000)
    check(device, matrix_of(FORMS["int4"], 37, 128), torch.float32, [2])


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("form", "part", "most_bits"),
    [
        (Packing(4, 128), slice(None), 4.25),
        (Packing(4, 32), slice(None), 5),
        (Packing(4, 128, order=0), slice(None), 4.3),
        (Packing(4, 128, order=0), slice(2048), 5.5),
        (Packing(8), slice(None), 8.02),
    ],
)
def test_weights_stay_packed(form, part, most_bits):
    matrix = columns(matrix_of(form, 1024, 4096), part)
    packed = packing.pack([matrix], torch.device("cpu"))
    held = sum(each.nbytes for each in vars(packed).values() if isinstance(each, torch.Tensor))
    assert form.bits < 8 * held / matrix.codes.size <= most_bits


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_matmuls_are_right_at_a_real_models_size(form, dtype):
    matrix = matrix_of(FORMS[form], 4608, 3584)
    check(make_device("gpu"), matrix, dtype, (1, 16, 17, 64, 65, 500, 1023, 4096))


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1, 64, 256])
def test_a_captured_matmul_follows_its_input(count):
    device = make_device("gpu")
    matrix = matrix_of(Packing(4, 128, order=0), 1024, 4096)
    matmul, _ = matmul_of(device, matrix, torch.bfloat16)
    x, out = (torch.zeros(count, n, dtype=torch.bfloat16, device="cuda") for n in (4096, 1024))
    replay = device.capture(lambda: out.copy_(matmul(x)))
    for _ in range(2):
        x.normal_()
        replay()
        assert torch.equal(out, matmul(x))
