"""Reading a `tokenizer.json` without transformers, which takes seconds to import.

transformers chooses a class by the model's configs. The class may build its own steps around the
file's vocabulary, and add tokens that only the configs name. The usual cases give the same result
here, and any other is left to transformers.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

from splitserve.frontend.tokenization import bpe
from splitserve.frontend.tokenization.pretrained import Pretrained, by_name
from splitserve.models.loader.files import parse, read_json

_AS_IT_IS = ("PreTrainedTokenizer", "TokenizersBackend")
# The model types for which each class that `tokenizer_config.json` may name is known to be used.
_GPT2_TYPES = (None, "gpt2", "opt", "llama")
_QWEN2_TYPES = (None, "qwen2", "qwen3", "qwen3_moe", "llama")
_AS_IT_IS_TYPES = (
    *(None, "gpt2", "opt", "llama", "mistral", "mixtral", "qwen3", "qwen3_moe", "gpt_oss"),
    *("deepseek_v3", "gemma3", "gemma3_text", "gemma4", "gemma4_text"),
)
_TYPES_THAT_IGNORE_THE_CLASS = ("granite", "granitemoe")
_DEFAULT_TOKENS = {
    "GPT2Tokenizer": ("unk_token", "bos_token", "eos_token"),
    "Qwen2Tokenizer": ("unk_token", "eos_token", "pad_token"),
}
_UNUSUAL_KEYS = (
    *("auto_map", "fast_tokenizer_files", "fix_mistral_regex", "split_special_tokens"),
    *("add_prefix_space", "model_specific_special_tokens", "init_inputs"),
)
_UNUSUAL_BPE = (
    *("dropout", "unk_token", "continuing_subword_prefix", "end_of_word_suffix"),
    *("byte_fallback", "ignore_merges"),
)
_OLDER_FILES = ("special_tokens_map.json", "added_tokens.json")
_FLAGS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")


def load_usual(folder: Path) -> Pretrained | None:
    """None if only transformers can tell what it would make of these files."""
    file, names = folder / "tokenizer.json", ("tokenizer_config.json", "config.json")
    if not file.is_file() or (folder / "additional_chat_templates").exists():
        return None
    config, model = (read_json(p) if p.exists() else {} for p in map(folder.joinpath, names))
    kind, listed = _class_name(config, model), config.get("added_tokens_decoder")
    if kind is None or any(map(config.get, _UNUSUAL_KEYS)):
        return None
    if listed is None and any((folder / name).exists() for name in _OLDER_FILES):
        return None
    backend = Tokenizer.from_file(str(file))
    config = dict.fromkeys(_DEFAULT_TOKENS.get(kind, ()), "<|endoftext|>") | config
    named, unnamed = _special_tokens(config)
    added = backend.get_added_tokens_decoder()
    # Qwen's class also resets the flags of these tokens.
    special = {t.content for t in added.values() if t.special and _is_usual(t, kind)}
    template = _template(folder, config)
    if (
        listed not in (None, {str(id): _flags(token) for id, token in added.items()})
        or not special.issuperset([*named.values(), *unnamed])
        or not isinstance(template, str | None)
        or (kind in _DEFAULT_TOKENS and not _rebuild(backend, kind))
    ):
        return None
    return Pretrained(backend, named, by_name(template))


def _class_name(config: Mapping[str, Any], model: Mapping[str, Any]) -> str | None:
    model_type = model.get("model_type")
    if model.keys() & {"tokenizer_class", "model_name"}:
        return None
    default = "GPT2Tokenizer" if model_type in ("gpt2", "opt") else None
    named = str(config.get("tokenizer_class") or default).removesuffix("Fast")
    if model_type in _TYPES_THAT_IGNORE_THE_CLASS and named in (*_AS_IT_IS, "GPT2Tokenizer"):
        return _AS_IT_IS[0]
    types = {"GPT2Tokenizer": _GPT2_TYPES, "Qwen2Tokenizer": _QWEN2_TYPES}
    known = (types | dict.fromkeys(_AS_IT_IS, _AS_IT_IS_TYPES)).get(named, ())
    return named if model_type in known else None


def _special_tokens(config: Mapping[str, Any]) -> tuple[dict[str, str], list[str]]:
    """Those that a template knows by name, and the others."""
    named = {k: v for k, v in config.items() if k.endswith("_token") and isinstance(v, str | dict)}
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    if isinstance(extra, dict):
        named, extra = named | extra, config.get("additional_special_tokens") or []
    unnamed = parse(extra, list[Any], "tokenizer_config.json: the special tokens")
    return {name: _text(token) for name, token in named.items()}, list(map(_text, unnamed))


def _text(token: object) -> str:
    return str(token.get("content") if isinstance(token, dict) else token)


def _flags(token: AddedToken) -> dict[str, object]:
    return {flag: getattr(token, flag) for flag in _FLAGS}


def _is_usual(token: AddedToken, kind: str) -> bool:
    plain = AddedToken(token.content, special=True, normalized=False)
    return kind != "Qwen2Tokenizer" or _flags(token) == _flags(plain)


def _template(folder: Path, config: Mapping[str, Any]) -> Any:
    file = folder / "chat_template.jinja"
    return file.read_text("utf-8") if file.is_file() else config.get("chat_template")


def _rebuild(backend: Tokenizer, kind: str) -> bool:
    """Gives it the class's own steps, unless the class would also change its model."""
    model = backend.model
    if not isinstance(model, models.BPE) or any(getattr(model, key) for key in _UNUSUAL_BPE):
        return False
    if kind == "Qwen2Tokenizer":
        backend.normalizer = normalizers.NFC()
        bpe.make_byte_level(backend, [bpe.QWEN2])
    else:
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
    return True
