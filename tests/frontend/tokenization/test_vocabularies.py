"""Tokenizers with no `tokenizer.json`, in models that have more rows than they have tokens."""

import json
import re

import pytest

from splitserve import LLM, ModelError, SamplingParams, StructuredOutputsParams
from splitserve.frontend.tokenization.detokenizer import Detokenizer
from testkit.checkpoints import PROSE, VOCAB_SIZE, make_llama
from testkit.oracle import oracle
from tests.frontend.tokenization.test_detokenizer import TEXTS
from tests.frontend.tokenization.test_tokenizer import HELLO, load
from tests.support.vocabularies import (
    sentencepiece_model,
    write_sentencepiece,
    write_vocab_and_merges,
)

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 499723\n"
NO_TOKEN_ID = VOCAB_SIZE - 1
FORMS = {
    "llama": (write_sentencepiece, 1),
    "mistral": (lambda folder: write_sentencepiece(folder, legacy=True), 1),
    "opt": (write_vocab_and_merges, 2),
}


def saved(family, place):
    """Reached as in the hub's cache, by links, and with spaces on the way."""
    blobs, folder = place / "the blobs", place / "my model"
    blobs.mkdir(), folder.mkdir()
    FORMS[family][0](blobs)
    (blobs / "config.json").write_text(json.dumps({"model_type": family}))
    for number, file in enumerate(list(blobs.iterdir())):
        (folder / file.name).symlink_to(file.rename(blobs / str(number)))
    (place / "a link").symlink_to(folder)
    return place / "a link"


@pytest.mark.parametrize("family", FORMS)
def test_ids_are_those_of_transformers_with_one_bos(family, tmp_path):
    folder, bos = saved(family, tmp_path), FORMS[family][1]
    tokenizer, expected = load(folder), oracle(folder).tokenizer
    for text in (PROSE, " led by a space", *TEXTS):
        token_ids = tokenizer.encode(text, 2048).token_ids
        assert token_ids == expected.encode(text)
        assert (token_ids[0], token_ids.count(bos)) == (bos, 1)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_ids_are_those_of_sentencepiece_itself_and_a_chat_has_one_bos(family, tmp_path):
    from sentencepiece import SentencePieceProcessor

    tokenizer = load(saved(family, tmp_path))
    original = SentencePieceProcessor(model_proto=sentencepiece_model())
    for text in (PROSE, *TEXTS):
        assert tokenizer.encode(text, 2048).token_ids == original.encode(text, add_bos=True)
    chat = tokenizer.encode_chat(HELLO, 100).token_ids
    assert (chat[0], chat.count(1)) == (1, 1)


@pytest.mark.parametrize("family", FORMS)
@pytest.mark.parametrize("prompt", ["", "The town"])
def test_streamed_text_keeps_its_spaces_and_whole_characters(family, prompt, tmp_path):
    tokenizer = load(saved(family, tmp_path))
    prompt_ids = tokenizer.encode(prompt, 100).token_ids
    for text in (f" {each}" if prompt else each for each in TEXTS):
        output = tokenizer.encode(prompt + text, 2048).token_ids[len(prompt_ids) :]
        detokenizer = Detokenizer(tokenizer.vocabulary, prompt_ids)
        pieces = [detokenizer.add(each) for token in output for each in (NO_TOKEN_ID, token)]
        assert "".join(pieces) == text


@pytest.mark.parametrize(
    ("family", "file", "content", "complaint"),
    [
        ("llama", "tokenizer.model", LFS_POINTER, "is a Git LFS pointer"),
        ("llama", "tokenizer.model", b"", "is empty"),
        ("mistral", "tokenizer.model", b"\n\x0e\n\x05<unk>", "is not a whole SentencePiece model"),
        ("opt", "merges.txt", LFS_POINTER, "is a Git LFS pointer"),
        ("opt", "merges.txt", None, "is missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_named(family, file, content, complaint, tmp_path):
    folder = saved(family, tmp_path)
    (folder / file).unlink()
    if content is not None:
        (folder / file).write_bytes(content)
    with pytest.raises(ModelError, match=f"{file} {complaint}.*--tokenizer$"):
        load(folder)


@pytest.fixture(scope="module", params=["llama", "opt"])
def served(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served") / "a model"
    write, bos = FORMS[request.param]
    make_llama(folder, num_hidden_layers=1, bos_token_id=bos, eos_token_id=2)
    write(folder)
    if request.param == "opt":  # which its own config would have said
        config = json.loads((folder / "tokenizer_config.json").read_text())
        named = config | {"tokenizer_class": "GPT2Tokenizer"}
        (folder / "tokenizer_config.json").write_text(json.dumps(named))
    with LLM(str(folder), dtype="float32", mode="colocated") as llm:
        yield llm


@pytest.mark.parametrize("pattern", [r" the (town|sea)  [0-9]{2}", "[a-c]𠜎é\n"])
def test_a_grammar_shapes_the_text_and_allows_no_id_without_a_token(served, pattern):
    constrained = StructuredOutputsParams(regex=pattern)
    params = SamplingParams(
        structured_outputs=constrained, n=3, seed=0, max_tokens=50, logit_bias={NO_TOKEN_ID: 100}
    )
    for output in served.generate("The town", params)[0].outputs:
        assert re.fullmatch(pattern, output.text)
        assert output.finish_reason == "stop"
        assert NO_TOKEN_ID not in output.token_ids


def test_an_id_without_a_token_adds_no_text_and_can_be_sent_back(served):
    params = SamplingParams(
        max_tokens=3, logit_bias={NO_TOKEN_ID: 100}, logprobs=2, prompt_logprobs=2, stop=["x"]
    )
    [output] = served.generate([1, NO_TOKEN_ID, 5], params)[0].outputs
    assert (list(output.token_ids), output.text) == ([NO_TOKEN_ID] * 3, "")
    assert len(output.logprobs) == 3
