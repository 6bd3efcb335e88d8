"""Speculative decoding's options. They have vLLM's keys."""

import math
from typing import Annotated, Any

import msgspec

from splitserve.config.text_files import parse_json_object
from splitserve.errors import ConfigError

MOST_DRAFTS = 32  # for one stream in one step
_FLAG = "--speculative-config"


class SpeculationConfig(msgspec.Struct, frozen=True, kw_only=True):
    num_speculative_tokens: int = MOST_DRAFTS
    draft_model: str | None = None  # as the user named it
    tpot_s: float = math.inf
    reads_text: bool = True  # a simulated request has none


class _Keys(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    method: str | None = None
    model: str | None = None
    num_speculative_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None


# What vLLM has users tune. Here it is learned, or follows the model.
_TUNING_KEYS = (
    "prompt_lookup_min", "prompt_lookup_max", "suffix_decoding_max_tree_depth",
    "suffix_decoding_max_cached_requests", "suffix_decoding_max_spec_factor",
    "suffix_decoding_min_token_prob", "disable_by_batch_size", "draft_tensor_parallel_size",
)  # fmt: skip
_FROM_TEXT = ("ngram", "suffix")


def parse_speculative_config(text: str | None, tpot_s: float) -> SpeculationConfig:
    given: dict[str, Any] = {} if text is None else parse_json_object(text.encode(), _FLAG)
    try:
        keys = msgspec.convert({k: v for k, v in given.items() if k not in _TUNING_KEYS}, _Keys)
    except msgspec.ValidationError as error:
        raise ConfigError(
            f"{_FLAG}: {error}; its keys are method, model and num_speculative_tokens"
        ) from None
    model = None if keys.model in _FROM_TEXT else keys.model
    if keys.method not in (None, "draft_model", *_FROM_TEXT):
        raise ConfigError(
            f"{_FLAG}: the method {keys.method!r} is not supported; "
            "use ngram, suffix or draft_model"
        )
    if keys.method and (keys.method == "draft_model") != bool(model):
        need = "takes no model" if model else "needs a model"
        raise ConfigError(f"{_FLAG}: the method {keys.method} {need}")
    most = min(keys.num_speculative_tokens or MOST_DRAFTS, MOST_DRAFTS)
    return SpeculationConfig(num_speculative_tokens=most, draft_model=model or None, tpot_s=tpot_s)
