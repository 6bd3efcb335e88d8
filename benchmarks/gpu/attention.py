"""One layer's attention alone. Only this module knows how its kernels are called."""

from collections.abc import Callable

import torch
from msgspec.structs import replace

from benchmarks.cases import BLOCK_SIZE
from benchmarks.gpu.bench import DTYPE
from benchmarks.gpu.harness import Case, Sequences, noisy_pool, setup_for
from splitserve.backends.cuda.device import Device
from splitserve.backends.cuda.inputs import Inputs
from splitserve.backends.cuda.kernels import kv_pages
from splitserve.backends.cuda.kernels.attention import Attention
from splitserve.backends.cuda.kernels.attention_tilings import AttentionTiling
from splitserve.models.layers.layer import LayerStack
from splitserve.models.ops import AttentionParams
from splitserve.models.spec import ModelSpec


def attention_params(model: ModelSpec) -> AttentionParams:
    mixer = model.layers[0].mixer
    return AttentionParams(0, mixer.cache, range(mixer.num_heads), mixer.group_size, mixer.scale)


def attention_call(
    device: Device,
    model: ModelSpec,
    case: Case,
    tilings: tuple[AttentionTiling, AttentionTiling] | None = None,
) -> Callable[[], object]:
    """Calling the result stores the step's K and V, unrotated, and attends. It can be captured."""
    mixer, dtype = model.layers[0].mixer, getattr(torch, DTYPE)
    heads, kv_heads, head_dim = mixer.num_heads, mixer.num_kv_heads, mixer.head_dim
    params = attention_params(model)
    one_layer = replace(model, layers=LayerStack.of([model.layers[0]]))
    setup = setup_for(one_layer, [case])
    pool = noisy_pool(device, setup, [case]).tensor
    kv = pool.view(dtype).view(-1, kv_heads, 2, BLOCK_SIZE, head_dim)
    chunks = [sequence.schedule(count) for sequence, count in Sequences(one_layer, case).make()]
    attention, counts = Attention(device, params, dtype, tilings), [n for _, n in case.spans]
    inputs = Inputs(device, setup, {0: attention.planner})
    inputs.load(chunks, {}, sum(counts))
    step, prefill = (
        inputs.on_device(sum(counts)),
        max(counts) > attention.planner.decode.span_tokens,
    )
    group, width = step.groups[0], (heads + 2 * kv_heads) * head_dim
    qkv = torch.randn(sum(counts), width, dtype=dtype, device=device.place)

    def attend() -> object:
        kv_pages.rotate_and_store(device, qkv, kv, None, step.positions, group.blocks)
        return attention(qkv, kv, group.tables, group.work, prefill=prefill)

    return attend
