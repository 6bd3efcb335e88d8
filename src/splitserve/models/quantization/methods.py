"""The configs of FP8, MXFP4, compressed-tensors and ModelOpt checkpoints, each read as rules."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import msgspec

from splitserve.models.loader.files import parse
from splitserve.models.quantization.rules import EVERY_MATRIX, Rule
from splitserve.models.spec import Scheme

_Size = Annotated[int, msgspec.Meta(ge=1, le=1 << 24)]
_GroupSize = Annotated[int, msgspec.Meta(ge=-1, le=1 << 24)]
_Keys = Mapping[str, Any]

_ALL, _HEAD = [EVERY_MATRIX], ["lm_head"]
_MXFP4, _NVFP4 = Scheme(codes="mxfp4", span=32), Scheme(codes="nvfp4", span=16)


def _in_blocks(scheme: Scheme, height: int, span: int) -> Scheme | str:
    """Kernels change scales only at multiples of 32 inputs."""
    if span % 32:
        return f"a scale for each {span} inputs, and not a multiple of 32"
    return msgspec.structs.replace(scheme, height=height, span=span)


class _TransformersKeys(msgspec.Struct, frozen=True):
    modules_to_not_convert: list[str] | None = None
    ignored_layers: list[str] | None = None
    weight_block_size: tuple[_Size, _Size] | None = None
    fmt: str | None = None
    expert_dtype: str | None = None

    @property
    def left_out(self) -> Rule:
        return Rule([*_HEAD, *(self.modules_to_not_convert or self.ignored_layers or ())], None)


def _fp8(keys: _Keys, origin: object) -> list[Rule]:
    given = parse(keys, _TransformersKeys, origin)
    fp8, block = Scheme(codes="fp8"), given.weight_block_size
    scheme = _in_blocks(fp8, *block) if block else fp8
    if given.fmt not in (None, "e4m3", "float8_e4m3fn"):
        scheme = f"FP8 in the format {given.fmt!r}"
    rules = [given.left_out, Rule(_ALL, scheme)]
    if given.expert_dtype not in (None, "fp8"):
        rules.insert(1, Rule(["*.experts"], f"the expert_dtype {given.expert_dtype!r}"))
    return rules


def _mxfp4(keys: _Keys, origin: object) -> list[Rule]:
    return [parse(keys, _TransformersKeys, origin).left_out, Rule(["*.experts"], _MXFP4)]


class _CompressedWeights(msgspec.Struct, frozen=True):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    group_size: _GroupSize | None = None
    block_structure: tuple[_Size, _Size] | str | None = None
    actorder: str | bool | None = None

    def scheme(self, origin: object) -> Scheme | str:
        group = None if self.group_size == -1 else self.group_size or None
        block = self.block_structure or (group and (1, group))
        if isinstance(block, str):  # as in "128x128"
            block = parse(block.split("x"), tuple[_Size, _Size], origin)
        match self.type.lower(), self.num_bits:
            case "int", 4 | 8:
                codes = Scheme(codes="int4" if self.num_bits == 4 else "int8")
            case "float", 8 if self.symmetric:
                codes = Scheme(codes="fp8")
            case "float", 4 if self.symmetric and group in (16, 32):
                return _NVFP4 if group == 16 else _MXFP4
            case _:
                return f"{self.num_bits}-bit weights of the type {self.type!r}"
        # With the actorder "weight" or "static", a group's inputs are neighbours again.
        act_order = bool(group) and str(self.actorder).lower() in ("group", "dynamic", "true")
        if codes.codes != "fp8" and not self.block_structure:
            return Scheme(
                codes=codes.codes, span=group, zeros=not self.symmetric, act_order=act_order
            )
        if act_order or not self.symmetric:
            return "act-order or zero points, in FP8 or in blocks"
        return _in_blocks(codes, *block) if block else codes


class _CompressedGroup(msgspec.Struct, frozen=True):
    targets: list[str] = []
    weights: _CompressedWeights | None = None
    format: str | None = None


class _Sparsity(msgspec.Struct, frozen=True):
    format: str = "dense"  # which is zeros among the other values


class _CompressedKeys(msgspec.Struct, frozen=True):
    config_groups: dict[str, _CompressedGroup] | None = None
    ignore: list[str] | None = None
    format: str | None = None
    sparsity_config: _Sparsity | None = None
    transform_config: dict[str, Any] | None = None


_COMPRESSED_FORMATS = (
    *(None, "dense", "mixed-precision"),
    *(f"{each}-quantized" for each in ("int", "float", "naive", "mxfp8")),
    *(f"{each}pack-quantized" for each in ("", "nvfp4-", "mxfp4-")),
)


def _compressed_tensors(keys: _Keys, origin: object) -> list[Rule]:
    given = parse(keys, _CompressedKeys, origin)
    if given.transform_config:
        return [Rule(_ALL, "a transform (transform_config)")]
    if given.sparsity_config and given.sparsity_config.format != "dense":
        return [Rule(_ALL, f"sparsity in the format {given.sparsity_config.format!r}")]
    # As in the library, a module's name wins over a pattern, and that over the name of its class.
    names: list[Rule] = []
    patterns: list[Rule] = []
    classes: list[Rule] = []
    for group in (given.config_groups or {}).values():
        scheme = group.weights.scheme(origin) if group.weights else None
        if (layout := group.format or given.format) not in _COMPRESSED_FORMATS:
            scheme = f"the format {layout!r}"
        plain = [t for t in group.targets if t != EVERY_MATRIX and not t.startswith("re:")]
        names.append(Rule(plain, scheme))
        patterns += (Rule([t], scheme) for t in group.targets if t.startswith("re:"))
        classes.append(Rule([t for t in group.targets if t == EVERY_MATRIX], scheme))
    patterns.sort(key=lambda rule: rule.targets[0])
    return [Rule(given.ignore or (), None), *names, *patterns, *classes]


class _Algorithm(msgspec.Struct, frozen=True):
    quant_algo: str | None = None
    group_size: _Size | None = None

    def scheme(self) -> Scheme | str | None:
        match self.quant_algo and self.quant_algo.upper(), self.group_size:
            case None, _:
                return None
            case "FP8" | "FP8_PER_CHANNEL_PER_TOKEN", _:
                return Scheme(codes="fp8")
            case "FP8_PB_WO", size:
                return _in_blocks(Scheme(codes="fp8"), size or 128, size or 128)
            case "NVFP4" | "W4A16_NVFP4", None | 16:
                return _NVFP4
        groups = f" in groups of {self.group_size}" if self.group_size else ""
        return f"the quant_algo {self.quant_algo!r}{groups}"


class _ModelOptKeys(_Algorithm, frozen=True):
    exclude_modules: list[str] | None = None
    ignore: list[str] | None = None
    quantized_layers: dict[str, _Algorithm] | None = None


def _modelopt(keys: _Keys, origin: object) -> list[Rule]:
    given = parse(keys, _ModelOptKeys, origin)
    if not given.quantized_layers:
        left_out = [*(given.exclude_modules or ()), *(given.ignore or ())]
        return [Rule(left_out or _HEAD, None), Rule(_ALL, given.scheme())]
    layers = defaultdict(list)
    for name, algorithm in given.quantized_layers.items():
        layers[algorithm.scheme()].append(name)
    return [Rule(names, scheme) for scheme, names in layers.items()]


# By `quant_method`.
METHODS: Mapping[str, Callable[[_Keys, object], list[Rule]]] = {
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "mxfp4": _mxfp4,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
}
