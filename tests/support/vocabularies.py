"""Tokenizers saved in their older forms, as Llama 2, Mistral and OPT were, and in GGUF files."""

import functools
import io
import json
from pathlib import Path

from testkit.checkpoints import PROSE

SIZE = 400  # fewer than a tiny model has rows, as with Qwen and OPT
AWKWARD = [
    "",
    " leading and trailing  ",
    "A list:\n\n1. one\n   22. two\r\n\t333,4444 ½²",
    "He'S sure we'LL McDonald's x=f(a)[0];//\n\n\n",
    "cafe\u0301 नमस्ते 漢字かな 한글 𠜎 👩\u200d💻\u00a0\u3000\u2581\x00",
    "<|endoftext|> <s>a</s> <|im_start|>\n[PAD512] <0x41>",
]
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


def write_gguf_keys(path, keys):
    """A GGUF file with no tensors. A key whose value is None is left out."""
    import gguf

    writer = gguf.GGUFWriter(path, keys.get("general.architecture", "llama"))
    for key, value in keys.items():
        if value is not None and key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def byte_level_keys(folder, pre):
    """As llama.cpp's converter writes them, for a model with two more rows than tokens."""
    import gguf
    from tokenizers import Tokenizer

    original, special = Tokenizer.from_file(f"{folder}/tokenizer.json"), gguf.SpecialVocab(folder)
    size, added = original.get_vocab_size(), original.get_added_tokens_decoder()
    merges = json.loads(original.to_str())["model"]["merges"]
    keys = {
        "model": "gpt2",
        "pre": pre,
        "tokens": [*map(original.id_to_token, range(size)), f"[PAD{size}]", f"[PAD{size + 1}]"],
        "token_type": [3 if id in added else 1 for id in range(size)] + [5, 5],
        "merges": list(map(" ".join, merges)),
        **{f"{name}_token_id": special.special_token_ids.get(name) for name in ("bos", "eos")},
    }
    return _in_gguf(keys, special.chat_template)


def sentencepiece_keys():
    from sentencepiece import sentencepiece_model_pb2

    pieces = sentencepiece_model_pb2.ModelProto.FromString(sentencepiece_model()).pieces
    lists = {"tokens": "piece", "scores": "score", "token_type": "type"}
    keys = {key: [getattr(piece, name) for piece in pieces] for key, name in lists.items()}
    return _in_gguf(keys | {"model": "llama", "pre": "default"}, _TEMPLATE)


def _in_gguf(keys, template):
    named = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return named | {"tokenizer.chat_template": template}
