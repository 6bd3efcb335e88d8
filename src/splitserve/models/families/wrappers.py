"""Multimodal models whose `text_config` describes one of the families. Only that part is served."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Wrapper:
    text_type: str  # a key of `FAMILIES`
    architectures: tuple[str, ...]
    ties_by_default: bool  # the head is the wrapper's, whatever `text_config` says
    published_code: str | None = None  # as in `Family`
    ignored_keys: tuple[str, ...] = ()  # of `text_config`, which only the text model's head reads


WRAPPERS: Mapping[str, Wrapper] = {
    "qwen3_5": Wrapper("qwen3_5_text", ("Qwen3_5ForConditionalGeneration",), False),
    "qwen3_5_moe": Wrapper("qwen3_5_moe_text", ("Qwen3_5MoeForConditionalGeneration",), False),
    "gemma3": Wrapper(
        "gemma3_text",
        ("Gemma3ForConditionalGeneration",),
        True,
        ignored_keys=("final_logit_softcapping",),
    ),
    "gemma4": Wrapper("gemma4_text", ("Gemma4ForConditionalGeneration",), True),
    "kimi_k25": Wrapper(
        "deepseek_v3",
        ("KimiK25ForConditionalGeneration", "Kimi_K25ForConditionalGeneration"),
        True,
        published_code="modeling_kimi_k25.KimiK25ForConditionalGeneration",
    ),
}
