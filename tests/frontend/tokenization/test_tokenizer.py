import json
import shutil
from pathlib import Path

import pytest

from splitserve import InvalidRequestError, ModelError
from splitserve.config.engine import EngineConfig
from splitserve.frontend.tokenization.loading import load_tokenizer
from testkit.checkpoints import BOS_ID, GPT2, PROSE, SMOLLM
from testkit.oracle import oracle

HELLO = [{"role": "user", "content": "Hello 𠜎"}]


def load(folder, **options):
    return load_tokenizer(EngineConfig(str(folder), **options), str(folder), hide_torch=False)


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return Path(shutil.copytree(tiny_llama, tmp_path / "model"))


def test_a_named_tokenizer_encodes_text_and_chats_as_transformers_does(tiny_llama):
    tokenizer, expected = load(tiny_llama, tokenizer=SMOLLM), oracle(SMOLLM).tokenizer
    assert tokenizer.encode(PROSE, 2048).token_ids == expected.encode(PROSE)
    chat = expected.apply_chat_template(HELLO, add_generation_prompt=True)
    assert tokenizer.encode_chat(HELLO, 2048).token_ids == chat["input_ids"]


def test_a_template_and_a_tokenizer_that_both_add_bos_give_one(tiny_llama):
    tokenizer = load(tiny_llama)
    assert tokenizer.encode("Hello", 100).token_ids.count(BOS_ID) == 1
    assert tokenizer.encode_chat(HELLO, 100).token_ids.count(BOS_ID) == 1


def test_a_chat_without_a_template_is_refused(tiny_llama):
    with pytest.raises(InvalidRequestError, match="no chat template"):
        load(tiny_llama, tokenizer=GPT2).encode_chat(HELLO, 100)


def test_a_lone_surrogate_is_refused(tiny_llama):
    with pytest.raises(InvalidRequestError, match="character 2 is a lone surrogate"):
        load(tiny_llama).encode("ab\ud83d", 100)


def test_a_hopeless_prompt_is_refused_from_its_beginning(tiny_llama):
    with pytest.raises(InvalidRequestError, match="far over the limit of 100 tokens"):
        load(tiny_llama).encode(PROSE * 10_000, 100)


def test_a_long_text_of_few_tokens_is_not_mistaken_for_hopeless(tiny_llama):
    text = "-" * 20_000
    expected = oracle(GPT2).tokenizer.encode(text)
    assert load(tiny_llama, tokenizer=GPT2).encode(text, len(expected)).token_ids == expected


def test_truncation_saved_in_the_tokenizer_does_not_cut_prompts(tiny_llama, folder):
    saved = json.loads((folder / "tokenizer.json").read_text())
    cut = {"direction": "Right", "max_length": 8, "strategy": "LongestFirst", "stride": 0}
    (folder / "tokenizer.json").write_text(json.dumps(saved | {"truncation": cut}))
    assert load(folder).encode(PROSE, 2048).token_ids == oracle(tiny_llama).tokenizer.encode(PROSE)


@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_text("{")])
def test_a_missing_or_broken_tokenizer_is_refused_with_the_flag_to_use(folder, damage):
    damage(folder / "tokenizer.json")
    with pytest.raises(ModelError, match=r"^[^\n]*--tokenizer$"):
        load(folder)


def test_a_tokenizer_folder_that_does_not_exist_is_refused(tiny_llama, tmp_path):
    with pytest.raises(ModelError, match=r"--tokenizer .* is not a folder"):
        load(tiny_llama, tokenizer=tmp_path / "absent")


@pytest.mark.parametrize(
    ("family", "named"),
    [
        ("llama", "LlamaTokenizerFast"),
        ("llama", "CodeLlamaTokenizer"),
        ("llama", None),
        ("mistral", "LlamaTokenizer"),
        ("qwen2", "LlamaTokenizerFast"),
    ],
)
def test_a_byte_level_file_is_used_as_it_is_though_llamas_class_is_named(folder, family, named):
    from tokenizers import Tokenizer

    for name, changes in (
        ("config.json", {"model_type": family}),
        ("tokenizer_config.json", {"tokenizer_class": named, "legacy": True}),
    ):
        saved = json.loads((folder / name).read_text()) | changes
        (folder / name).write_text(json.dumps({k: v for k, v in saved.items() if v is not None}))
    text, tokenizer = f"{PROSE} In 1984, cafe\u0301.\n\n", load(folder)
    token_ids = tokenizer.encode(text, 2048).token_ids
    assert token_ids == Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    assert tokenizer.decode(token_ids) == text
    assert tokenizer.encode_chat(HELLO, 100).token_ids.count(BOS_ID) == 1
