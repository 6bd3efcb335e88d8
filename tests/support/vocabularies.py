"""Tokenizers saved in their older forms, as Llama 2, Mistral and OPT were published."""

import functools
import io
import json
from pathlib import Path

from testkit.checkpoints import PROSE

SIZE = 400  # fewer than a tiny model has rows, as with Qwen and OPT
_TEMPLATE = "{% for m in messages %}{{ bos_token }}[INST] {{ m.content }} [/INST]{% endfor %}"


def _token(content, normalized=False):
    flags = {"lstrip": False, "rstrip": False, "single_word": False, "normalized": normalized}
    return {"__type": "AddedToken", "content": content, **flags}


@functools.cache
def sentencepiece_model():
    """Trained with Llama 2's settings."""
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE.split("\n\n")),
        model_writer=model,
        model_type="bpe",
        vocab_size=SIZE,
        byte_fallback=True,
        split_digits=True,
        allow_whitespace_only_pieces=True,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()


def write_sentencepiece(folder, **settings):
    """BOS is 1, and EOS is 2."""
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    config = {key: _token(name) for key, name in names.items()} | {
        "add_bos_token": True,
        "add_eos_token": False,
        "chat_template": _TEMPLATE,
        "clean_up_tokenization_spaces": False,
        "legacy": False,
        "pad_token": None,
        "sp_model_kwargs": {},
        "tokenizer_class": "LlamaTokenizer",
    }
    _replace_config(folder, config | settings)
    Path(folder, "tokenizer.model").write_bytes(sentencepiece_model())


def write_vocab_and_merges(folder):
    """As OPT's: no class is named, and `</s>`, which is 2, both begins and ends a text."""
    from tokenizers import ByteLevelBPETokenizer

    names = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "</s>") | {"pad_token": "<pad>"}
    config = {key: _token(name, normalized=True) for key, name in names.items()}
    _replace_config(folder, config | {"add_prefix_space": False, "add_bos_token": True})
    bpe, special = ByteLevelBPETokenizer(), ["<s>", "<pad>", "</s>", "<unk>"]
    bpe.train_from_iterator([PROSE], SIZE, special_tokens=special, show_progress=False)
    bpe.save_model(str(folder))


def _replace_config(folder, config):
    for name in ("tokenizer.json", "chat_template.jinja"):
        Path(folder, name).unlink(missing_ok=True)
    Path(folder, "tokenizer_config.json").write_text(json.dumps(config))
