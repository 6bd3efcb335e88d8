"""A tokenizer in a GGUF file's metadata, and the config beside a `tokenizer.json`."""

import json

from tokenizers import Tokenizer, models

from splitserve.config.engine import EngineConfig
from splitserve.errors import ModelError
from splitserve.frontend.generation_config import read_defaults
from splitserve.frontend.tokenization.loading import load_tokenizer
from splitserve.frontend.tokenization.tokenizer_json import load_usual
from tests.fuzz.harness import Target, written
from tests.fuzz.mutation import mutate_json
from tests.support.vocabularies import write_gguf_keys

VOCABULARY = {
    "tokens": ["<unk>", "<s>", "</s>", "a", "b", "ab", "\u2581", "<0x41>", "<think>", "[PAD9]"],
    "token_type": [2, 3, 3, 1, 1, 1, 1, 6, 4, 5],
    "scores": [0.0, 0.0, 0.0, -2.0, -3.0, -1.0, -4.0, 0.0, 0.0, 0.0],
    "merges": ["a b"],
    "bos_token_id": 1,
    "eos_token_id": 2,
    "add_bos_token": True,
    "add_space_prefix": True,
    "pre": "llama-bpe",
}
OTHERS = {"tokenizer.chat_template": "{{ bos_token }}<think>", "general.sampling.temp": 0.5}
TOKEN = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
CONFIG = {
    "tokenizer_class": "PreTrainedTokenizerFast",
    "added_tokens_decoder": {"1": TOKEN | {"content": "<s>", "special": True}},
    "bos_token": {"content": "<s>"},
    "extra_special_tokens": {"a_token": "<s>"},
    "additional_special_tokens": ["<s>"],
    "chat_template": "{{ bos_token }}",
}


class UnwritableError(Exception):
    """No GGUF file can hold these keys."""


def gguf_samples():
    keys = {f"tokenizer.ggml.{key}": value for key, value in VOCABULARY.items()} | OTHERS
    kinds = ("gpt2", "llama", "gemma4")
    return [json.dumps(keys | {"tokenizer.ggml.model": kind}).encode() for kind in kinds]


def read_gguf(data, folder):
    try:
        path = str(write_gguf_keys(folder / "model.gguf", json.loads(data)))
    except Exception as error:
        raise UnwritableError(repr(error)) from None
    assert read_defaults(path).params().temperature >= 0
    tokenizer = load_tokenizer(EngineConfig(path), path, hide_torch=False)
    token_ids = tokenizer.encode("ab A<s>é", 99).token_ids
    assert all(0 <= id < tokenizer.size for id in token_ids)
    assert all(tokenizer.vocabulary.raw_bytes_of(id) is not None for id in range(tokenizer.size))


def read_config(data, folder):
    backend = Tokenizer(models.BPE({"a": 0}, []))
    backend.add_special_tokens(["<s>"])
    backend.save(str(folder / "tokenizer.json"))
    written(folder, "tokenizer_config.json", data)
    if pretrained := load_usual(folder):
        assert all(pretrained.named_id(name) == 1 for name in pretrained.named_tokens)


TARGETS = {
    "gguf-tokenizer": Target(gguf_samples, mutate_json, read_gguf, (ModelError, UnwritableError)),
    "tokenizer-config": Target(
        lambda: [json.dumps(CONFIG).encode()], mutate_json, read_config, ModelError
    ),
}
