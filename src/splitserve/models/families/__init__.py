"""The model families, by their config's `model_type`."""

from collections.abc import Mapping

from splitserve.models.families.base import Family
from splitserve.models.families.gpt2 import GPT2
from splitserve.models.families.llama import LLAMA, MISTRAL, QWEN2, QWEN3
from splitserve.models.families.opt import OPT

__all__ = ["FAMILIES", "Family"]

FAMILIES: Mapping[str, Family] = {
    "llama": LLAMA,
    "mistral": MISTRAL,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "opt": OPT,
    "gpt2": GPT2,
}
