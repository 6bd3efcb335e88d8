"""From the `--profile` argument to costs."""

import dataclasses
import os
from typing import Any

import msgspec

from splitserve.config.device import DeviceName
from splitserve.config.engine import EngineConfig
from splitserve.config.model import DType
from splitserve.config.parallel import Layout
from splitserve.config.text_files import parse_json_object, read_text
from splitserve.errors import ConfigError
from splitserve.models.footprint import cache_bytes
from splitserve.models.spec import ModelSource
from splitserve.planning.costs.base import Costs
from splitserve.planning.costs.curves import Curves
from splitserve.planning.costs.distserve_profile import import_costs
from splitserve.planning.costs.profile_file import FORMAT, VERSION, Profile, check_subject
from splitserve.planning.costs.roofline import GPUS, estimate
from splitserve.protocol.step_shape import decode_shape, prefill_shape

# A simulation's own time grows with the time that it simulates, so an absurd figure would hang it.
_PROBE_TOKENS = 128
_LONGEST_PROBE_S = 3600


def load_costs(profile: str, config: EngineConfig, model: ModelSource) -> Costs:
    """Only the model's config is used, so it may have been found without its weights."""
    costs = _load(profile, config, model)
    if costs.origin != "estimated":
        _check_plausible(costs, model, profile)
    if config.device not in ("auto", costs.hardware.device):
        raise ConfigError(
            f"--device is {config.device}, but {profile} is for {costs.hardware.name}"
        )
    windows = [window for layer in model.spec.layers if (window := layer.mixer.cache.window)]
    if windows and not _models_windows(costs):
        note = f"contexts past the window of {min(windows):,} tokens take less time than predicted"
        costs = dataclasses.replace(costs, notes=(*costs.notes, note))
    return costs


def read_profile(path: str, config: EngineConfig, model: ModelSource) -> Profile:
    """A file from `splitserve profile`, which must be for this model as `config` would run it."""
    document = parse_json_object(read_text(path), path)
    if document.get("format") != FORMAT:
        raise ConfigError(f"{path} was not saved by `splitserve profile`")
    return _parse(document, path, config, model)


def served_dtype(config: EngineConfig, model: ModelSource, device: DeviceName) -> DType:
    dtype = model.stored_dtype if config.dtype == "auto" else config.dtype
    return "bfloat16" if dtype == "float16" and device == "cpu" else dtype


def _models_windows(costs: Costs) -> bool:
    if isinstance(costs.steps, Curves):
        return all(curve.within_windows for curve in costs.steps.curves)
    return costs.origin == "estimated"


def _load(profile: str, config: EngineConfig, model: ModelSource) -> Costs:
    on_gpu = served_dtype(config, model, "cuda")
    path = os.path.expanduser(profile)
    if not os.path.isfile(path) and (gpu := GPUS.get(profile.upper())):
        return estimate(gpu, model.spec, on_gpu)
    if not os.path.exists(path):
        raise ConfigError(
            f"there is no file {profile!r}; --profile is a file from `splitserve profile`, one in "
            f"DistServe's format, or a GPU to estimate for: {', '.join(GPUS)}"
        )
    document = parse_json_object(read_text(profile), profile)
    if document.get("format") == FORMAT:
        return _parse(document, profile, config, model).costs(model)
    return import_costs(document, profile, model, on_gpu)


def _parse(
    document: dict[str, Any], path: str, config: EngineConfig, model: ModelSource
) -> Profile:
    version = document.get("version")
    if type(version) is not int or version < 1:
        raise ConfigError(f"{path} is a broken profile: it has no version; measure it again")
    if version > VERSION:
        raise ConfigError(
            f"{path} is a profile of version {version}, and this splitserve reads up to {VERSION}; "
            "upgrade splitserve, or measure it again"
        )
    try:
        profile = msgspec.convert(document, Profile)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{path} is a broken profile: {error}; measure it again") from None
    dtype = served_dtype(config, model, profile.hardware.device)
    check_subject(profile.subject, model, dtype, path)
    return profile


def _check_plausible(costs: Costs, model: ModelSource, path: str) -> None:
    host, tokens = costs.host, _PROBE_TOKENS
    kv_bytes = cache_bytes(model.spec, costs.dtype, tokens)
    around_s = sum(msgspec.structs.astuple(host)) + tokens * host.prompt_token_s
    around_s += max(costs.transfer_s(kv_bytes, same_node=same) for same in (True, False))
    for layout in filter(costs.supports, map(Layout, range(1, min(model.spec.num_heads, 64) + 1))):
        [step] = costs.stages(layout)
        steps_s = step(prefill_shape(tokens)), step(decode_shape(1, tokens))
        if min(steps_s) < 1e-9 or around_s + sum(steps_s) > _LONGEST_PROBE_S:
            takes = "no time" if min(steps_s) < 1e-9 else f"{around_s + sum(steps_s):.3g} s"
            raise ConfigError(
                f"by {path}, a prompt of {tokens} tokens and one more step take {takes} at TP "
                f"{layout.tp}; check the units of its figures, or measure it again"
            )
