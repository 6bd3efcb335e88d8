"""Tiny random checkpoints in transformers' format, and the names of the real ones."""

import functools
import json
import math
import random
from pathlib import Path

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
GRANITE_MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"

VOCAB_SIZE = 512
BOS, EOS = "<s>", "</s>"
BOS_ID, EOS_ID = 0, 1
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role == 'system' and not loop.first %}"
    "{{ raise_exception('a system message must come first') }}{% endif %}"
    "[{{ message.role }}] {{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
PROSE = """\
The harbour town woke early. Before the sun had cleared the hills, the fishing boats were already \
heading out past the lighthouse, and the baker on the corner had set the first loaves in the \
window to cool. Children walked to school along the sea wall, stopping to watch the gulls fight \
over scraps from the market.

A hundred years ago the town had been much larger. Ships came from all over the world to load \
timber, wool and salted fish, and the streets near the water were full of sailors speaking a dozen \
languages. Then the railway was built through the next valley, and the trade slowly moved away. \
Many families left to find work in the city, and their houses stood empty for years.

Today most people make their living from visitors. In summer the hotels are full, and it can be \
hard to find a table for dinner. Scientists come too, because the bay is one of the few places \
where whales can be seen from the shore. They measure the temperature of the water every morning, \
and they have found that it is rising by about one degree every thirty years. Nobody knows yet \
what this will mean for the fish, or for the people who still depend on them.
"""


def make_llama(folder, *, seed=0, **config):
    """Save a Llama in `folder` and return its path. `config` overrides `LlamaConfig`'s keys."""
    from transformers import LlamaConfig, LlamaForCausalLM

    defaults = {
        "hidden_size": 144,
        "intermediate_size": 200,
        "num_hidden_layers": 6,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "max_position_embeddings": 2048,
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": True,
    }
    return _save(LlamaForCausalLM(LlamaConfig(**_SHARED | defaults | config)), folder, seed)


def make_gpt2(folder, *, seed=0, **config):
    """Save a GPT-2 in `folder` and return its path. `config` overrides `GPT2Config`'s keys."""
    from transformers import GPT2Config, GPT2LMHeadModel

    defaults = {"n_embd": 96, "n_layer": 4, "n_head": 6, "n_positions": 1024}
    return _save(GPT2LMHeadModel(GPT2Config(**_SHARED | defaults | config)), folder, seed)


_GRANITE = {
    "embedding_multiplier": 2.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.15,
    "logits_scaling": 1.5,
    "rms_norm_eps": 0.05,  # large enough to show whether it is scaled with the residual
    "tie_word_embeddings": True,
}
_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 96}
_QWEN3_5 = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    # Or the norm of a head whose result is nearly zero would magnify its rounding error.
    "rms_norm_eps": 1e-3,
}
_GEMMA = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 32,
    "sliding_window": 12,
    "pad_token_id": None,
}
_FAMILY_DEFAULTS = {
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "kv_lora_rank": 64,
        "q_lora_rank": 32,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 16,
        "v_head_dim": 24,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 64,
        "n_routed_experts": 6,
        "num_experts_per_tok": 2,
        "n_group": 3,
        "topk_group": 2,
    },
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5
    | {"num_experts": 5, "num_experts_per_tok": 2}
    | {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 96},
    "gemma3_text": _GEMMA | {"query_pre_attn_scalar": 24},
    "gemma4_text": _GEMMA | {"global_head_dim": 64, "hidden_size_per_layer_input": 0},
    "granite": _GRANITE,
    "granitemoe": _GRANITE | _EXPERTS,
    "mixtral": _EXPERTS,
    "qwen3_moe": _EXPERTS | {"moe_intermediate_size": 64, "norm_topk_prob": True, "head_dim": 32},
    "gpt_oss": _EXPERTS | {"head_dim": 32, "sliding_window": 12, "swiglu_limit": 1.5},
    "minimax_m2": _EXPERTS | {"head_dim": 32, "partial_rotary_factor": 0.5},
}


def make_model(folder, model_type, *, seed=0, fused=False, **config):
    """Save a model of any family. Its sizes suit a 4-bit packer, and no even split of 3.

    Experts are saved as the family publishes them, or if `fused` as transformers holds them.
    """
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_config(_tiny_config(model_type, config))
    return _save(model, folder, seed, fused)


def _tiny_config(model_type, config):
    from transformers import AutoConfig

    defaults = {
        "hidden_size": 96,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "max_position_embeddings": 256,
    }
    if model_type == "opt":
        defaults |= {"ffn_dim": 160}
    elif model_type != "gpt2":
        defaults |= {"intermediate_size": 160, "num_key_value_heads": 2}
    defaults |= _FAMILY_DEFAULTS.get(model_type, {})
    return AutoConfig.for_model(model_type, **_SHARED | defaults | config)


_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
_VISION = _TOWER | {"num_attention_heads": 2}
_QWEN_VISION = {"vision_config": _VISION | {"out_hidden_size": 96, "num_position_embeddings": 4}}
_WRAPPERS = {
    "qwen3_5_text": ("qwen3_5", _QWEN_VISION),
    "qwen3_5_moe_text": ("qwen3_5_moe", _QWEN_VISION),
    "gemma3_text": (
        "gemma3",
        {"vision_config": _VISION | {"image_size": 32}, "mm_tokens_per_image": 4},
    ),
    "gemma4_text": (
        "gemma4",
        {
            "vision_config": _VISION | {"num_key_value_heads": 2, "position_embedding_size": 4},
            "audio_config": {"hidden_size": 32, "num_hidden_layers": 1, "output_proj_dims": 32},
        },
    ),
    "deepseek_v3": (
        "kimi_k25",
        {
            "vision_config": _VISION | {"pos_emb_height": 2, "pos_emb_width": 2},
            "projection_hidden_size": 32,
        },
    ),
}


def make_multimodal(model_type, *, seed=0, **config):
    """transformers' multimodal model around `make_model`'s, to run or to save."""
    from transformers import AutoConfig, AutoModelForImageTextToText

    (wrapper, towers), text = _WRAPPERS[model_type], _tiny_config(model_type, config)
    text.pad_token_id, tied = BOS_ID, text.tie_word_embeddings  # Gemma 4 needs one
    whole = AutoConfig.for_model(wrapper, text_config=text, tie_word_embeddings=tied, **towers)
    model = AutoModelForImageTextToText.from_config(whole)
    randomize(model, seed)
    return model.eval().requires_grad_(False)


_SHARED = {"vocab_size": VOCAB_SIZE, "bos_token_id": BOS_ID, "eos_token_id": EOS_ID}


def randomize(model, seed):
    """Give one of transformers' models, on any device, weights that all shape its output."""
    import torch

    generator = torch.Generator(model.device).manual_seed(seed)
    for name, parameter in model.named_parameters():
        mean, spread = _distribution(name, parameter.shape, model.config.model_type)
        parameter.data.normal_(mean, spread, generator=generator)
        if name.endswith("fc2.weight"):  # as below
            parameter.data -= parameter.data.mean(1, keepdim=True)
        if name.endswith("mlp.c_proj.weight"):  # or GELU's mean would drown the context
            parameter.data -= parameter.data.mean(0)
    for name, buffer in model.named_buffers():
        if name.endswith("correction_bias"):
            buffer.normal_(0, 0.05, generator=generator)
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.6, 1.2, generator=generator)


def _save(model, folder, seed, fused=False):
    from transformers.utils import logging

    randomize(model, seed)
    logging.disable_progress_bar()
    model.save_pretrained(folder, save_original_format=not fused)
    _tokenizer().save_pretrained(folder)
    return str(folder)


def _distribution(name, shape, family):
    """Scales at which every part of the model shapes the output.

    With transformers' own, attention is flat and a tied model repeats its last token for ever.
    """
    adds_one = family.startswith(("qwen3_5", "gemma3")) and "linear_attn" not in name
    offset = float(adds_one)  # to a norm's stored weight
    if name.endswith((".bias", "_bias")):
        return 0.0, 0.05
    if name.endswith(".sinks"):
        return 2.0, 1.0
    if name.endswith(("model.norm.weight", "ln_f.weight", "decoder.final_layer_norm.weight")):
        return -offset, 1.0  # mixed signs, so that a tied head does not favour the token just read
    if name.endswith("A_log"):
        return -2.5, 1.0  # so that a state remembers tens of tokens
    if family.startswith("gemma4") and name.endswith(("q_norm.weight", "k_norm.weight")):
        return 0.45, 0.1  # its scores have no other scale
    if len(shape) == 1:
        return 1.0 - offset, 0.2
    if family.startswith("gemma") and "embed_tokens" in name:  # it multiplies them by that root
        return 0.0, 2 / math.sqrt(shape[1])
    if any(table in name for table in ("embed_", "wte", "wpe", "lm_head")):
        return 0.0, 4 / math.sqrt(shape[1])
    inputs = shape[0] if ".c_" in name else shape[-1]
    sharpens_attention = any(part in name for part in ("q_proj", "q_b_proj", "k_proj", "c_attn"))
    return 0.0, (1.5 if sharpens_attention else 1.0) / math.sqrt(inputs)


@functools.cache
def _tokenizer():
    """Byte-level BPE of `VOCAB_SIZE` tokens. Like Llama's, it puts BOS before a text."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=[BOS, EOS],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator([PROSE], trainer)
    bpe.post_processor = processors.TemplateProcessing(
        single=f"{BOS} $A", special_tokens=[(BOS, BOS_ID)]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=bpe, bos_token=BOS, eos_token=EOS, chat_template=CHAT_TEMPLATE
    )


def random_prompt(length, seed):
    draw = random.Random(f"{length} {seed}")
    return [draw.randrange(VOCAB_SIZE) for _ in range(length)]


_LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
    "rms_norm_eps": 1e-5,
    "dtype": "bfloat16",
}


def write_llama_8b(folder: Path, **changes: object) -> str:
    """Llama-3.1-8B's shape, RoPE scaling aside, for `--load-format dummy`."""
    (folder / "config.json").write_text(json.dumps(_LLAMA_8B | changes))
    return str(folder)


def write_word_tokenizer(folder: Path, size: int) -> None:
    """Byte-level, as Llama 3's is. Each token after the bytes is a made-up word."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = [f"\u0120w{index}" for index in range(len(alphabet), size)]  # after a space
    bpe = Tokenizer(models.BPE({token: i for i, token in enumerate(alphabet + words)}, merges=[]))
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    bpe.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
