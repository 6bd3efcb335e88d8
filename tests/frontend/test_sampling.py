"""What each field of `SamplingParams` does, through a split deployment."""

import asyncio
import json

import numpy as np
import pytest

from splitserve import AsyncLLM, InvalidRequestError, SamplingParams
from splitserve.frontend.generation_config import SamplingDefaults, read_defaults
from testkit.checkpoints import BOS, BOS_ID, EOS, EOS_ID, make_llama, random_prompt
from testkit.oracle import oracle
from tests.frontend.test_llm import wait_until_idle


def complete(llm, prompt="The town", **fields):
    return llm.generate(prompt, SamplingParams(**{"temperature": 0} | fields))[0].outputs[0]


def prompt_tokens_computed(llm):
    wait_until_idle(llm)
    return sum(instance.prompt_tokens_computed for instance in llm.status().instances)


def assert_scores(model, token_ids, first, entries, count):
    """`entries` score `token_ids[first:]`."""
    logits = oracle(model).logits(token_ids).astype(np.float64)[first - 1 : -1]
    for row, token_id, entry in zip(logits, token_ids[first:], entries, strict=True):
        logprobs, order = row - np.log(np.exp(row).sum()), np.argsort(-row).tolist()
        assert list(entry) == list(dict.fromkeys([token_id, *order[:count]]))
        for other, found in entry.items():
            assert found.logprob == pytest.approx(logprobs[other], abs=2e-3)
            assert abs(found.rank - 1 - order.index(other)) <= (other not in order[:count])
            assert found.decoded_token == oracle(model).tokenizer.decode([other])


def test_every_token_has_the_models_own_logprobs(llm, tiny_llama):
    prompt = random_prompt(20, "logprobs")
    fields = {"temperature": 2, "seed": 1, "repetition_penalty": 1.5, "ignore_eos": True}
    output = complete(llm, prompt, logprobs=3, **fields)
    assert output.token_ids == complete(llm, prompt, **fields).token_ids
    assert_scores(tiny_llama, prompt + output.token_ids, 20, output.logprobs, 3)
    own = [entry[t].logprob for t, entry in zip(output.token_ids, output.logprobs, strict=True)]
    assert output.cumulative_logprob == pytest.approx(sum(own))


@pytest.mark.parametrize(("length", "max_tokens"), [(1, 0), (2, 3), (70, 0), (70, 3)])
def test_a_prompt_is_scored_whole_even_if_it_is_cached(llm, tiny_llama, length, max_tokens):
    prompt = random_prompt(length, "scored")
    complete(llm, prompt, max_tokens=2)
    params = SamplingParams(prompt_logprobs=2, max_tokens=max_tokens, ignore_eos=True)
    [result] = llm.generate(prompt, params)
    assert result.prompt_logprobs[0] is None
    assert_scores(tiny_llama, prompt, 1, result.prompt_logprobs[1:], 2)
    [output] = result.outputs
    assert (len(output.token_ids), output.finish_reason) == (max_tokens, "length")


def test_choices_differ_repeat_with_their_seed_and_compute_the_prompt_once(llm):
    prompts = [random_prompt(length, "choices") for length in (2, 15, 16, 17, 18, 32, 33, 50)]
    params = SamplingParams(n=3, seed=4, temperature=2, ignore_eos=True)
    before = prompt_tokens_computed(llm)
    results = llm.generate(prompts, params)
    assert prompt_tokens_computed(llm) - before == sum(map(len, prompts))
    for prompt, result in zip(prompts, results, strict=True):
        assert [output.index for output in result.outputs] == [0, 1, 2]
        assert len({tuple(output.token_ids) for output in result.outputs}) == 3
        assert result.num_cached_tokens == 0
        for output in result.outputs:
            seed = params.sampling(0, output.index).seed
            alone = complete(llm, prompt, seed=seed, temperature=2, ignore_eos=True)
            assert output.token_ids == alone.token_ids


def test_choices_that_end_at_their_first_token_all_finish(llm):
    [result] = llm.generate("The town", SamplingParams(n=3, logit_bias={EOS_ID: 100}))
    assert [output.token_ids for output in result.outputs] == [[EOS_ID]] * 3


def test_nothing_stops_a_request_before_min_tokens(llm, tiny_llama):
    output = complete(llm, logit_bias={str(EOS_ID): 100}, min_tokens=5)
    assert (output.token_ids.index(EOS_ID), output.finish_reason) == (5, "stop")
    [the] = oracle(tiny_llama).tokenizer.encode(" the", add_special_tokens=False)
    output = complete(llm, logit_bias={the: 100}, stop_token_ids=[the], min_tokens=3)
    assert (output.token_ids.index(the), output.stop_reason) == (3, the)
    output = complete(llm, logit_bias={the: 100}, stop=" the", min_tokens=3)
    assert (output.text, len(output.token_ids)) == (" the" * 3, 4)


def test_stops_and_special_tokens_are_shown_if_asked_for(llm, tiny_llama):
    [the] = oracle(tiny_llama).tokenizer.encode(" the", add_special_tokens=False)
    kept = {"include_stop_str_in_output": True}
    assert complete(llm, logit_bias={the: 100}, stop="e t", **kept).text == " the t"
    assert complete(llm, logit_bias={the: 100}, stop_token_ids=[the], **kept).text == " the"
    shown = {"skip_special_tokens": False, "max_tokens": 2}
    assert complete(llm, logit_bias={BOS_ID: 100}, max_tokens=2).text == ""
    assert complete(llm, logit_bias={BOS_ID: 100}, **shown).text == BOS * 2
    assert complete(llm, logit_bias={EOS_ID: 100}, **shown).text == ""
    assert complete(llm, logit_bias={EOS_ID: 100}, **shown, **kept).text == EOS


def test_a_min_p_of_one_is_greedy(llm):
    assert complete(llm, temperature=5, min_p=1).token_ids == complete(llm).token_ids


def test_a_salt_keeps_prefixes_apart(llm):
    prompt, params = random_prompt(40, "salt"), SamplingParams(max_tokens=2)
    salts = ["a", "b", None, "a", None]
    found = [llm.generate(prompt, params, cache_salt=salt)[0].num_cached_tokens for salt in salts]
    assert found == [0, 0, 0, 32, 32]


def test_an_urgent_prompt_overtakes_a_backlog(llm):
    prompts = [random_prompt(20, number) for number in range(12)]
    results = llm.generate(prompts, SamplingParams(max_tokens=1), priority=[0] * 11 + [-1])
    assert results[-1].timeline.first_token < results[4].timeline.first_token


@pytest.mark.parametrize(
    ("fields", "options", "param"),
    [
        ({"logit_bias": {512: 1}}, {}, "logit_bias"),
        ({"min_tokens": 5000, "max_tokens": None}, {}, "min_tokens"),
        ({}, {"priority": 2**70}, "priority"),
        ({}, {"priority": [1, 2]}, "priority"),
        ({}, {"cache_salt": ""}, "cache_salt"),
    ],
)
def test_what_this_model_cannot_serve_is_refused_by_name(llm, fields, options, param):
    with pytest.raises(InvalidRequestError) as refusal:
        llm.generate("The town", SamplingParams(**fields), **options)
    assert refusal.value.param == param


def test_unusable_defaults_are_left_out(tmp_path):
    assert read_defaults(str(tmp_path)) == SamplingDefaults()
    keys = {"temperature": -1, "top_p": 0.5, "top_k": None, "max_new_tokens": "many"}
    (tmp_path / "generation_config.json").write_text(json.dumps(keys), "utf-16")
    assert read_defaults(str(tmp_path)) == SamplingDefaults({"top_p": 0.5})


def test_each_key_that_changes_the_output_is_used_or_reported(tmp_path, caplog):
    used = {"presence_penalty": 1.5, "frequency_penalty": -0.5, "stop_strings": ["\n"]}
    keys = used | {"do_sample": False, "temperature": 0.7, "typical_p": 0.9, "num_beams": 1}
    (tmp_path / "generation_config.json").write_text(json.dumps(keys))
    expected = SamplingParams(
        presence_penalty=1.5, frequency_penalty=-0.5, stop="\n", temperature=0
    )
    assert read_defaults(str(tmp_path)).params() == expected
    [warning] = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert "typical_p" in warning


@pytest.mark.parametrize("source", ["auto", pytest.param("vllm", marks=pytest.mark.heavy)])
def test_a_stream_with_no_parameters_follows_the_models_advice(tmp_path, source):
    model = make_llama(tmp_path, num_hidden_layers=1)
    (tmp_path / "generation_config.json").write_text('{"top_k": 1, "max_new_tokens": 30}')
    prompt = random_prompt(9, "defaults")

    async def run():
        async with AsyncLLM(model, mode="colocated", generation_config=source, seed=0) as llm:
            given = (None, SamplingParams(n=2, max_tokens=3, ignore_eos=True))
            return [[each async for each in llm.generate(prompt, params)] for params in given]

    plain, several = asyncio.run(run())
    is_advised = plain[-1].outputs[0].token_ids == oracle(model).greedy(prompt, 30)
    assert is_advised == (source == "auto")
    assert [result.finished for result in several] == [False] * 5 + [True]
    assert [len(output.token_ids) for output in several[-1].outputs] == [3, 3]
