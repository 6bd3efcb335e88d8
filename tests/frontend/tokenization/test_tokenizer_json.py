"""Without transformers, a folder's tokenizer and a template give what they give with it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from splitserve.frontend.tokenization import tokenizer_json
from splitserve.frontend.tokenization.pretrained import from_transformers
from splitserve.frontend.tokenization.rendering import render_chat
from testkit.checkpoints import BOS, EOS, GPT2, PROSE, SMOLLM
from tests.frontend.tokenization.test_tokenizer import HELLO
from tests.support.vocabularies import AWKWARD

NAMES = {"bos_token": BOS, "eos_token": EOS, "unk_token": EOS, "pad_token": EOS}
CLASSES = ["PreTrainedTokenizerFast", "TokenizersBackend", "GPT2Tokenizer", "Qwen2TokenizerFast"]


def is_read_as_by_transformers(folder):
    """False if it is left to transformers."""
    if (ours := tokenizer_json.load_usual(folder)) is None:
        return False
    theirs = from_transformers(AutoTokenizer.from_pretrained(folder, mistral_format=False))
    assert (ours.named_tokens, ours.templates) == (theirs.named_tokens, theirs.templates)
    assert ours.backend.get_added_tokens_decoder() == theirs.backend.get_added_tokens_decoder()
    for text in (PROSE, f"{BOS} a {EOS}", *AWKWARD):
        token_ids = theirs.backend.encode(text).ids
        assert ours.backend.encode(text).ids == token_ids, text
        assert ours.backend.decode(token_ids) == theirs.backend.decode(token_ids)
    return True


@pytest.fixture
def write(tiny_llama, tmp_path):
    """Its steps are none of a class's own, so that the tokens show which were used."""
    saved = json.loads(Path(tiny_llama, "tokenizer.json").read_text())
    saved["normalizer"] = {"type": "Lowercase"}
    (tmp_path / "tokenizer.json").write_text(json.dumps(saved))

    def write(model_type, **config):
        (tmp_path / "config.json").unlink(missing_ok=True)
        if model_type:
            (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(NAMES | config))
        return tmp_path

    return write


@pytest.mark.parametrize("model", [SMOLLM, GPT2])
def test_published_folders_are_read_as_transformers_reads_them(model):
    names = ("config.json", "tokenizer_config.json", "tokenizer.json")
    files = [Path(hf_hub_download(model, name)) for name in names]
    assert is_read_as_by_transformers(files[0].parent)


def test_each_class_and_model_type_that_is_read_here_gets_transformers_steps(write):
    types = {*tokenizer_json._AS_IT_IS_TYPES, "granite", "granitemoe", "qwen2", "qwen3_5"}
    folders = (write(kind, tokenizer_class=name) for kind in types for name in [*CLASSES, None])
    assert sum(map(is_read_as_by_transformers, folders)) > 40


@pytest.mark.parametrize(
    ("config", "is_read_here"),
    [
        ({"image_token": BOS, "add_bos_token": False, "chat_template": "{{ 1 }}"}, True),
        ({"extra_special_tokens": {"a_token": BOS}, "unk_token": None}, True),
        ({"pad_token": {"__type": "AddedToken", "content": BOS, "lstrip": True}}, True),
        ({"pad_token": "<new>"}, False),
        ({"additional_special_tokens": ["the"]}, False),
        ({"added_tokens_decoder": {"0": {"content": BOS, "rstrip": True}}}, False),
        ({"chat_template": [{"name": "default", "template": "{{ 1 }}"}]}, False),
        ({"add_prefix_space": True}, False),
    ],
)
def test_a_config_that_would_change_the_tokens_is_left_to_transformers(write, config, is_read_here):
    for name in CLASSES[1:]:
        folder = write("llama", tokenizer_class=name, **config)
        assert is_read_as_by_transformers(folder) == is_read_here


def test_a_chat_with_a_usual_folder_imports_neither_transformers_nor_torch(tiny_llama):
    code = f"""if True:
        import sys
        from splitserve.config.engine import EngineConfig
        from splitserve.frontend.tokenization.loading import load_tokenizer
        tokenizer = load_tokenizer(EngineConfig(sys.argv[1]), sys.argv[1], hide_torch=False)
        assert tokenizer.encode_chat({HELLO!a}, 99).token_ids
        assert not {{"torch", "transformers"}} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", code, tiny_llama], check=True, timeout=60)


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}\n  {% generation %}{{ m | tojson }}{% endgeneration %}{% break %}"
        "{% endfor %}{{ messages[-1].content }} {{ tools | tojson(indent=1) }}",
        "{% set n = namespace(a=dict(b=dict.fromkeys('c'))) %}{% set n.d = strftime_now('%%') %}"
        "{{ n.a }}{{ n.d }} {{ messages[-1].content | trim }}!",
    ],
)
@pytest.mark.parametrize("continues", [False, True])
def test_a_template_has_what_transformers_gives_it(tiny_llama, template, continues):
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer.from_file(f"{tiny_llama}/tokenizer.json")
    apply = PreTrainedTokenizerFast(tokenizer_object=backend).apply_chat_template
    first = {"role": "user", "content": "<é>", "name": None, "reasoning_content": "Hm."}
    messages = [first, {"role": "assistant", "content": "So "}]
    options = {"chat_template": template, "continue_final_message": continues, "tools": [first]}
    assert render_chat(messages, **options) == apply(messages, tokenize=False, **options)
    assert messages[-1]["content"] == "So "


@pytest.mark.parametrize(
    "expression",
    [
        "''.__class__.__mro__",
        "messages.append(1)",
        "dict.clear(messages[0])",
        "namespace(__html__=1)",
        "path.exists()",
    ],
)
def test_a_template_reaches_no_method_outside_the_sandbox(expression, tmp_path):
    with pytest.raises(Exception, match=r"unsafe|no attribute|can't hold"):
        render_chat(HELLO, chat_template=f"{{{{ {expression} }}}}", path=tmp_path)
