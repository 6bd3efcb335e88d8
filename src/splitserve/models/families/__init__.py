"""The model families, by their config's `model_type`."""

from collections.abc import Mapping

from splitserve.models.families.base import Family
from splitserve.models.families.deepseek import DEEPSEEK_V3
from splitserve.models.families.gemma3 import GEMMA3
from splitserve.models.families.gemma4 import GEMMA4
from splitserve.models.families.gpt2 import GPT2
from splitserve.models.families.gpt_oss import GPT_OSS
from splitserve.models.families.granite import GRANITE, GRANITE_MOE
from splitserve.models.families.llama import LLAMA, MISTRAL, QWEN2, QWEN3
from splitserve.models.families.mixtral import MINIMAX_M2, MIXTRAL
from splitserve.models.families.opt import OPT
from splitserve.models.families.qwen3_5 import QWEN3_5, QWEN3_5_MOE
from splitserve.models.families.qwen3_moe import QWEN3_MOE

__all__ = ["FAMILIES", "UNSUPPORTED", "Family"]

FAMILIES: Mapping[str, Family] = {
    "llama": LLAMA,
    "mistral": MISTRAL,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "opt": OPT,
    "gpt2": GPT2,
    "granite": GRANITE,
    "granitemoe": GRANITE_MOE,
    "mixtral": MIXTRAL,
    "qwen3_moe": QWEN3_MOE,
    "gpt_oss": GPT_OSS,
    "minimax_m2": MINIMAX_M2,
    "deepseek_v3": DEEPSEEK_V3,
    "kimi_k2": DEEPSEEK_V3,
    "qwen3_5_text": QWEN3_5,
    "qwen3_5_moe_text": QWEN3_5_MOE,
    "gemma3_text": GEMMA3,
    "gemma4_text": GEMMA4,
}

# Well-known types that need an op which no back end has, and what that is.
UNSUPPORTED: Mapping[str, str] = {
    **dict.fromkeys(
        ("deepseek_v32", "deepseek_v4", "glm_moe_dsa", "glm5_next", "glm5_next_text"),
        "sparse attention",
    ),
    **dict.fromkeys(("mamba", "mamba2", "falcon_mamba"), "Mamba layers"),
    **dict.fromkeys(("bamba", "falcon_h1", "granitemoehybrid", "jamba"), "Mamba layers"),
    **dict.fromkeys(("nemotron_h", "nemotron_h_omni", "zamba", "zamba2"), "Mamba layers"),
}
