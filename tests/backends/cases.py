"""The synthetic models that every back end must get right."""

from tests.backends.synthetic import MATRICES, Packing, SyntheticModel, everywhere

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
