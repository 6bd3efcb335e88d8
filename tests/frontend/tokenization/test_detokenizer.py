import random

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

from splitserve.frontend.tokenization.detokenizer import Detokenizer, Vocabulary
from testkit.checkpoints import GPT2, SMOLLM
from testkit.oracle import oracle

TEXTS = [
    "𠜎𠜱𠝹 龘靐齉 and 𩸽",
    "👩‍👩‍👧‍👦 🏳️‍🌈 🫠",
    "real \ufffd and \ufffd\ufffd\ufffd at the end \ufffd",
    "the  cat , the\tcat\r\n\xa0\xad .",
]


def sentencepiece_like(style):
    """With Llama 2's steps, which fall back to bytes, or with T5's."""
    words = ["▁", "▁▁", "t", "h", "e", "c", "a", "▁t", "▁th", "▁the", "▁c", "▁ca", "▁cat"]
    merges = [("▁", "t"), ("▁t", "h"), ("▁th", "e"), ("▁", "c"), ("▁c", "a"), ("▁ca", "t")]
    tokens = ["<s>", *words, *(f"<0x{byte:02X}>" for byte in range(256))]
    vocab = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocab, [*merges, ("▁", "▁")], byte_fallback=True))
    tokenizer.add_special_tokens(["<s>"])
    if style == "metaspace":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        tokenizer.decoder = decoders.Metaspace()
        return tokenizer
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=1),
        ]
    )
    return tokenizer


def pieces(vocabulary, prompt, output):
    detokenizer = Detokenizer(vocabulary, prompt)
    return [*map(detokenizer.add, output), detokenizer.finish()]


@pytest.fixture(scope="module", params=[SMOLLM, GPT2])
def byte_level(request):
    return oracle(request.param).tokenizer.backend_tokenizer


def test_every_token_alone_reads_as_the_tokenizer_decodes_it(byte_level):
    vocabulary = Vocabulary(byte_level)
    for token_id in range(byte_level.get_vocab_size() + 3):  # and a padded vocabulary's extras
        assert "".join(pieces(vocabulary, [500], [token_id])) == byte_level.decode([token_id])


def test_random_tokens_with_broken_utf8_join_to_the_whole_decoding(byte_level):
    vocabulary = Vocabulary(byte_level)
    rng = random.Random(0)
    rare = [token for text in TEXTS for token in byte_level.encode(text).ids]
    for _ in range(1000):
        output = [
            rng.choice([rng.randrange(300), rng.choice(rare)]) for _ in range(rng.randrange(1, 20))
        ]
        assert "".join(pieces(vocabulary, [500], output)) == byte_level.decode(output)


@pytest.mark.parametrize("text", TEXTS)
def test_each_character_appears_with_its_last_byte(byte_level, text):
    output = byte_level.encode(text).ids
    shown = pieces(Vocabulary(byte_level), [500], output)
    assert "".join(shown) == text
    for count in range(len(output)):
        so_far = byte_level.decode(output[:count])
        complete = so_far if text.startswith(so_far) else so_far[:-1]
        # A cut inside a real U+FFFD looks complete to the tokenizer.
        assert "".join(shown[:count]) in (complete, complete.removesuffix("\ufffd"))


def test_a_run_of_real_replacement_characters_is_not_held_back(byte_level):
    [token] = byte_level.encode("\ufffd").ids
    assert pieces(Vocabulary(byte_level), [500], [token] * 3) == ["\ufffd"] * 3 + [""]


def test_an_added_token_in_plain_text_is_kept(byte_level):
    tokenizer = Tokenizer.from_str(byte_level.to_str())
    tokenizer.add_tokens([AddedToken("<想 法>", special=False)])
    output = tokenizer.encode("a<想 法>b").ids
    assert "".join(pieces(Vocabulary(tokenizer), [500], output)) == "a<想 法>b"


@pytest.mark.parametrize("style", ["byte-fallback", "metaspace"])
@pytest.mark.parametrize("prompt", ["", "the"])
def test_prompt_and_output_join_as_sentencepiece_decodes_them(style, prompt):
    tokenizer = sentencepiece_like(style)
    vocabulary = Vocabulary(tokenizer)
    prompt_ids = [0, *tokenizer.encode(prompt).ids]
    rng = random.Random(0)
    outputs = [[rng.randrange(14) for _ in range(rng.randrange(1, 8))] for _ in range(500)]
    outputs += [tokenizer.encode(text).ids for text in TEXTS]
    for output in outputs:
        text = "".join(pieces(vocabulary, prompt_ids, output))
        assert prompt + text == tokenizer.decode(prompt_ids + output)
