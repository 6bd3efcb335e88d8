"""From the `--profile` argument to costs."""

import dataclasses
import json
import os
from typing import Any

from splitserve.planning.costs.base import Costs
from splitserve.planning.costs.distserve_profile import import_costs
from splitserve.planning.costs.profile_file import FORMAT, Profile, check_subject, parse_profile
from splitserve.planning.costs.roofline import GPUS, estimate
from splitserve.spec.config import EngineConfig
from splitserve.spec.errors import ConfigError
from splitserve.spec.model import DType, ModelSource
from splitserve.spec.ranks import DeviceName
from splitserve.spec.textfile import read_text


def load_costs(profile: str, config: EngineConfig, model: ModelSource) -> Costs:
    """Only the model's config is used, so it may have been found without its weights."""
    costs = _load(profile, config, model)
    if config.device not in ("auto", costs.hardware.device):
        raise ConfigError(
            f"--device is {config.device}, but {profile} is for {costs.hardware.name}"
        )
    if windows := [window for window in model.spec.windows if window]:
        note = f"attention's window is left out, so contexts past {min(windows):,} tokens cost less"
        costs = dataclasses.replace(costs, notes=(*costs.notes, note))
    return costs


def read_profile(path: str, config: EngineConfig, model: ModelSource) -> Profile:
    """One of our own, which must be for this model as `config` would run it."""
    document = _read_object(path)
    if document.get("format") != FORMAT:
        raise ConfigError(f"{path} was not saved by `splitserve profile`")
    return _checked(document, path, config, model)


def served_dtype(config: EngineConfig, model: ModelSource, device: DeviceName) -> DType:
    dtype = model.stored_dtype if config.dtype == "auto" else config.dtype
    return "bfloat16" if dtype == "float16" and device == "cpu" else dtype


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
    document = _read_object(profile)
    if document.get("format") == FORMAT:
        return _checked(document, profile, config, model).costs(model)
    return import_costs(document, profile, model, on_gpu)


def _checked(
    document: dict[str, Any], path: str, config: EngineConfig, model: ModelSource
) -> Profile:
    profile = parse_profile(document, path)
    check_subject(
        profile.subject, model, served_dtype(config, model, profile.hardware.device), path
    )
    return profile


def _read_object(path: str) -> dict[str, Any]:
    text = read_text(path)
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path}, line {error.lineno}: not JSON: {error.msg}") from None
    except (RecursionError, ValueError):
        raise ConfigError(
            f"{path} is not a profile: it nests too deeply, or a number is too long"
        ) from None
    if not isinstance(document, dict):
        raise ConfigError(f"{path} is not a profile: it holds no JSON object")
    return document
