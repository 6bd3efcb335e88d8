"""Kimi's tokenizer, which is published as a `tiktoken.model` and code of its own.

The file has only the tokens. The pattern that cuts a text into words is in that code, and
transformers' converter would put another model's in its place without a word.
"""

import base64
from pathlib import Path
from typing import Any

import msgspec
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from splitserve.errors import ModelError
from splitserve.frontend.tokenization.detokenizer import byte_level_alphabet
from splitserve.models.loader.files import MAX_JSON_BYTES, opened, parse, read_json

VOCABULARY = "tiktoken.model"
END_OF_TURN = "<|im_end|>"

_CLASS = "tokenization_kimi.TikTokenTokenizer"
_RESERVED_TOKENS = 256  # the ids after the file's
_LEAD, _SUFFIX = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_WORD = (
    rf"\p{{Han}}+|{_LEAD}{_UPPER}*{_LOWER}+{_SUFFIX}|{_LEAD}{_UPPER}+{_LOWER}*{_SUFFIX}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class _Token(msgspec.Struct, frozen=True):
    content: str
    special: bool = True


class _Config(msgspec.Struct, frozen=True):
    auto_map: Any = None
    added_tokens_decoder: dict[int, _Token] = {}
    bos_token: str | _Token = "[BOS]"
    eos_token: str | _Token = "[EOS]"


def load_kimi(folder: Path) -> Any:
    """A tokenizer of transformers', with no chat template yet."""
    from transformers import PreTrainedTokenizerFast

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
    return PreTrainedTokenizerFast(tokenizer_object=backend, **texts)  # type: ignore[no-untyped-call]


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
    """tiktoken joins any two neighbours that spell a token, the lowest id first."""
    characters = {byte: character for character, byte in byte_level_alphabet().items()}
    ids = {token.decode("latin-1").translate(characters): id for token, id in ranks.items()}
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ids, key=ids.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    ]
    backend = Tokenizer(models.BPE(ids, merges, ignore_merges=True))
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_WORD), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    return backend
