"""Every ordinary form of a checkpoint gives the same weights, and a rank only its part."""

import json
import pathlib

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from splitserve.config.engine import EngineConfig
from splitserve.errors import ModelError
from splitserve.frontend.tokenization.loading import load_tokenizer
from splitserve.models.loader.checkpoint import open_weights
from splitserve.models.loader.source import find_model
from testkit.checkpoints import GPT2, PROSE, SMOLLM
from testkit.oracle import oracle
from tests.models.cases import floats, linear
from tests.support.ranks import REFERENCE, Ranks

PROMPT = list(range(2, 22))


def logits(folder):
    return Ranks(REFERENCE, folder, pool_tokens=32).logits(PROMPT, [len(PROMPT)])


def as_pickle(folder, *, dtype="float32", shards=1, **save_options):
    import torch
    from safetensors.torch import load_file

    kind = getattr(torch, dtype)
    tensors = {
        name: tensor.to(kind) if tensor.is_floating_point() else tensor
        for name, tensor in load_file(folder.weights).items()
    }
    weight_map = {name: f"part-{i % shards}.bin" for i, name in enumerate(tensors)}
    for file in set(weight_map.values()):
        part = {n: t for n, t in tensors.items() if weight_map[n] == file}
        torch.save(part, folder.path / file, **save_options)
    folder.weights.unlink()
    if shards == 1:
        return (folder.path / "part-0.bin").rename(folder.path / "pytorch_model.bin")
    index = folder.path / "pytorch_model.bin.index.json"
    index.write_text(json.dumps({"weight_map": weight_map}))
    return index


def misalign(folder):
    data = folder.weights.read_bytes()
    length = int.from_bytes(data[:8], "little")
    header = (length + 1).to_bytes(8, "little") + data[8 : 8 + length] + b" "
    folder.weights.write_bytes(header + data[8 + length :])


def renamed(old, new):
    return lambda folder: folder.rewrite(lambda ts: {n.replace(old, new): t for n, t in ts.items()})


def added(name, tensor):
    return lambda folder: folder.rewrite(lambda tensors: tensors | {name: tensor(tensors).copy()})


def settings_beside(file, **keys):
    def move(folder):
        folder.configure(without=["quantization_config"])
        (folder.path / file).write_text(json.dumps(keys))

    return move


FORMS = {
    "llama-sharded": lambda folder: folder.shard(),
    "llama-no-prefix": renamed("model.", ""),
    "gpt2-no-prefix": renamed("transformer.", ""),
    "llama-tied-under-the-heads-name": renamed("model.embed_tokens", "lm_head"),
    "llama-tied-twice": added("lm_head.weight", lambda ts: ts["model.embed_tokens.weight"]),
    "llama-buffer": added("model.layers.0.self_attn.rotary_emb.inv_freq", lambda _: np.ones(8)),
    "llama-cosines": added("model.layers.0.self_attn.rotary_emb.cos_cached", lambda _: np.ones(8)),
    "gpt2-buffer": added("transformer.h.0.attn.bias", lambda _: np.ones((1, 1, 4, 4), bool)),
    "llama-value-head": added("v_head.summary.weight", lambda _: np.ones((1, 144))),
    "gpt2-misaligned": misalign,
    "gpt2-pickle": as_pickle,
    "qwen3-no-prefix": renamed("model.", ""),
    "qwen3-sharded-pickle": lambda folder: as_pickle(folder, shards=3),
    "opt-decoder-prefix": renamed("model.", ""),
    "opt-no-prefix": renamed("model.decoder.", ""),
    "opt-tied-twice": added("lm_head.weight", lambda ts: ts["model.decoder.embed_tokens.weight"]),
    "opt-version": added("model.decoder.version", lambda _: np.ones(1)),
    "opt-pickle": as_pickle,
    "gptq-pickle": as_pickle,
    "gptq-no-prefix": renamed("model.", ""),
    "gptq-blank-bias": added("model.layers.0.mlp.up_proj.bias", lambda _: np.zeros(160, "f2")),
    "gptq-blank-g_idx": added("model.layers.0.mlp.up_proj.g_idx", lambda _: np.zeros(96, "i4")),
    "gptq-no-g_idx": lambda f: f.rewrite(lambda ts: {n: ts[n] for n in ts if "g_idx" not in n}),
    "gptq-named-by-autogptq": lambda f: f.weights.rename(
        f.path / "gptq_model-4bit-32g.safetensors"
    ),
    "gptq-settings-beside": settings_beside("quantize_config.json", bits=4, group_size=32),
    "awq-settings-beside": settings_beside(
        "quant_config.json", w_bit=4, q_group_size=32, version="GEMM", zero_point=True
    ),
    "llama-stale-settings": settings_beside("quantize_config.json", bits=4, group_size=32),
    "llama-pickle-sharded": lambda folder: as_pickle(folder, shards=2),
    "llama-pickle-before-zip": lambda f: as_pickle(f, _use_new_zipfile_serialization=False),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_checkpoint_gives_the_same_logits(form, request):
    folder = request.getfixturevalue(form.partition("-")[0])
    expected = logits(folder.path)
    FORMS[form](folder)
    assert np.isfinite(expected).all()
    assert_array_equal(logits(folder.path), expected)


@pytest.mark.parametrize("model", [SMOLLM, GPT2])
def test_the_real_models_give_transformers_logits(model):
    prompt = oracle(model).tokenizer.encode(PROSE)[:24]
    actual = Ranks(REFERENCE, model, pool_tokens=32).logits(prompt, [23, 1])
    np.testing.assert_allclose(actual, oracle(model).logits(prompt)[-2:], atol=1e-3)


@pytest.mark.parametrize(
    ("stored", "served"),
    [(ml_dtypes.bfloat16, "bfloat16"), (np.float16, "float16"), (np.float64, "float32")],
)
def test_any_float_type_is_read_as_stored(llama, tiny_llama, stored, served):
    llama.rewrite(lambda tensors: {name: t.astype(stored) for name, t in tensors.items()})
    source = find_model(llama.path)
    weight = linear(open_weights(source), "down", 2).matrix.values
    assert source.stored_dtype == weight.dtype.name == served
    original = linear(open_weights(find_model(tiny_llama)), "down", 2).matrix.values
    assert_array_equal(weight, original.astype(stored))


def test_a_pickle_may_hold_bfloat16(llama, tiny_llama):
    as_pickle(llama, dtype="bfloat16")
    part = linear(open_weights(find_model(llama.path)), "down", 2, inputs=range(5, 9)).matrix.values
    original = linear(open_weights(find_model(tiny_llama)), "down", 2).matrix.values
    assert_array_equal(part, original[:, 5:9].astype(ml_dtypes.bfloat16), strict=True)


def test_a_cut_pickle_is_refused_before_any_worker_starts(llama):
    path = as_pickle(llama)
    path.write_bytes(path.read_bytes()[:-100])
    assert "pytorch_model.bin is cut short" in llama.refusal()


def test_code_in_a_pickle_never_runs(llama):
    import torch

    marker = llama.path / "ran"

    class Touches:
        def __reduce__(self):
            return pathlib.Path.touch, (marker,)

    torch.save({"weight": Touches()}, as_pickle(llama))
    with pytest.raises(ModelError, match="more than weights"):
        open_weights(find_model(llama.path))
    assert not marker.exists()


@pytest.mark.parametrize("dummy", [False, True], ids=["real", "dummy"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_part_is_the_same_as_that_part_of_the_whole(family, dummy, request):
    source = find_model(request.getfixturevalue(family).path, dummy_weights=dummy)
    one_rank, another = open_weights(source), open_weights(source)
    assert_array_equal(
        floats(another, "tokens", outputs=range(33, 70)), floats(one_rank, "tokens")[33:70]
    )
    for name in ("query", "key", "value", "attention_out", "up", "down"):
        whole = linear(one_rank, name, 1)
        part = linear(another, name, 1, outputs=range(16, 35), inputs=range(7, 50))
        assert_array_equal(part.matrix.values, whole.matrix.values[16:35, 7:50])
        assert_array_equal(part.bias, whole.bias[16:35])


def test_dummy_weights_vary_and_need_only_a_config(llama):
    llama.weights.unlink()
    weights = open_weights(find_model(llama.path, dummy_weights=True))
    rows = np.concatenate(
        [floats(weights, "tokens"), *(linear(weights, "up", i).matrix.values for i in (0, 1))]
    )
    assert len(np.unique(rows, axis=0)) > 0.99 * len(rows)
    assert rows.std() == pytest.approx(0.02, rel=0.05)
    assert floats(weights, "final_norm").mean() == pytest.approx(1, abs=0.05)


def mapped_bytes(path):
    lines = pathlib.Path("/proc/self/maps").read_text().splitlines()
    spans = [line.split()[0].split("-") for line in lines if line.endswith(str(path))]
    return sum(int(stop, 16) - int(start, 16) for start, stop in spans)


def test_only_the_rows_in_use_are_mapped(llama):
    weights = open_weights(find_model(llama.path))
    part = floats(weights, "tokens", outputs=range(128))
    assert part.nbytes <= mapped_bytes(llama.weights) < 1.5 * part.nbytes
    del part
    assert mapped_bytes(llama.weights) == 0


def test_a_pickle_is_unmapped_as_it_is_read(llama, monkeypatch):
    path = as_pickle(llama)
    monkeypatch.setattr("splitserve.models.loader.stores._MAPPED_PICKLE_BYTES", 200_000)
    weights = open_weights(find_model(llama.path))
    linear(weights, "up", 0)
    assert mapped_bytes(path) > 0
    floats(weights, "tokens")
    assert mapped_bytes(path) == 0


def test_a_sentencepiece_model_alone_is_a_tokenizer(llama):
    import sentencepiece

    for path in llama.path.glob("tokenizer*"):
        path.unlink()
    with open(llama.path / "tokenizer.model", "wb") as file:
        sentencepiece.SentencePieceTrainer.train(  # as Llama 2's was
            sentence_iterator=iter(PROSE.splitlines()),
            model_writer=file,
            model_type="bpe",
            vocab_size=400,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
        )
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "bos_token": "<s>"}
    (llama.path / "tokenizer_config.json").write_text(json.dumps(settings))
    ours = load_tokenizer(EngineConfig(str(llama.path)), str(llama.path), hide_torch=False)
    theirs = sentencepiece.SentencePieceProcessor(str(llama.path / "tokenizer.model"))
    text = "The whales woke early, caf\u00e9 \u9be8."
    assert ours.encode(text, 100).token_ids == theirs.encode(text, add_bos=True)


def test_a_vocabulary_and_its_merges_alone_are_a_tokenizer(opt):
    from tokenizers import Tokenizer

    whole = Tokenizer.from_file(str(opt.path / "tokenizer.json"))
    whole.model.save(str(opt.path))
    (opt.path / "tokenizer.json").unlink()
    settings = {"add_bos_token": True, "bos_token": "<s>", "eos_token": "</s>", "unk_token": "</s>"}
    (opt.path / "tokenizer_config.json").write_text(json.dumps(settings))  # as OPT's is
    ours = load_tokenizer(EngineConfig(str(opt.path)), str(opt.path), hide_torch=False)
    assert ours.encode(PROSE[:200], 200).token_ids == whole.encode(PROSE[:200]).ids
