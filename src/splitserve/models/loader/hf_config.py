"""`config.json` and `generation_config.json`, read without transformers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from splitserve.config.model import DTYPE_BYTES, DType
from splitserve.errors import ModelError
from splitserve.models.families import FAMILIES, Family
from splitserve.models.loader.files import parse, read_json
from splitserve.models.quantization.config import read_quantization, stand_in_for
from splitserve.models.spec import ModelSpec, QuantizationMethod

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"


@dataclass(frozen=True)
class ModelConfig:
    spec: ModelSpec
    dtype: DType  # as declared; the tensors themselves may say otherwise
    eos_token_ids: tuple[int, ...]
    stand_in: QuantizationMethod | None = None  # for dummy weights in a format that is not read


class _EosKeys(msgspec.Struct, frozen=True):
    eos_token_id: int | list[int] | None = None

    @property
    def ids(self) -> list[int]:
        given = self.eos_token_id
        return [given] if isinstance(given, int) else given or []


class _CommonKeys(msgspec.Struct, frozen=True):
    """The keys that mean the same in every family."""

    model_type: str
    architectures: list[str] | None = None
    auto_map: dict[str, Any] | None = None
    quantization_config: dict[str, Any] | None = None
    compression_config: dict[str, Any] | None = None  # once compressed-tensors' name for that
    is_causal: bool = True
    dtype: str | None = None
    torch_dtype: str | None = None  # the older spelling of `dtype`


def read_config(folder: Path, *, dummy_weights: bool = False) -> ModelConfig:
    path = folder / CONFIG
    keys = read_json(path)
    common = parse(keys, _CommonKeys, path)
    family = _family(common, path)
    config = parse(keys, family.config, path)
    try:
        spec = config.spec()
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from None
    stand_in = stand_in_for(common.quantization_config) if dummy_weights else None
    quantization = None if stand_in else read_quantization(path, common.quantization_config)
    spec = msgspec.structs.replace(spec, quantization=quantization)

    eos_ids = parse({"eos_token_id": family.default_eos} | keys, _EosKeys, path).ids
    if (generation := folder / GENERATION_CONFIG).exists():
        eos_ids = parse(read_json(generation), _EosKeys, generation).ids + eos_ids
    declared = common.dtype or common.torch_dtype or (stand_in and "bfloat16")
    return ModelConfig(
        spec=spec,
        dtype=next((dtype for dtype in DTYPE_BYTES if dtype == declared), "float32"),
        eos_token_ids=tuple(dict.fromkeys(eos for eos in eos_ids if 0 <= eos < spec.vocab_size)),
        stand_in=stand_in,
    )


def _family(common: _CommonKeys, path: Path) -> Family:
    family = FAMILIES.get(common.model_type)
    named = common.architectures or []
    if family is None or (named and set(named).isdisjoint(family.architectures)):
        supported = ", ".join(each.architectures[0] for each in FAMILIES.values())
        raise ModelError(
            f"{path}: the architecture {(named or [common.model_type])[0]!r} (model_type "
            f"{common.model_type!r}) is not supported; {supported} are"
        )
    if common.compression_config:
        raise ModelError(
            f"{path}: compression_config is not supported; use the model's unquantised checkpoint"
        )
    if (common.auto_map or {}).get("AutoModelForCausalLM") not in (None, family.published_code):
        raise ModelError(
            f"{path}: auto_map names the model's own code, which is never run; "
            f"remove that key if this is a plain {common.model_type} model"
        )
    if not common.is_causal:
        raise ModelError(f"{path}: is_causal must be true")
    return family
