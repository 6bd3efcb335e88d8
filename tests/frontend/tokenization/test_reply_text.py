"""The spaces in a reply, with and without a grammar, under tokenizers that add or change text."""

import json
import random
import re

import pytest
from tokenizers import AddedToken, Tokenizer, normalizers, pre_tokenizers

from splitserve import LLM, SamplingParams, StructuredOutputsParams
from splitserve.frontend.structured.compiler import GrammarCompiler, pack_tokenizer_info
from splitserve.frontend.tokenization.detokenizer import Detokenizer, Vocabulary
from splitserve.worker.sampling.matchers import Matchers, failure
from testkit.checkpoints import VOCAB_SIZE, make_llama
from testkit.oracle import oracle
from tests.frontend.tokenization.test_tokenizer import HELLO, load
from tests.support.vocabularies import write_sentencepiece

TIDE = "high water at 6 pm"


def write_legacy(folder):
    """transformers converts this one as it does Mistral's."""
    write_sentencepiece(folder, legacy=True, tokenizer_class="PreTrainedTokenizerFast")


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("legacy")
    make_llama(folder, num_hidden_layers=1, bos_token_id=1, eos_token_id=2)
    write_legacy(folder)
    with LLM(str(folder), mode="colocated") as llm:
        yield llm, oracle(folder).tokenizer


def test_a_reply_has_no_leading_space_and_a_continuation_keeps_it(served):
    llm, reference = served
    the = reference.convert_tokens_to_ids("▁the")
    params = SamplingParams(max_tokens=2, logit_bias={the: 100})
    [reply] = llm.chat(HELLO, params)[0].outputs
    assert reply.text == reference.decode(reply.token_ids)
    assert reply.token_texts == [reference.decode([the]), " the"]  # which a stream sends
    begun = [*HELLO, {"role": "assistant", "content": "In"}]
    continued = llm.chat(begun, params, continue_final_message=True, add_generation_prompt=False)
    for [result] in (continued, llm.generate("In", params)):
        assert result.outputs[0].text == " the the"


@pytest.mark.parametrize("text", [TIDE, " the sea"])
def test_a_choice_is_given_exactly_wherever_the_output_begins(served, text):
    llm, _ = served
    shape = StructuredOutputsParams(choice=[text])
    params = SamplingParams(structured_outputs=shape, max_tokens=50)
    for result in (*llm.chat(HELLO, params), *llm.generate(["The town", ""], params)):
        assert result.outputs[0].text == text


@pytest.fixture(params=["sentencepiece", "byte-level"])
def altering(request, tiny_llama, tmp_path):
    """A vocabulary whose usual encoding of a text does not spell that text."""
    if request.param == "sentencepiece":
        write_legacy(tmp_path)
        return load(tmp_path).vocabulary, 2
    backend = Tokenizer.from_file(f"{tiny_llama}/tokenizer.json")
    backend.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Strip()])
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    backend.add_tokens([AddedToken("pm", lstrip=True)])
    return Vocabulary(backend), 1


def test_every_form_of_grammar_gives_its_text_whatever_the_tokenizer_would_change(altering):
    vocabulary, end = altering
    tokenizer_info = pack_tokenizer_info(vocabulary.as_json()[0], VOCAB_SIZE + 1, (end,))
    compiler, matchers, rng = (
        GrammarCompiler(lambda: tokenizer_info),
        Matchers(tokenizer_info),
        random.Random(0),
    )

    def written(**form):
        matcher = matchers.new(compiler.compile(StructuredOutputsParams(**form)).source, [])
        reader, text = Detokenizer(vocabulary, (), keep_first_space=True), ""
        while not matcher.is_stopped():
            mask = int.from_bytes(matcher.compute_bitmask(), "little")
            token = rng.choice([each for each in range(tokenizer_info.size) if mask >> each & 1])
            matcher.consume_token(token)
            text += reader.add(token)
        assert failure(matcher) is None
        return text

    try:
        for text in (TIDE, "  at 6  pm ", "cafe\u0301 at 6", "the ▁ sign at 6"):
            quoted = json.dumps(text)
            assert written(choice=[text]) == text
            assert written(regex=re.escape(text).replace("\\ ", " ")) == text
            assert written(lark=f"start: {quoted}") == text
            assert written(grammar=f'root ::= "{text}"') == text
            assert json.loads(written(json={"const": text})) == text
    finally:
        compiler.close()
