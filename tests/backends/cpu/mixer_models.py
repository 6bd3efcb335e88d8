"""Models of latent attention or the delta rule at any sizes, with random weights."""

from functools import partial

import numpy as np
from msgspec.structs import replace

from splitserve.models.layers.delta_rule import DeltaRuleSpec
from splitserve.models.layers.latent_attention import LatentAttentionSpec
from splitserve.models.layers.layer import LayerStack
from splitserve.models.layers.norm import NormSpec
from splitserve.models.layers.rope import RopeSpec
from splitserve.models.loader.checkpoint import open_weights
from splitserve.models.spec import ModelSource
from tests.backends.cpu.single_rank import fenced_pool, model_with
from tests.support.ranks import Ranks, targets

_TARGETS = {target.name: target for target in targets()}


def latent(heads=3, rank=40, key_dim=12, value_dim=20, rope_dim=8, query_rank=32):
    return LatentAttentionSpec(
        num_heads=heads,
        rank=rank,
        query_rank=query_rank,
        key_dim=key_dim,
        value_dim=value_dim,
        rope=RopeSpec(frequencies=tuple(1e3 ** (-i / rope_dim) for i in range(0, rope_dim, 2))),
        interleaved=True,
        # The weights are small, and attention should not be flat.
        scale=800 / (key_dim * rank + rope_dim * 64) ** 0.5,
        norm=NormSpec(kind="rms", eps=1e-6),
    )


def delta(heads=2, value_heads=4, key_dim=12, value_dim=40, conv_size=4):
    return DeltaRuleSpec(
        num_heads=heads,
        num_value_heads=value_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        conv_size=conv_size,
        eps=1e-6,
    )


class MixerModel:
    """Implements `Weights`. They are the dummy ones, but a state is large and long remembered."""

    def __init__(self, mixer, layers=2, quantization=None, kv_quantization=None):
        plain = model_with(hidden_size=64, mlp_size=32, bias=False, quantization=quantization)
        mixer = replace(mixer, kv_quantization=kv_quantization)
        stack = LayerStack.of([replace(plain.layers[0], mixer=mixer)] * layers)
        family = "qwen3_5_text" if isinstance(mixer, DeltaRuleSpec) else "deepseek_v3"
        self.spec = replace(plain, family=family, layers=stack, max_positions=1 << 14)
        source = ModelSource(
            name="random",
            folder="",
            spec=self.spec,
            stored_dtype="bfloat16",
            eos_token_ids=(),
            digest="",
            dummy_weights=True,
        )
        self._dummy = open_weights(source)
        self.linear, self.bias = self._dummy.linear, self._dummy.bias

    def load(self):
        return self

    def floats(self, weight):
        values = self._dummy.floats(weight).astype(np.float32)
        if weight.name in ("log_rate", "decay_bias"):
            return 40 * values - 1
        return 100 * values if weight.kind == "conv" else values


def _pool(setup, blocks):
    return fenced_pool(setup.pool_shape(blocks))


def native(isa):
    """Starts `Ranks`."""
    return partial(Ranks, _TARGETS[f"native-{isa}"], make_pool=_pool)
