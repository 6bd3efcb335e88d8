"""How a checkpoint says that it is quantised, and what `--quantization` does to that."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from splitserve.errors import ModelError
from splitserve.models.loader.files import parse, read_json
from splitserve.models.spec import Quantization, QuantizationMethod

# What AutoGPTQ and AutoAWQ wrote before `config.json` had a place for it, and write still.
_PACKER_FILES = ("quantize_config.json", "quant_config.json")
_MODELOPT_FILE = "hf_quant_config.json"
SETTINGS_FILES = (*_PACKER_FILES, _MODELOPT_FILE)

_ZERO_OFFSETS = {("gptq", "gptq"): 1, ("gptq", "gptq_v2"): 0, ("awq", "gemm"): 0}
_USUAL_GROUP_SIZE = 128
_UNREAD_BITS = {"fp8": 8, "fbgemm_fp8": 8, "mxfp4": 4, "nvfp4": 4}
_FOUR_BIT_ALGORITHM = re.compile("FP4|INT4|W4A")
_ADVICE = "use a checkpoint in AWQ's GEMM format, in GPTQ's, or unquantised"

_GroupSize = Annotated[int, msgspec.Meta(ge=-1, le=1 << 24)]


class _QuantizationKeys(msgspec.Struct, frozen=True):
    """Every quantiser's keys. Symmetry is not among them: zero points are stored either way."""

    quant_method: str | None = None
    method: str | None = None
    checkpoint_format: str | None = None
    format: str | None = None
    version: str | None = None  # AWQ's word for the format
    bits: Annotated[float, msgspec.Meta(ge=0, le=64)] | None = None
    w_bit: Annotated[int, msgspec.Meta(ge=0, le=64)] | None = None
    group_size: _GroupSize | None = None
    q_group_size: _GroupSize | None = None
    desc_act: bool | None = None
    lm_head: bool | None = None
    meta: dict[str, Any] | None = None
    # Read only to be refused.
    load_in_4bit: bool = False
    load_in_8bit: bool = False
    is_marlin_format: bool = False
    backend: str | None = None
    pack_dtype: str | None = None
    dynamic: dict[str, Any] | None = None
    rotation: Any = None
    adapter: Any = None


class _Bits(msgspec.Struct, frozen=True):
    num_bits: int = 8


class _Group(msgspec.Struct, frozen=True):
    weights: _Bits | None = None


class _Algorithm(msgspec.Struct, frozen=True):
    quant_algo: str | None = None


class _UnreadKeys(_Algorithm, frozen=True):
    """How compressed-tensors and ModelOpt give their weights' widths."""

    config_groups: dict[str, _Group] | None = None
    quantized_layers: dict[str, _Algorithm] | None = None


def read_quantization(config: Path, embedded: Mapping[str, Any] | None) -> Quantization | None:
    """`embedded` is the config's `quantization_config`."""
    keys, origin = _settings(config, embedded)
    if not keys:
        return None
    settings = parse(keys, _QuantizationKeys, origin)
    try:
        return _scheme(settings)
    except ModelError as unsupported:
        advice = _ADVICE
        if stand_in_for(config, embedded):
            advice += ", or measure its shape with --load-format dummy"
        raise ModelError(f"{origin}: {unsupported} is not supported; {advice}") from None


def stand_in_for(config: Path, embedded: Mapping[str, Any] | None) -> QuantizationMethod | None:
    """For a format that can't be read, one whose weights take as many bits.

    Of a mix, the narrowest counts: those are the experts or the MLPs, which are most of a model.
    """
    keys, origin = _settings(config, embedded)
    method = str(keys.get("quant_method")).lower()
    bits = _UNREAD_BITS.get(method)
    if method in ("compressed-tensors", "modelopt"):
        given = parse(keys, _UnreadKeys, origin)
        groups = [each.weights for each in (given.config_groups or {}).values()]
        names = [each.quant_algo for each in (given, *(given.quantized_layers or {}).values())]
        widths = [4 if _FOUR_BIT_ALGORITHM.search(name) else 8 for name in names if name]
        bits = min([*widths, *(each.num_bits for each in groups if each)], default=None)
    return None if bits is None else "gptq" if bits <= 4 else "int8"


def _settings(config: Path, embedded: Mapping[str, Any] | None) -> tuple[dict[str, Any], object]:
    """The keys, and where they are from. The config's win over those of a file beside it."""
    beside = next(filter(os.path.lexists, map(config.with_name, SETTINGS_FILES)), None)
    keys = read_json(beside) if beside else {}
    if beside and beside.name == _MODELOPT_FILE:
        inner = parse(keys.get("quantization") or {}, dict[str, Any], beside)
        keys = {"quant_method": "modelopt"} | inner if inner.get("quant_algo") else {}
    return keys | dict(embedded or {}), f"{config}: quantization_config" if embedded else beside


def apply_option(
    stored: Quantization | None,
    option: QuantizationMethod | None,
    name: str,
    *,
    dummy_weights: bool,
) -> Quantization | None:
    if option is None or (stored and stored.method == option):
        return stored
    if stored:
        raise ModelError(
            f"{name} is quantised with {stored.method}, not {option}; leave out --quantization"
        )
    if option == "int8":
        return Quantization(method="int8", bits=8)
    if dummy_weights:  # there is no checkpoint to contradict it
        return Quantization(method=option, bits=4, group_size=_USUAL_GROUP_SIZE)
    raise ModelError(
        f"{name} is not quantised, and --quantization {option} only confirms a checkpoint's "
        "format; leave it out, or use --quantization int8"
    )


def _scheme(given: _QuantizationKeys) -> Quantization:
    """Raises the name of whatever is not supported."""
    method = _method(given)
    usual = (given.version or "gemm") if method == "awq" else "gptq"
    layouts = {each.lower() for each in (given.checkpoint_format, given.format) if each}
    if method == "awq" or not layouts:
        layouts.add(usual.lower())
    if given.is_marlin_format:
        layouts = {"marlin"}
    if given.backend == "llm-awq":
        layouts = {"llm-awq"}
    if (method, layout := " and ".join(sorted(layouts))) not in _ZERO_OFFSETS:
        raise ModelError(f"{method.upper()} in the format {layout!r}")

    bits = given.bits or given.w_bit or 4
    if bits != 4 and (method, bits) != ("gptq", 8):
        raise ModelError(f"{bits:g}-bit {method.upper()}")
    if given.pack_dtype not in (None, "int32", "torch.int32"):
        raise ModelError(f"the pack_dtype {given.pack_dtype!r}")
    for key in ("rotation", "adapter"):
        if getattr(given, key):
            raise ModelError(f"the setting {key!r}")
    # A pattern that starts with "-:" leaves layers in floats, which their tensors show.
    if not all(pattern.startswith("-:") for pattern in given.dynamic or ()):
        raise ModelError("'dynamic' with other settings for some layers")
    group_size = given.group_size or given.q_group_size or _USUAL_GROUP_SIZE
    return Quantization(
        method=method,
        bits=4 if bits == 4 else 8,
        group_size=None if group_size == -1 else group_size,
        act_order=method == "gptq" and bool(given.desc_act),
        zero_offset=_ZERO_OFFSETS[method, layout],
        zeros_borrow="gptqmodel" in str((given.meta or {}).get("quantizer")).lower(),
        head=bool(given.lm_head),
    )


def _method(given: _QuantizationKeys) -> Literal["awq", "gptq"]:
    named = given.quant_method or given.method
    if named is None:  # the oldest files are known by their keys
        if given.load_in_4bit or given.load_in_8bit:
            named = "bitsandbytes"
        elif given.w_bit or given.bits:
            named = "awq" if given.w_bit else "gptq"
    match named and named.lower():
        case "awq":
            return "awq"
        case "gptq":
            return "gptq"
    raise ModelError(f"quantisation with {repr(named) if named else 'an unnamed method'}")
