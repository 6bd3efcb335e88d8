"""The tokenizer in a GGUF file's metadata, built to give the original model's tokens.

The file has the vocabulary, but only a name for the way that a text is cut into words.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
from gguf import TokenType
from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from splitserve.errors import ModelError
from splitserve.frontend.tokenization import bpe
from splitserve.frontend.tokenization.pretrained import GEMMA_ENDS_OF_TURN, Pretrained
from splitserve.models.loader.files import parse
from splitserve.models.loader.gguf.header import damaged, read_header

_PREFIX = "tokenizer.ggml."
_TEMPLATE = "tokenizer.chat_template"
_SPACE = "\u2581"  # as SentencePiece writes it
# Each token's name in the file, and in a chat template.
_NAMED = {
    "bos_token_id": "bos_token",
    "eos_token_id": "eos_token",
    "unknown_token_id": "unk_token",
    "seperator_token_id": "sep_token",  # sic
    "padding_token_id": "pad_token",
    "mask_token_id": "mask_token",
}


class _ByteLevel(NamedTuple):
    patterns: Sequence[str]
    whole_words: bool = False  # a word in the vocabulary is one token, whatever the merges give
    nfc: bool = False
    adds_bos: bool = False


_PRE_TOKENIZERS = {
    name: kind
    for names, kind in {
        "gpt-2 phi-2 granite-docling": _ByteLevel([bpe.GPT2]),
        "smollm starcoder refact": _ByteLevel(bpe.DIGITS_THEN_GPT2),
        "llama-bpe llama3 llama-v3": _ByteLevel([bpe.LLAMA3], whole_words=True, adds_bos=True),
        "smaug-bpe dbrx": _ByteLevel([bpe.LLAMA3]),
        "qwen2 deepseek-r1-qwen": _ByteLevel([bpe.QWEN2], nfc=True),
        "qwen35": _ByteLevel([bpe.QWEN3_5], nfc=True),
        "deepseek-v3": _ByteLevel(bpe.DEEPSEEK_V3),
        "deepseek-coder": _ByteLevel(bpe.DEEPSEEK_CODER),
        "kimi-k2": _ByteLevel([bpe.KIMI], whole_words=True),
        "gpt-4o": _ByteLevel([bpe.O200K], whole_words=True),
        "minimax-m2": _ByteLevel([bpe.O200K], nfc=True),
        "tekken pixtral": _ByteLevel([bpe.TEKKEN], whole_words=True, adds_bos=True),
        "tekken-num3": _ByteLevel([bpe.TEKKEN_THOUSANDS], whole_words=True, adds_bos=True),
    }.items()
    for name in names.split()
}


class _Keys(msgspec.Struct, frozen=True):
    """Those that begin with `_PREFIX`."""

    model: str
    tokens: list[str]
    pre: str | None = None
    token_type: list[int] = []
    scores: list[float] = []
    merges: list[str] = []
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    add_space_prefix: bool = True
    nfc: bool | None = msgspec.field(default=None, name="normalizer.nfc")
    prepend_scheme: Literal["first", "always", "never"] = msgspec.field(
        default="first", name="metaspace.prepend_scheme"
    )


def load_gguf(path: Path) -> Pretrained | None:
    """None if the file has no vocabulary."""
    metadata = read_header(path).metadata
    own = {k.removeprefix(_PREFIX): v for k, v in metadata.items() if k.startswith(_PREFIX)}
    if not own.get("tokens"):
        return None
    keys = parse(own, _Keys, f"{path}: the tokenizer")
    tokens, architecture = keys.tokens, str(metadata.get("general.architecture"))
    types = keys.token_type or [TokenType.NORMAL] * len(tokens)
    if len(types) != len(tokens) or len(keys.scores) not in (0, len(tokens)):
        raise damaged(path, "does not have a type and a score for each token")
    # The last tokens may only pad the vocabulary to the model's size, and stand for no text.
    while tokens and types[len(tokens) - 1] == TokenType.UNUSED and tokens[-1].startswith("[PAD"):
        tokens.pop()
    ids = dict(zip(tokens, range(len(tokens)), strict=True))
    if len(ids) < len(tokens):
        raise damaged(path, "lists a token twice")
    named = _named_tokens(own, keys)

    adds_bos = True
    if "gemma4" in (keys.model, keys.pre):
        backend = _sentencepiece(ids, _listed_merges(keys), named, "never")
    elif keys.model == "llama":
        scheme = keys.prepend_scheme if keys.add_space_prefix else "never"
        backend = _sentencepiece(ids, _scored_merges(keys, types), named, scheme)
    elif keys.model == "gpt2":
        kind = _pre_tokenizer(path, keys.pre, architecture)
        backend, adds_bos = _byte_level(ids, keys, kind), kind.adds_bos
    else:
        raise ModelError(f"{path} has a {keys.model[:80]!r} tokenizer, which is not supported")
    backend.add_tokens(_added_tokens(keys, types, named))
    adds_bos = adds_bos if keys.add_bos_token is None else keys.add_bos_token
    backend.post_processor = _ends(ids, named, bos=adds_bos, eos=keys.add_eos_token)
    is_gemma = architecture.startswith("gemma")
    return Pretrained(
        backend,
        named,
        _templates(metadata),
        needs_bos=is_gemma,
        ends_of_turn=GEMMA_ENDS_OF_TURN if is_gemma else (),
    )


def _named_tokens(own: dict[str, Any], keys: _Keys) -> dict[str, str]:
    if keys.model == "llama":
        own = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2} | own
    return {
        name: keys.tokens[id]
        for key, name in _NAMED.items()
        if isinstance(id := own.get(key), int) and 0 <= id < len(keys.tokens)
    }


def _templates(metadata: dict[str, Any]) -> dict[str, str]:
    keys = {"default": _TEMPLATE, "tool_use": f"{_TEMPLATE}.tool_use"}
    return {name: str(metadata[key]) for name, key in keys.items() if metadata.get(key)}


def _pre_tokenizer(path: Path, name: str | None, architecture: str) -> _ByteLevel:
    # The converter names it by trying one text, on which Granite's and Refact's agree.
    if name == "refact" and architecture.startswith("granite"):
        name = "gpt-2"
    if name not in _PRE_TOKENIZERS:
        has = f"an unknown pre-tokenizer, {name[:80]!r}" if name else "no pre-tokenizer's name"
        raise ModelError(f"{path} has {has}")
    return _PRE_TOKENIZERS[name]


def _byte_level(ids: dict[str, int], keys: _Keys, kind: _ByteLevel) -> Tokenizer:
    is_tiktoken = keys.pre == "kimi-k2"
    merges = bpe.merges_that_spell(ids, ids) if is_tiktoken else _listed_merges(keys)
    backend = Tokenizer(models.BPE(ids, merges, ignore_merges=kind.whole_words))
    bpe.make_byte_level(backend, kind.patterns)
    if kind.nfc if keys.nfc is None else keys.nfc:
        backend.normalizer = normalizers.NFC()
    return backend


def _sentencepiece(
    ids: dict[str, int], merges: list[tuple[str, str]], named: dict[str, str], prepend_scheme: str
) -> Tokenizer:
    unknown = named.get("unk_token")
    model = models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    backend = Tokenizer(model)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if prepend_scheme == "never":
        backend.normalizer = normalizers.Replace(" ", _SPACE)
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prepend_scheme, split=False)
        steps.append(decoders.Strip(" ", left=1))
    backend.decoder = decoders.Sequence(steps)
    return backend


def _listed_merges(keys: _Keys) -> list[tuple[str, str]]:
    return [merge.partition(" ")[::2] for merge in keys.merges]


def _scored_merges(keys: _Keys, types: list[int]) -> list[tuple[str, str]]:
    """Highest score first, and then the longest, as in the original's `tokenizer.json`."""
    normal = int(TokenType.NORMAL)
    ids = {token: id for id, token in enumerate(keys.tokens) if types[id] == normal}
    scores = {token: keys.scores[id] for token, id in ids.items()} if keys.scores else {}
    if len(set(scores.values())) < 2:
        # Converted with no `tokenizer.model`. Ids follow the scores, but runs of spaces come last.
        scores = {t: -id if t.strip(_SPACE) else -len(keys.tokens) for t, id in ids.items()}
    merges = bpe.merges_that_spell(ids, ids)
    merges.sort(key=lambda m: (scores[m[0] + m[1]], len(m[0]), len(m[1])), reverse=True)
    return merges


def _added_tokens(keys: _Keys, types: list[int], named: dict[str, str]) -> list[AddedToken]:
    """Those that are found in a text before it is cut into words."""
    is_special: dict[int, bool] = {TokenType.CONTROL: True, TokenType.UNKNOWN: True}
    # The converter retypes some of Gemma 4's special tokens, so that llama.cpp prints them.
    is_special[TokenType.USER_DEFINED] = keys.model == "gemma4"
    added = {t: is_special[k] for t, k in zip(keys.tokens, types, strict=False) if k in is_special}
    # An id may come from the model's config, where the padding token can be an ordinary one.
    added |= {token: True for token in named.values() if re.fullmatch("<.+>", token)}
    return [AddedToken(t, special=special, normalized=False) for t, special in added.items()]


def _ends(
    ids: dict[str, int], named: dict[str, str], *, bos: bool, eos: bool
) -> processors.PostProcessor:
    wanted = {"bos_token": bos, "$A": True, "eos_token": eos}
    parts = [name for name in wanted if wanted[name] and (name in named or name == "$A")]
    tokens = [{"id": n, "ids": [ids[named[n]]], "tokens": [named[n]]} for n in parts if n in named]
    return processors.TemplateProcessing(single=parts, special_tokens=tokens)
