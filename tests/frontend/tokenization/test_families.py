"""Gemma's and Kimi's tokenizers, in the forms that they are published in."""

import base64
import json

import pytest

from splitserve import InvalidRequestError, ModelError
from splitserve.frontend.tokenization.prompts import ChatOptions, read_messages, read_prompt
from tests.frontend.tokenization.test_tokenizer import HELLO, load

TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.content }}END{% endfor %}"
BOS_ID, END_OF_TURN_ID = 2, 5
# Ids from 256. Only a wrong way to cut words reaches "oW", "a中" or "1234", or misses "it's".
KIMI_TOKENS = ["lo", "el", "Hel", "ello", "it", "it's", "12", "oW", "a中", "1234", "中文"]
KIMI_SIZE = 256 + len(KIMI_TOKENS)


def write_gemma(folder, *, adds_bos, template_file):
    from transformers import GemmaTokenizer

    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<end_of_turn>"]
    tokens = [*special, "▁", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocab = {token: id for id, token in enumerate(tokens)}
    tokenizer = GemmaTokenizer(vocab, add_bos_token=adds_bos, extra_special_tokens=special[-1:])
    tokenizer.save_pretrained(folder)
    template = TEMPLATE.replace("END", "<end_of_turn>")
    is_json = template_file.endswith(".json")
    (folder / template_file).write_text(
        json.dumps({"chat_template": template}) if is_json else template
    )


@pytest.mark.parametrize(
    ("family", "adds_bos", "template_file"),
    [
        ("gemma3", True, "chat_template.json"),
        ("gemma3_text", True, "processor_config.json"),
        ("gemma4", False, "chat_template.jinja"),
    ],
)
def test_gemma_gets_one_bos_its_template_and_its_end_of_turn(
    tmp_path, family, adds_bos, template_file
):
    write_gemma(tmp_path, adds_bos=adds_bos, template_file=template_file)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    tokenizer, text = load(tmp_path), HELLO[0]["content"]
    bare = tokenizer.encode(text, 100, add_special_tokens=False).token_ids
    assert (BOS_ID in bare, tokenizer.decode(bare)) == (False, text)
    for prompt in (text, f"<bos>{text}"):
        assert tokenizer.encode(prompt, 100).token_ids == [BOS_ID, *bare]
    for options in (ChatOptions(), ChatOptions(add_special_tokens=True)):
        chat = tokenizer.encode_chat(HELLO, 100, options)
        assert chat.token_ids == [BOS_ID, *bare, END_OF_TURN_ID]
    assert tokenizer.end_of_turn_ids == {END_OF_TURN_ID}


@pytest.fixture
def kimi(tmp_path):
    tokens = [*(bytes([byte]) for byte in range(256)), *map(str.encode, KIMI_TOKENS)]
    lines = (b"%s %d\n" % (base64.b64encode(token), id) for id, token in enumerate(tokens))
    (tmp_path / "tiktoken.model").write_bytes(b"".join(lines))
    names = {0: "[BOS]", 1: "[EOS]", 2: "<|im_end|>", 9: "<think>"}
    added = {KIMI_SIZE + n: {"content": text, "special": n < 9} for n, text in names.items()}
    code = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}
    config = {"auto_map": code, "added_tokens_decoder": added}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE.replace("END", "<|im_end|>"))
    return tmp_path


@pytest.mark.parametrize("trusted", [False, True])
def test_kimis_tokenizer_loads_with_none_of_its_code(kimi, trusted):
    tokenizer = load(kimi, trust_remote_code=trusted)
    pieces = ["Hel", "lo", "W", "\n", "it's", "\n", "12", "3", "4", "a", "中文"]
    ids = [256 + KIMI_TOKENS.index(p) if p in KIMI_TOKENS else ord(p) for p in pieces]
    text = "".join(pieces)
    assert tokenizer.encode(text, 100).token_ids == ids
    chat = tokenizer.encode_chat([{"role": "user", "content": text}], 100).token_ids
    assert chat == [KIMI_SIZE, *ids, KIMI_SIZE + 2]
    assert tokenizer.decode([*chat, KIMI_SIZE + 9, KIMI_SIZE + 10]) == f"{text}<think>"
    assert (tokenizer.eos_token_id, tokenizer.end_of_turn_ids) == (KIMI_SIZE + 1, {KIMI_SIZE + 2})


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("tiktoken.model", lambda text: text[:-6], "not a whole tiktoken file"),
        ("tiktoken.model", lambda text: text[: text.rindex("\n", 0, -1)], "does not fit"),
        ("tokenizer_config.json", lambda text: text.replace("kimi", "other"), "is not Kimi's"),
    ],
)
def test_a_tiktoken_file_that_is_cut_or_another_models_is_refused(kimi, file, change, cause):
    (kimi / file).write_text(change((kimi / file).read_text()))
    with pytest.raises(ModelError, match=f"{cause}.*--tokenizer"):
        load(kimi)


@pytest.mark.parametrize("kind", ["image_url", "input_audio", "video_url"])
def test_media_are_refused_and_never_dropped(kind):
    with pytest.raises(InvalidRequestError, match="images, audio and video are not supported"):
        read_messages([{"role": "user", "content": [{"type": kind, kind: {}}]}])
    with pytest.raises(InvalidRequestError, match="leave out multi_modal_data"):
        read_prompt({"prompt": "a", "multi_modal_data": {kind: "b"}})
