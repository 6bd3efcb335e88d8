"""Where each of the decoder's weights is among a GGUF file's tensors."""

from collections.abc import Container, Mapping
from typing import NamedTuple

from splitserve.errors import ModelError
from splitserve.models.layers.base import WeightSpec
from splitserve.models.loader.gguf.header import Tensor
from splitserve.models.loader.gguf.store import check_type
from splitserve.models.spec import ModelSpec

ROPE_FACTORS = "rope_freqs.weight"
TOKENS = "token_embd.weight"

# By the decoder's name, the tensors that may hold a weight. The first that the file has does.
# Where several weights share one, their rows follow each other in the order of `spec.weights()`.
_OUTSIDE_LAYERS = {
    "tokens": "token_embd",
    "positions": "position_embd",
    "final_norm": "output_norm",
    "head": "output",
    "input_tokens": "per_layer_token_embd",
    "input_projection": "per_layer_model_proj",
    "input_projection_norm": "per_layer_proj_norm",
}
_IN_A_LAYER = {
    "attention_norm": "attn_norm",
    **dict.fromkeys(("query", "query_rope", "attention_gate"), "attn_q attn_qkv"),
    "key": "attn_k attn_qkv",
    "value": "attn_v attn_qkv",
    "query_norm": "attn_q_norm",
    "key_norm": "attn_k_norm",
    "sinks": "attn_sinks",
    "attention_out": "attn_output",
    "attention_out_norm": "post_attention_norm",
    "query_down": "attn_q_a",
    "query_down_norm": "attn_q_a_norm",
    **dict.fromkeys(("query_up", "query_rope_up"), "attn_q_b"),
    **dict.fromkeys(("latent", "key_rope"), "attn_kv_a_mqa"),
    "latent_norm": "attn_kv_a_norm",
    "key_up": "attn_k_b attn_kv_b",
    "value_up": "attn_v_b attn_kv_b",
    **dict.fromkeys(("delta_query", "delta_key", "delta_value"), "attn_qkv attn_qkv_gate"),
    "delta_gate": "attn_gate attn_qkv_gate",
    "delta_beta": "ssm_beta ssm_beta_alpha",
    "delta_decay": "ssm_alpha ssm_beta_alpha",
    **dict.fromkeys(("query_conv", "key_conv", "value_conv"), "ssm_conv1d"),
    "log_rate": "ssm_a",
    "decay_bias": "ssm_dt",
    "delta_norm": "ssm_norm",
    "delta_out": "ssm_out",
    "mlp_norm": "ffn_norm post_attention_norm",
    "mlp_out_norm": "post_ffw_norm",
    **{part: f"ffn_{part}" for part in ("gate", "up", "down")},
    **{f"shared_{part}": f"ffn_{part}_shexp ffn_{part}" for part in ("gate", "up", "down")},
    **{f"expert_{part}": f"ffn_{part}_exps ffn_gate_up_exps" for part in ("gate", "up")},
    **dict.fromkeys(("expert_down", "expert_scales"), "ffn_down_exps"),
    **dict.fromkeys(("router", "router_norm"), "ffn_gate_inp"),
    "shared_router": "ffn_gate_inp_shexp",
    "correction_bias": "exp_probs_b",
    "routed_norm": "pre_ffw_norm_2",
    "routed_out_norm": "post_ffw_norm_2",
    "shared_out_norm": "post_ffw_norm_1",
    "input_gate": "inp_gate",
    "input_out": "proj",
    "input_out_norm": "post_norm",
    "residual_scale": "layer_output_scale",
}
_SUFFIXES = {  # where it is not ".weight"
    "log_rate": "",
    **dict.fromkeys(("decay_bias", "correction_bias"), ".bias"),
    **dict.fromkeys(("router_norm", "expert_scales"), ".scale"),
}
_BY_HEAD = ("attn_k_b", "attn_v_b")  # a matrix for each head. A key's is transposed


class Place(NamedTuple):
    weight: WeightSpec  # unsharded
    stem: str
    first_row: int
    first_column: int

    @property
    def values(self) -> str:
        return self.stem + _SUFFIXES.get(self.weight.name, ".weight")

    @property
    def bias(self) -> str:
        return f"{self.stem}.bias"

    @property
    def is_by_head(self) -> bool:
        return self.stem.endswith(_BY_HEAD)


Places = dict[tuple[str, int | None], Place]  # by the weight's name and layer


def place_weights(spec: ModelSpec, names: Container[str]) -> Places:
    places, taken = {}, dict[str, int]()
    for weight in (each for each in spec.weights() if each.stored):
        if weight.name in _OUTSIDE_LAYERS:
            stem = _OUTSIDE_LAYERS[weight.name]
        else:
            stems = [f"blk.{weight.layer}.{each}" for each in _IN_A_LAYER[weight.name].split()]
            if spec.layers[weight.layer or 0].norms.sandwich and weight.name == "mlp_norm":
                del stems[1:]  # there, the other is attention's
            stem = next((each for each in stems if f"{each}.weight" in names), stems[0])
        place = Place(weight, stem, 0, 0)
        first = taken.get(place.values, 0)
        if weight.kind == "table":
            place, end = place._replace(first_column=first), first + len(weight.inputs)
        elif weight.kind == "vector" or weight.head_stride:
            end = max(first, len(weight.stored_outputs))
        else:
            place, end = place._replace(first_row=first), first + len(weight.outputs)
        places[weight.name, weight.layer], taken[place.values] = place, end
    return places


def expected_shapes(places: Places) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for place in places.values():
        weight = place.weight
        rows, columns = (
            place.first_row + len(weight.stored_outputs),
            place.first_column + len(weight.inputs),
        )
        outer = (weight.copies, rows) if weight.copies > 1 else (rows,)
        shape = outer if weight.kind == "vector" else (*outer, columns)
        if place.is_by_head:
            heads, size = rows // weight.head_stride, len(weight.head_order)
            shape = (heads, columns, size) if weight.name == "key_up" else (heads, size, columns)
        for name, own in [(place.values, shape), *[(place.bias, outer)] * weight.bias]:
            shapes[name] = max(shapes.get(name, ()), own)  # a shared tensor's last weight ends it
    return shapes


def check_tensors(
    spec: ModelSpec, tensors: Mapping[str, Tensor], block_count: int, origin: object
) -> None:
    """That they are exactly this model's, apart from those that it has no use for."""
    shapes = expected_shapes(place_weights(spec, tensors))
    for name, shape in shapes.items():
        if name not in tensors:
            raise _mismatch(origin, f"the file lacks {name}, which its metadata calls for")
        check_type(tensors[name])
        check_shape(tensors[name], shape)
    unused = [f"blk.{index}." for index in range(spec.num_layers, block_count)]  # MTP layers
    for index, layer in enumerate(spec.layers):
        if layer.mixer.kv_from is not None:
            unused += [f"blk.{index}.attn_{part}." for part in ("k", "v", "k_norm")]
    for name in sorted(tensors.keys() - shapes.keys() - {ROPE_FACTORS}):
        if not name.startswith(tuple(unused)):
            raise _mismatch(origin, f"the file holds {name[:80]!r}, which is not supported here")


def check_shape(tensor: Tensor, shape: tuple[int, ...]) -> None:
    """As in ggml, leading dimensions of 1 mean nothing."""
    if (1, 1, 1, *tensor.shape)[-4:] != (1, 1, 1, *shape)[-4:]:
        fault = f"has shape {list(tensor.shape)}, and the metadata calls for {list(shape)}"
        raise _mismatch(tensor.path, f"{tensor.name} {fault}")


def _mismatch(origin: object, fault: str) -> ModelError:
    return ModelError(f"{origin}: {fault}; use a file that llama.cpp's converter wrote")
