"""The sampling that a model's author recommends, in `generation_config.json`."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from splitserve.frontend.params import SamplingParams
from splitserve.models.config import GENERATION_CONFIG
from splitserve.models.files import read_json
from splitserve.spec.errors import InvalidRequestError

_log = logging.getLogger("splitserve")

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class Defaults:
    sampling: Mapping[str, Any] = field(default_factory=dict)  # keywords for `SamplingParams`
    max_tokens: int | None = None  # for a request that sets no limit

    def params(self) -> SamplingParams:
        limit = {"max_tokens": self.max_tokens} if self.max_tokens else {}
        return SamplingParams(**{**self.sampling, **limit})


def read_defaults(folder: str) -> Defaults:
    path = Path(folder, GENERATION_CONFIG)
    keys = read_json(path) if path.exists() else {}
    usable = {}
    for key, name in {**{n: n for n in _SAMPLING}, "max_new_tokens": "max_tokens"}.items():
        if keys.get(key) is None:
            continue
        try:
            usable[name] = getattr(SamplingParams(**{name: keys[key]}), name)
        except InvalidRequestError as error:
            _log.warning("ignoring %s in %s: %s", key, path, error)
    if usable:
        _log.info("sampling defaults are the model's: %s (see --generation-config)", usable)
    max_tokens = usable.pop("max_tokens", None)
    return Defaults(usable, max_tokens or None)
