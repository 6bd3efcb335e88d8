"""Kimi's tokenizer, which is published as a `tiktoken.model` and code of its own.

The file has only the tokens. The pattern that cuts a text into words is in that code, and
transformers' converter would put another model's in its place without a word.
"""

import base64
from pathlib import Path
from typing import Any

import msgspec
from tokenizers import AddedToken, Tokenizer, models

from splitserve.errors import ModelError
from splitserve.frontend.tokenization import bpe
from splitserve.frontend.tokenization.detokenizer import byte_level_alphabet
from splitserve.frontend.tokenization.pretrained import Pretrained
from splitserve.models.loader.files import MAX_JSON_BYTES, opened, parse, read_json

VOCABULARY = "tiktoken.model"

_END_OF_TURN = "<|im_end|>"
_CLASS = "tokenization_kimi.TikTokenTokenizer"
_RESERVED_TOKENS = 256  # the ids after the file's


class _Token(msgspec.Struct, frozen=True):
    content: str
    special: bool = True


class _Config(msgspec.Struct, frozen=True):
    auto_map: Any = None
    added_tokens_decoder: dict[int, _Token] = {}
    bos_token: str | _Token = "[BOS]"
    eos_token: str | _Token = "[EOS]"


def load_kimi(folder: Path) -> Pretrained:
    """With no chat template yet."""
    path = folder / "tokenizer_config.json"
    config = parse(read_json(path), _Config, path)
    if _CLASS not in str(config.auto_map):
        raise ModelError(
            f"{folder / VOCABULARY} is not Kimi's, and does not say how a text is cut into words; "
            "put a tokenizer.json beside it"
        )
    backend = _byte_pair_encoder(_read_ranks(folder / VOCABULARY))
    first, named = backend.get_vocab_size(), config.added_tokens_decoder
    ids = range(first, first + _RESERVED_TOKENS)
    tokens = [named.get(id) or _Token(f"<|reserved_token_{id}|>") for id in ids]
    backend.add_tokens([AddedToken(t.content, special=t.special, normalized=False) for t in tokens])
    ends = {"bos_token": config.bos_token, "eos_token": config.eos_token}
    texts = {key: end if isinstance(end, str) else end.content for key, end in ends.items()}
    are_in_place = all(backend.token_to_id(token.content) == id for id, token in named.items())
    if first not in named or not are_in_place:
        raise ModelError(f"{path} does not fit {VOCABULARY}; copy or download them again")
    backend.add_special_tokens([t for t in texts.values() if backend.token_to_id(t) is None])
    return Pretrained(backend, texts, ends_of_turn=[_END_OF_TURN])


def _read_ranks(path: Path) -> dict[bytes, int]:
    """Each line is a token in base64 and its id, which is also the rank of its merge."""
    with opened(path) as file:
        lines = [line.split() for line in file.read(MAX_JSON_BYTES).splitlines() if line.strip()]
    try:
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
    except ValueError:
        ranks = {}
    has_every_byte = all(bytes([byte]) in ranks for byte in range(256))
    if not has_every_byte or sorted(ranks.values()) != list(range(len(ranks))):
        raise ModelError(f"{path} is not a whole tiktoken file; copy or download it again")
    return ranks


def _byte_pair_encoder(ranks: dict[bytes, int]) -> Tokenizer:
    characters = {byte: character for character, byte in byte_level_alphabet().items()}
    ids = {token.decode("latin-1").translate(characters): id for token, id in ranks.items()}
    merges = bpe.merges_that_spell(sorted(ids, key=ids.__getitem__), ids)
    backend = Tokenizer(models.BPE(ids, merges, ignore_merges=True))
    bpe.make_byte_level(backend, [bpe.KIMI])
    return backend
