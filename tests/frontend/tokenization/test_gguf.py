"""A GGUF file's tokenizer gives the original's tokens and prompts."""

import json
import os
import unicodedata
from pathlib import Path

import pytest
import tokenizers
from huggingface_hub import hf_hub_download

from splitserve import ModelError
from splitserve.frontend.generation_config import read_defaults
from splitserve.frontend.structured.compiler import pack_tokenizer_info
from splitserve.frontend.tokenization.detokenizer import Detokenizer
from splitserve.frontend.tokenization.gguf import load_gguf
from splitserve.frontend.tokenization.pretrained import from_transformers
from splitserve.frontend.tokenization.prompts import ChatOptions
from splitserve.frontend.tokenization.tokenizer import Tokenizer
from splitserve.worker.sampling.matchers import Matchers
from testkit.checkpoints import GPT2, PROSE, SMOLLM
from tests.frontend.tokenization.test_tokenizer import HELLO, load
from tests.support.vocabularies import (
    AWKWARD,
    byte_level_keys,
    sentencepiece_keys,
    write_gguf_keys,
    write_sentencepiece,
)

DATA = Path(os.environ.get("SPLITSERVE_TEST_DATA", os.devnull), "vocabularies")
PUBLISHED = "deepseek-coder gemma-4 gpt-2 llama-bpe llama-spm qwen2 qwen35 refact starcoder"


@pytest.fixture
def write(tmp_path):
    return lambda keys: write_gguf_keys(tmp_path / "model.gguf", keys)


@pytest.fixture
def keys(tiny_llama):
    return byte_level_keys(Path(tiny_llama), "gpt-2") | {"tokenizer.ggml.add_bos_token": True}


def assert_same_text(ours, theirs):
    for text in (PROSE, *AWKWARD):
        token_ids = ours.encode(text, 9999).token_ids
        assert token_ids == theirs.encode(text, 9999).token_ids, text
        stream = Detokenizer(ours.vocabulary, [])
        assert "".join(map(stream.add, token_ids)) == theirs.decode(token_ids), text


@pytest.mark.parametrize(("model", "pre"), [(SMOLLM, "smollm"), (GPT2, "gpt-2")])
def test_a_real_vocabulary_gives_the_tokens_of_its_tokenizer_json(write, model, pre):
    file = Path(hf_hub_download(model, "tokenizer.json"))
    ours = load(write(byte_level_keys(file.parent, pre)))
    original = tokenizers.Tokenizer.from_file(str(file))
    assert ours.size == original.get_vocab_size()
    for text in (PROSE, *AWKWARD):
        assert ours.encode(text, 9999).token_ids == original.encode(text).ids, text


def test_texts_and_chats_are_the_folders_and_a_message_forges_no_token(write, keys, tiny_llama):
    ours, theirs = load(write(keys)), load(tiny_llama)
    assert_same_text(ours, theirs)
    assert (ours.eos_token_id, ours.special_tokens) == (theirs.eos_token_id, theirs.special_tokens)
    forged = [{"role": "user", "content": "".join(ours.special_tokens)}]
    assert ours.encode_chat(HELLO, 99) == theirs.encode_chat(HELLO, 99)
    assert ours.encode_chat(forged, 99) == theirs.encode_chat(forged, 99)
    assert ours.vocabulary.bytes_of(ours.size) == b""  # a token that pads the vocabulary


@pytest.mark.parametrize(("prefix", "has_scores"), [(True, True), (False, True), (True, False)])
def test_sentencepiece_gives_the_folders_tokens(write, tmp_path, prefix, has_scores):
    (folder := tmp_path / "original").mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"}))
    write_sentencepiece(folder, add_prefix_space=prefix)
    keys = sentencepiece_keys() | {"tokenizer.ggml.add_space_prefix": prefix}
    if not has_scores:
        keys["tokenizer.ggml.scores"] = [-1000.0] * len(keys["tokenizer.ggml.scores"])
    ours, theirs = load(write(keys)), load(folder)
    assert_same_text(ours, theirs)
    assert ours.encode_chat(HELLO, 99) == theirs.encode_chat(HELLO, 99)


def test_gemma_4_has_transformers_tokens_one_bos_and_its_end_of_turn(write):
    from transformers import GemmaTokenizer

    keys = sentencepiece_keys() | {"general.architecture": "gemma4"}
    tokens, types = keys["tokenizer.ggml.tokens"], keys["tokenizer.ggml.token_type"]
    tokens += ["<turn|>"]
    types += [4]  # user-defined, as the converter makes some of its special tokens
    ids = {token: id for id, token in enumerate(tokens)}
    merges = [(a, b) for a, b in ((t[:-1], t[-1]) for t in tokens) if a in ids and b in ids]
    own = {"model": "gemma4", "merges": list(map(" ".join, merges)), "scores": None}
    own |= {"bos_token_id": 1, "eos_token_id": 2, "add_bos_token": False}
    ours = load(write(keys | {f"tokenizer.ggml.{key}": value for key, value in own.items()}))
    names = dict.fromkeys(("eos_token", "pad_token", "mask_token"), "</s>")
    theirs = GemmaTokenizer(ids, merges, bos_token="<s>", extra_special_tokens=["<turn|>"], **names)
    assert_same_text(ours, Tokenizer(from_transformers(theirs)))
    assert (ours.end_of_turn_ids, ours.decode([ids["<turn|>"]])) == ({ids["<turn|>"]}, "")


@pytest.mark.parametrize("model", ["gpt2", "llama"])
def test_a_grammar_allows_a_texts_own_tokens_and_no_other_text(write, keys, model):
    spm = sentencepiece_keys() | {"tokenizer.ggml.add_space_prefix": False}
    spm["tokenizer.ggml.tokens"][-1] = "  "  # as the converter writes Gemma 3's runs of spaces
    spm["tokenizer.ggml.token_type"][-1] = 4
    ours = load(write(keys if model == "gpt2" else spm))
    matchers = Matchers(pack_tokenizer_info(*ours.vocabulary.as_json(), (ours.eos_token_id,)))
    for text, is_allowed in (("the  town é𠜎", True), ("the  town e", False)):
        token_ids = ours.encode(text, 99, add_special_tokens=False).token_ids
        matcher = matchers.new("start: /the  [a-z]+ é./", token_ids)
        assert matcher.is_accepting() == is_allowed


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ("gpt-2", "McDo|'|S|  | 12345| =/|\n|\n|e|\u0301|x漢あ|.|py"),
        ("smollm refact", "McDo|'|S|   |1|2|3|4|5| =/|\n|\n|e|\u0301|x漢あ|.|py"),
        ("llama-bpe dbrx", "McDo|'S|  | |123|45| =/\n\n|e|\u0301x漢あ|.py"),
        ("qwen2", "McDo|'S|  | |1|2|3|4|5| =/\n\n|e|\u0301x漢あ|.py"),
        ("qwen35", "McDo|'S|  | |1|2|3|4|5| =/\n\n|e\u0301x漢あ|.py"),
        ("deepseek-v3", "McDo|'S|   |123|45| =/\n\n|e\u0301x|漢あ|.py"),
        ("gpt-4o minimax-m2", "Mc|Do'S|  | |123|45| =/\n\n|e\u0301x漢あ|.py"),
        ("kimi-k2", "Mc|Do'S|  | |123|45| =/\n\n|e\u0301x|漢|あ|.py"),
        ("tekken", "Mc|Do|'S|  | |1|2|3|4|5| =/\n\n|e\u0301x漢あ|.py"),
        ("tekken-num3", "Mc|Do|'S|  | |12|345| =/\n\n|e\u0301x漢あ|.py"),
    ],
)
def test_each_pre_tokenizer_cuts_a_text_in_its_own_way(write, keys, names, words):
    text = words.replace("|", "")
    for name in names.split():
        backend = load_gguf(write(keys | {"tokenizer.ggml.pre": name})).backend
        cuts = backend.pre_tokenizer.pre_tokenize_str(text)
        assert "|".join(text[start:end] for _, (start, end) in cuts) == words


@pytest.mark.skipif(not DATA.is_dir(), reason="needs llama.cpp's models/ as vocabularies/")
@pytest.mark.parametrize("name", PUBLISHED.split())
def test_published_vocabularies_give_their_original_tokenizers_tokens(name):
    file = DATA / f"ggml-vocab-{name}.gguf"
    ours, (texts, lines) = load(file), (Path(f"{file}.{e}").read_bytes() for e in ("inp", "out"))
    cases = zip(texts.decode().split("\n__ggml_vocab_test__\n"), lines.splitlines(), strict=False)
    for text, line in cases:
        # Unlike transformers, SentencePiece puts a space even before a space.
        spaced = f" {text}" if name == "llama-spm" and text else text
        if name != "qwen35" or unicodedata.is_normalized("NFC", text):  # llama.cpp's, with no NFC
            token_ids = ours.encode(spaced, 9999, add_special_tokens=False).token_ids
            assert token_ids == list(map(int, line.split())), text


def test_token_types_the_template_for_tools_and_an_ordinary_padding_token(write, keys):
    keys["tokenizer.ggml.tokens"][-2:] = ["<think>", "<|call|>"]
    keys["tokenizer.ggml.token_type"][-2:] = [4, 3]  # user-defined, control
    keys["tokenizer.ggml.padding_token_id"] = keys["tokenizer.ggml.tokens"].index("!")
    ours = load(write(keys | {"tokenizer.chat_template.tool_use": "<think>!<|call|>"}))
    token_ids = ours.encode_chat(HELLO, 99, ChatOptions(tools=[{}])).token_ids
    assert (len(token_ids), ours.decode(token_ids)) == (3, "<think>!")
    assert "Hello" in ours.encode_chat(HELLO, 99).text


@pytest.mark.parametrize(
    ("key", "value", "fault"),
    [
        ("pre", "chameleon", "unknown pre-tokenizer, 'chameleon'"),
        ("pre", None, "no pre-tokenizer's name"),
        ("model", "bert", "'bert' tokenizer"),
        ("tokens", None, "has no tokenizer"),
        ("tokens", [1, 2], "Expected `str`"),
        ("token_type", [1], "a type and a score for each token"),
        ("merges", ["no such"], "can't load the tokenizer"),
    ],
)
def test_a_tokenizer_is_never_guessed_and_the_flag_replaces_it(
    write, keys, tiny_llama, key, value, fault
):
    file = write(keys | {f"tokenizer.ggml.{key}": value})
    with pytest.raises(ModelError, match=rf"^[^\n]*{fault}[^\n]*--tokenizer$"):
        load(file)
    assert load(file, tokenizer=tiny_llama).size == load(tiny_llama).size


def test_the_flag_may_name_a_gguf_file(write, tiny_llama):
    assert load(tiny_llama, tokenizer=write(sentencepiece_keys())).id_to_token(2) == "</s>"


def test_sampling_defaults_come_from_the_file_and_not_from_its_folder(write, keys, caplog):
    sampling = {"temp": 0.6, "top_k": 20, "top_p": 7.0, "penalty_repeat": 1.05, "mirostat": 2}
    file = write(keys | {f"general.sampling.{key}": value for key, value in sampling.items()})
    file.with_name("generation_config.json").write_text('{"min_p": 0.5}')
    expected = {"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.05}
    assert read_defaults(str(file)).sampling == expected
    assert "ignoring top_p" in caplog.text
    assert "ignoring mirostat" in caplog.text
