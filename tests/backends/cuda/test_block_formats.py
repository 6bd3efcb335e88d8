"""Block-quantised weights on a device: their values, their size, and their kernels."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from splitserve.backends.cuda import packing
from splitserve.backends.cuda.kernel_checks import as_multiplied
from splitserve.backends.cuda.kernels.embedding import embed
from splitserve.backends.cuda.kernels.experts import Experts
from splitserve.backends.cuda.kernels.grouped_matmul import ExpertMatrices
from splitserve.backends.cuda.kernels.matmul import WIDENING_TOKENS, PackedMatmul
from splitserve.backends.cuda.kernels.routing import Router
from splitserve.models.block_quantized import BlockQuantized, Factor
from splitserve.models.quantization.encodings import FP4, FP8
from splitserve.models.quantization.ggml import GGML_TYPES, halved_powers_of_two
from splitserve.models.routing import Routing
from splitserve.models.weights import Dense, LinearWeights
from splitserve.protocol.request import Sampling
from splitserve.protocol.step import Chunk, SamplingMetadata
from testkit.block_formats import FORMATS, random_matrix
from tests.backends.cuda import test_expert_kernels
from tests.backends.cuda.shapes import SHARED_BYTES
from tests.backends.cuda.test_matmul import TOLERANCE
from tests.backends.cuda.workload import start_worker
from tests.backends.synthetic import SyntheticModel
from tests.support.devices import make_device

CPU = torch.device("cpu")
FP8_FORMATS = ("FP8 by channel", "FP8 by block")


def matrix_of(name, outputs, inputs, seed=0):
    """`inputs` is a range, which may begin and end anywhere in the stored rows."""
    whole = random_matrix(
        name, outputs, inputs.stop, np.random.default_rng(seed), len(inputs) ** -0.5
    )
    return replace(whole, inputs=inputs)


def with_fp8(device):
    if device.interpreted:
        device.capability = 89
    elif device.capability < 89:
        pytest.skip("this GPU has no FP8 arithmetic")
    return device


def look_up(device, table, tokens, first_token=0):
    tokens = torch.tensor(tokens, dtype=torch.int32, device=device.place)
    out = torch.full((len(tokens), table.inputs), torch.nan, device=device.place)
    embed(device, out, table, first_token, None, tokens, tokens, tokens)
    return out.cpu().numpy()


def check(device, matrix, dtype, counts, has_fp8=False):
    packed = packing.pack([matrix], device.place, has_fp8=has_fp8)
    matmul, whole = PackedMatmul(device, packed, None), torch.from_numpy(matrix.floats()).double()
    for count in counts:
        x = torch.randn(count + 1, packed.inputs, generator=torch.Generator().manual_seed(0))
        x[count] = torch.nan  # just past the end
        x = x.to(device.place, dtype)[:count]
        errors = matmul(x).cpu() - as_multiplied(x, packed).cpu().double() @ whole.T
        assert errors.square().mean(1).sqrt().max() < TOLERANCE[dtype], count


@pytest.mark.heavy
@pytest.mark.parametrize("name", FORMATS)
def test_any_columns_keep_exactly_their_values(name, monkeypatch):
    monkeypatch.setattr(packing, "_CODES_AT_ONCE", 2000)
    for inputs in (range(512), range(7), range(75, 700), range(320, 800), range(260, 290)):
        parts = [matrix_of(name, outputs, inputs, outputs) for outputs in (9, 1)]
        for has_fp8 in (False, True):
            held = packing.pack(parts, CPU, has_fp8=has_fp8).floats(slice(None))
            assert np.array_equal(held, np.concatenate([each.floats() for each in parts])), inputs


@pytest.mark.heavy
@pytest.mark.parametrize("name", FORMATS)
def test_weights_keep_about_their_size(name):
    packed = packing.pack([matrix_of(name, 4, range(4096))], CPU)
    stored = {"FP4 MX": 4.25, "FP4 NV": 4.5}.get(name, 8)
    if kind := GGML_TYPES.get(name):
        stored = 8 * kind.encoding.block_bytes / kind.encoding.block_size
    assert packed.order is packed.unit_groups is None
    bits = 8 * (packed.codes.nbytes + packed.words.nbytes) / (4 * 4096)
    assert stored <= bits <= stored + (0.5 if name == "Q2_K" else 0.25)


@pytest.mark.parametrize("name", FORMATS)
def test_a_lookup_gives_a_tables_rows_and_zeros_for_another_ranks_tokens(device, name):
    matrix = matrix_of(name, 20, range(236, 276))
    rows = look_up(device, packing.pack([matrix], device.place), [119, 99, 100, 120, 107], 100)
    expected = matrix.floats()[[19, 0, 0, 0, 7]] * np.float32([1, 0, 1, 0, 1])[:, None]
    np.testing.assert_allclose(rows, expected, rtol=0, atol=1e-7 if matrix.offsets else 0)


def test_every_mx_scale_is_exact(device):
    scales = Factor(halved_powers_of_two(np.arange(256, dtype=np.uint8))[:, None], 32)
    matrix = BlockQuantized(FP4, np.full((256, 16, 1), 0x91, np.uint8), range(32), (scales,))
    packed = packing.pack([matrix], device.place)
    assert packed.format.scale.bits == 8
    assert np.array_equal(look_up(device, packed, range(256)), matrix.floats())
    assert np.array_equal(packed.floats(slice(None)).cpu(), matrix.floats())


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("encoding", [FP8, FP4], ids=["FP8", "FP4"])
def test_every_small_float_is_widened_exactly(device, encoding, dtype):
    codes = np.arange(256, dtype=np.uint8)
    blocks = np.where(codes & 127 == 127, 0, codes).reshape(-1, 16 // encoding.block_size, 1)
    ones = Factor(np.ones((len(blocks), 1), np.float32), 16)
    matrix = BlockQuantized(encoding, blocks, range(16), (ones,))
    matmul = PackedMatmul(device, packing.pack([matrix], device.place), None)
    result = matmul(torch.eye(16, dtype=dtype, device=device.place))
    assert np.array_equal(result.T.float().cpu(), matrix.floats())


@pytest.mark.parametrize("name", FORMATS)
def test_a_matmul_of_a_shard_is_right(device, name):
    turn = FORMATS.index(name)
    if device.interpreted and turn % 2:
        device.shared_bytes = SHARED_BYTES[80]
    check(device, matrix_of(name, 40, range(224, 300)), torch.bfloat16, [3])


@pytest.mark.parametrize(
    ("name", "dtype", "count"),
    [
        ("Q6_K", torch.float16, 70),
        ("IQ4_XS", torch.float16, 17),
        ("Q5_K", torch.float32, 5),
        ("Q4_1", torch.float16, WIDENING_TOKENS),
    ],
)
def test_other_sizes_of_batch_and_dtypes_are_right(device, name, dtype, count):
    check(device, matrix_of(name, 70, range(203 if count < 100 else 224, 300)), dtype, [count])


@pytest.mark.parametrize("name", FP8_FORMATS)
def test_fp8_arithmetic_multiplies_the_rounded_activations(device, name):
    device.processors = 2
    check(with_fp8(device), matrix_of(name, 70, range(75, 600)), torch.float16, [2], True)


def test_fp8_arithmetic_reaches_every_tile_of_a_long_prompt(device, monkeypatch):
    monkeypatch.setattr("splitserve.backends.cuda.kernels.fp8._VALUES_AT_ONCE", 1 << 14)
    matrix = matrix_of("FP8 by channel", 130, range(32))
    check(with_fp8(device), matrix, torch.bfloat16, [8 * 128 + 1], True)


def test_fp8_arithmetic_loses_no_more_than_its_three_bits_whatever_the_range(device):
    matrix = matrix_of("FP8 by block", 64, range(256))
    matmul = PackedMatmul(
        with_fp8(device), packing.pack([matrix], device.place, has_fp8=True), None
    )
    x = torch.randn(5, 256, generator=torch.Generator().manual_seed(0))
    x[3, 7] = 1000
    x = (x * torch.tensor([1e-12, 1, 1e12, 1, 0])[:, None]).bfloat16()
    exact = x.float() @ torch.from_numpy(matrix.floats()).T
    errors = (matmul(x.to(device.place)).cpu() - exact).norm(dim=1)
    assert (errors <= 0.04 * exact.norm(dim=1)).all()


def experts_of(device, names, has_fp8, hidden=64, size=32):
    """Gate and up are one matrix unless `names` has three formats."""

    def matrices(name, outputs, inputs):
        each = ([matrix_of(name, outputs, inputs, number)] for number in range(3))
        return ExpertMatrices(packing.pack_experts(each, device.place, has_fp8=has_fp8), None)

    *ups, down = names
    weight = torch.randn(3, hidden, generator=torch.Generator().manual_seed(0)) * hidden**-0.5
    router = Router(Routing(count=3, top_k=2), range(3), weight.to(device.place, torch.bfloat16))
    both = [matrices(name, 2 * size // len(ups), range(hidden)) for name in ups]
    return Experts(device, router, both, matrices(down, hidden, range(112, 112 + size)), "silu")


EXPERT_FORMATS = [("FP4 MX", "FP4 NV"), ("Q4_K", "Q5_0", "Q6_K"), FP8_FORMATS]


@pytest.mark.filterwarnings("ignore:All-NaN slice")  # the interpreter's, of padding
@pytest.mark.parametrize("names", EXPERT_FORMATS, ids="+".join)
def test_experts_may_differ_in_format(device, names):
    has_fp8 = names == FP8_FORMATS
    experts = experts_of(with_fp8(device) if has_fp8 else device, names, has_fp8)
    assert experts.down.fp8_arithmetic == has_fp8
    test_expert_kernels.check(experts, [5])


@pytest.mark.gpu
@pytest.mark.parametrize("name", FORMATS)
def test_matmuls_are_right_at_a_real_models_size(name):
    device, matrix = make_device("gpu"), matrix_of(name, 4608, range(3584))
    for has_fp8 in {False, name in FP8_FORMATS and device.capability >= 89}:
        check(device, matrix, torch.bfloat16, (1, 17, 500, 4096), has_fp8)


@pytest.mark.gpu
@pytest.mark.parametrize("names", EXPERT_FORMATS, ids="+".join)
def test_experts_are_right_at_a_real_models_size(names):
    device = make_device("gpu")
    experts = experts_of(device, names, device.capability >= 89, hidden=2048, size=768)
    test_expert_kernels.check(experts, experts.warm_up_counts(1024))


class Mixed:
    """Implements `Weights`: a model with a tied head, whose matrices are in several formats."""

    _FORMATS = (("tokens", "Q6_K"), ("value", "Q5_0"), ("down", "FP4 NV"))

    def __init__(self, as_floats):
        shape = {"hidden_size": 32, "mlp_size": 32, "num_heads": 1, "num_kv_heads": 1}
        plain = SyntheticModel(shape=shape | {"vocab_size": 100, "tied_embeddings": True})
        self.spec, self.floats, self.bias = plain.spec, plain.floats, plain.bias
        self._as_floats = as_floats

    def linear(self, weight):
        name = dict(self._FORMATS).get(weight.name, "Q8_0")
        matrix = matrix_of(name, len(weight.outputs), weight.inputs, len(weight.name))
        return LinearWeights(
            Dense(matrix.floats()) if self._as_floats else matrix, self.bias(weight)
        )


def test_a_model_of_mixed_formats_gives_its_floats_logits_and_packs_its_table_once(device):
    def logits(weights):
        backend = start_worker(
            device, weights, "float32", warm_up=False, enforce_eager=True
        ).backend
        return backend.forward(
            [Chunk(0, 0, [7, 99, 0], [[1]], [SamplingMetadata(Sampling(), 3, 3, [])])]
        )

    with mock.patch("splitserve.backends.cuda.weights.pack", wraps=packing.pack) as pack:
        torch.testing.assert_close(logits(Mixed(False)), logits(Mixed(True)))
    packed = [[part.outputs for part in call.args[0]] for call in pack.call_args_list]
    assert packed == [[100], [32, 32], [32], [32], [32, 32], [32]]
