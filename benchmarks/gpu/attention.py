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
from splitserve.models.layers.layer import LayerStack
from splitserve.models.ops import AttentionParams
from splitserve.models.spec import ModelSpec


def attention_call(device: Device, model: ModelSpec, case: Case) -> Callable[[], object]:
    """Calling the result stores the step's K and V, unrotated, and attends. It can be captured."""
    mixer, dtype = model.layers[0].mixer, getattr(torch, DTYPE)
    heads, kv_heads, head_dim = mixer.num_heads, mixer.num_kv_heads, mixer.head_dim
    params = AttentionParams(0, mixer.cache, range(heads), heads // kv_heads, head_dim**-0.5)
    one_layer = replace(model, layers=LayerStack.of([model.layers[0]]))
    setup = setup_for(one_layer, [case])
    pool = noisy_pool(device, setup, [case]).tensor
    kv = pool.view(dtype).view(-1, kv_heads, 2, BLOCK_SIZE, head_dim)
    chunks = [sequence.schedule(count) for sequence, count in Sequences(one_layer, case).make()]
    attention = Attention(device, params, dtype)
    step = Inputs(device, setup, attention.span_tokens).load(chunks, {})
    width = (heads + 2 * kv_heads) * head_dim
    qkv = torch.randn(len(step.token_ids), width, dtype=dtype, device=device.place)

    def attend() -> object:
        kv_pages.rotate_and_store(device, qkv, kv, None, step.positions, step.blocks[0])
        return attention(qkv, kv, step.tables[0], step.singles, step.spans)

    return attend
