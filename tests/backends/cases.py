"""The synthetic models that every back end must get right."""

from splitserve.models.layers.experts import ExpertsSpec
from splitserve.models.layers.mlp import MLPSpec
from splitserve.models.ops import ClampedSwiGLU
from splitserve.models.routing import Routing
from tests.backends.sandwich import SandwichModel
from tests.backends.synthetic import EXPERT_MATRICES, MATRICES, Packing, SyntheticModel, everywhere

# No size is a multiple of 16, or of any group size used with it.
ODD = {
    "vocab_size": 157,
    "hidden_size": 75,
    "mlp_size": 203,
    "num_heads": 3,
    "num_kv_heads": 1,
    "head_dim": 24,
}
OPT = {"rope_theta": None, "norm": "layer", "gated_mlp": False, "activation": "relu"}

# Blocks hold 16 tokens.
WINDOWS = {f"window-{size}": SyntheticModel(windows=(size,)) for size in (1, 5, 16, 23, 32, 70)} | {
    "window-in-one-layer": SyntheticModel(windows=(None, 19))
}

STRUCTURES = {
    "head-norms": SyntheticModel(head_norms=True),
    "head-norms-of-24": SyntheticModel(shape=ODD | {"norm_eps": 0.3}, head_norms=True),
    "head-norms-of-128": SyntheticModel(shape={"head_dim": 128}, windows=(21,), head_norms=True),
    "two-ropes": SyntheticModel(windows=(9, None, 9), rope_thetas=(10.0, 1e5, 10.0)),
    "post-norm": SyntheticModel(shape=OPT, post_norm=True),
    "post-rms-norm": SyntheticModel(shape=ODD, post_norm=True),
    "post-norm-projected": SyntheticModel(
        shape=OPT | {"tied_embeddings": True}, windows=(None, None), post_norm=True, table_width=48
    ),
    "projected-from-wider": SyntheticModel(shape=OPT | ODD, table_width=101),
}


def _packed(bits):
    def alike(*settings, shape=None, **named):
        return SyntheticModel(everywhere(Packing(bits, *settings, **named)), shape or {})

    apart = {name: Packing(bits, 32, order=seed) for seed, name in enumerate(MATRICES)}
    return {
        "groups-of-32": alike(32),
        "groups-of-64": alike(64),
        "groups-of-128": alike(128),
        "whole-rows": alike(),
        "whole-odd-rows": alike(shape=ODD),
        "groups-of-7": alike(7, shape=ODD),
        "groups-of-48": alike(48),
        "short-last-group": alike(64, shape=ODD),
        "scattered-alike": alike(32, order=0),
        "scattered-apart": SyntheticModel(apart),
        "scattered-odd": SyntheticModel(apart, ODD),
        "extreme-zeros": alike(32, extreme_zeros=True),
        "head": SyntheticModel({"head": Packing(bits, 32, order=0)}, ODD),
    }


PACKED = {f"int{bits}-{name}": case for bits in (4, 8) for name, case in _packed(bits).items()} | {
    "float-key-and-gate": SyntheticModel(everywhere(Packing(4, 32)) | {"key": None, "gate": None}),
    "float-query-and-up": SyntheticModel(everywhere(Packing(8)) | {"query": None, "up": None}, ODD),
    "mixed-bits-and-groups": SyntheticModel(
        everywhere(Packing(4, 32))
        | {"key": Packing(8, 32), "value": Packing(4, 128), "up": Packing(8), "head": Packing(8)}
    ),
    "packed-projections": SyntheticModel(
        everywhere(Packing(4, 32)) | {"project_in": Packing(4, 16), "project_out": Packing(8)},
        OPT,
        post_norm=True,
        table_width=48,
    ),
}

CASES = WINDOWS | STRUCTURES | PACKED

ATTENTION_FORMS = {
    "sinks": SyntheticModel(sinks=True, windows=(5, None)),
    "sinks-odd": SyntheticModel(shape=ODD, sinks=True),
    "partial-rope": SyntheticModel(rotary_dim=8, head_norms=True),
    "norms-across-heads": SyntheticModel(norms_across_heads=True, rotary_dim=16),
    "norms-across-odd-heads": SyntheticModel(shape=ODD, norms_across_heads=True),
    "multipliers": SyntheticModel(
        shape={"tied_embeddings": True}, embedding_scale=2.7, logit_scale=1 / 6
    ),
}


def experts(count=8, top_k=2, routing=None, **spec):
    routing = Routing(count=count, top_k=top_k, **routing or {})
    return ExpertsSpec(routing=routing, **{"size": 96, "activation": "silu"} | spec)


def _packed_experts(packing, shape=None, **spec):
    packings = dict.fromkeys(EXPERT_MATRICES, packing)
    return SyntheticModel(packings, shape or {}, experts=experts(5, **spec))


_CORRECTED = {"scoring": "sigmoid", "correction_bias": True}  # its bias makes every score negative
_SHARED = MLPSpec(size=160, activation="silu", gated=True)
_CLAMPED = {"activation": ClampedSwiGLU(1.702, 0.8), "bias": True, "router_bias": True}

EXPERTS = {
    "softmax": SyntheticModel(experts=experts()),
    "unnormalised": SyntheticModel(experts=experts(routing={"renormalise": False})),
    "sigmoid-corrected": SyntheticModel(experts=experts(7, 3, _CORRECTED)),
    "groups": SyntheticModel(
        experts=experts(12, 3, _CORRECTED | {"groups": 4, "top_groups": 2, "scale": 2.5})
    ),
    "top-1": SyntheticModel(experts=experts(3, 1, activation="relu")),
    "all-chosen": SyntheticModel(experts=experts(3, 3)),
    "many": SyntheticModel(experts=experts(72, 8, size=32)),
    "clamped-with-biases": SyntheticModel(experts=experts(5, **_CLAMPED)),
    "odd": SyntheticModel(shape=ODD, experts=experts(5, size=43, bias=True)),
    "shared": SyntheticModel(experts=experts(shared=_SHARED)),
    "shared-with-a-gate": SyntheticModel(experts=experts(shared=_SHARED, shared_gate=True)),
    "dense-between": SyntheticModel(experts=experts(4), windows=(None,) * 3, dense_layers=(1,)),
    "int4-groups-of-32": _packed_experts(Packing(4, 32)),
    "int4-groups-of-128": _packed_experts(Packing(4, 128), size=256),
    "int4-scattered": _packed_experts(Packing(4, 32, order=0)),
    "int4-scattered-apart": SyntheticModel(
        {name: Packing(4, 32, order=seed) for seed, name in enumerate(EXPERT_MATRICES)},
        experts=experts(3),
    ),
    "int4-odd": _packed_experts(Packing(4, 64), ODD, size=75),
    "int8-whole-rows": _packed_experts(Packing(8), **_CLAMPED),
    "int8-groups-of-32": _packed_experts(Packing(8, 32)),
}

_NORMED_KEYS = {"value_norm": True, "key_as_value": True}
_SCATTERED = Packing(4, 32, order=0)

SANDWICHES = {
    "gated-odd": SandwichModel(
        shape=ODD | {"head_dim": 18}, windows=(None, None), attention={"gated": True}, logit_cap=2.0
    ),
    "heads-of-512": SandwichModel(
        shape={"num_heads": 2, "num_kv_heads": 1, "head_dim": 512},
        windows=(None, None),
        attention=_NORMED_KEYS | {"gated": True},
    ),
    "shared-kv": SandwichModel(
        shape=ODD,
        windows=(None, 11, None, 11, None),
        attention={"value_norm": True},
        kv_from={3: 1, 4: 2},
        per_layer_size=21,
        embedding_scale=3.0,
        logit_cap=1e5,
    ),
    # The first layer has twice the KV of the second, so its heads take two block tables.
    "spread-heads": SandwichModel(
        shape={"num_kv_heads": 1, "head_dim": 64},
        windows=(13, None),
        window_shape={"num_kv_heads": 4, "head_dim": 32},
        attention=_NORMED_KEYS,
    ),
    "experts": SandwichModel(
        windows=(None,) * 3, kv_from={2: 1}, experts=experts(5, size=48, shared=_SHARED)
    ),
    "packed": SandwichModel(
        dict.fromkeys(("query", "input_projection", "input_gate", "input_out"), _SCATTERED)
        | {"attention_gate": Packing(8)},
        windows=(None, None),
        attention={"gated": True},
        per_layer_size=40,
    ),
}
