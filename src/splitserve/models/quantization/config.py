"""How a checkpoint says that it is quantised, and what `--quantization` does to that."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import replace

from splitserve.config.model import QuantizationMethod
from splitserve.errors import ModelError
from splitserve.models.loader.files import parse, read_json
from splitserve.models.quantization.methods import METHODS
from splitserve.models.quantization.rules import resolve, summarize
from splitserve.models.spec import ModelSpec, Quantization, Scheme

# What AutoGPTQ and AutoAWQ wrote before `config.json` had a place for it, and write still.
_PACKER_FILES = ("quantize_config.json", "quant_config.json")
_MODELOPT_FILE = "hf_quant_config.json"
SETTINGS_FILES = (*_PACKER_FILES, _MODELOPT_FILE)

_ZERO_OFFSETS = {("gptq", "gptq"): 1, ("gptq", "gptq_v2"): 0, ("awq", "gemm"): 0}
_USUAL_GROUP_SIZE = 128
_INT8 = Quantization(method="int8", bits=8)

_GroupSize = Annotated[int, msgspec.Meta(ge=-1, le=1 << 24)]


class _QuantizationKeys(msgspec.Struct, frozen=True):
    """AWQ's and GPTQ's keys. Symmetry is not among them: zero points are stored either way."""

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


def with_quantization(
    spec: ModelSpec, config: Path, embedded: Mapping[str, Any] | None
) -> ModelSpec:
    """`embedded` is the config's `quantization_config`."""
    keys, origin = _settings(config, embedded)
    if not keys:
        return spec
    method = str(keys.get("quant_method")).lower()
    if method in METHODS:
        rules = METHODS[method](keys, origin)
        try:
            return replace(spec, block_quantization=resolve(spec, method, rules))
        except ModelError as error:
            raise ModelError(f"{origin}: {error}") from None
    settings = parse(keys, _QuantizationKeys, origin)
    try:
        return replace(spec, quantization=_scheme(settings))
    except ModelError as unsupported:
        raise ModelError(
            f"{origin}: {unsupported} is not supported; "
            "docs/quantization.md lists the formats that are"
        ) from None


def _settings(config: Path, embedded: Mapping[str, Any] | None) -> tuple[dict[str, Any], object]:
    """The keys, and where they are from. The config's win over those of a file beside it."""
    beside = next(filter(os.path.lexists, map(config.with_name, SETTINGS_FILES)), None)
    keys = read_json(beside) if beside else {}
    if beside and beside.name == _MODELOPT_FILE:
        inner = parse(keys.get("quantization") or {}, dict[str, Any], beside)
        keys = {"quant_method": "modelopt"} | inner if inner.get("quant_algo") else {}
    return keys | dict(embedded or {}), f"{config}: quantization_config" if embedded else beside


def apply_option(
    spec: ModelSpec, option: QuantizationMethod | None, name: str, *, dummy_weights: bool
) -> ModelSpec:
    stored = spec.any_quantization
    if option is None or (stored and option in (stored.method, spec.quantization_name)):
        return spec
    if stored and not (dummy_weights and spec.block_quantization):
        raise ModelError(
            f"{name} is quantised with {stored.method}, not {option}; leave out --quantization"
        )
    spec = replace(spec, block_quantization=None)
    if option == "int8":
        return replace(spec, quantization=_INT8)
    if option == "fp8":
        fp8 = Scheme(codes="fp8")
        blocks = summarize("fp8", ((each, fp8) for each in spec.weights() if _INT8.covers(each)))
        return replace(spec, block_quantization=blocks and replace(blocks, at_load=True))
    if dummy_weights and option in ("awq", "gptq"):  # there is no checkpoint to contradict it
        scheme = Quantization(method=option, bits=4, group_size=_USUAL_GROUP_SIZE)
        return replace(spec, quantization=scheme)
    raise ModelError(
        f"{name} is {f'quantised with {stored.method}' if stored else 'not quantised'}, and "
        f"--quantization {option} only confirms a checkpoint's format; leave it out, or use "
        "--quantization int8 or fp8"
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
