import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from testkit.checkpoints import BOS_ID, PROSE
from testkit.oracle import oracle

EXTRA = {"return_token_ids": True, "ignore_eos": True}
HELLO = [{"role": "user", "content": "Hello"}]
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture
def expected(tiny_llama):
    return oracle(tiny_llama)


def complete(server, prompt, stream=False, extra=None, **fields):
    """A greedy completion's text, token ids and finish reason."""
    fields = {"temperature": 0, "extra_body": EXTRA | (extra or {})} | fields
    reply = server.client.completions.create(model="tiny", prompt=prompt, stream=stream, **fields)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    assert all(choice.finish_reason is None for choice in choices[:-1])
    token_ids = [token for choice in choices for token in choice.token_ids]
    return "".join(choice.text for choice in choices), token_ids, choices[-1].finish_reason


def decode(expected, token_ids):
    return expected.tokenizer.decode(token_ids, skip_special_tokens=True)


@both_ways
@pytest.mark.parametrize("count", [1, 2, 40])
def test_a_completion_is_what_transformers_gives(server, expected, stream, count):
    prompt = expected.tokenizer.encode("The harbour")
    ids = expected.greedy(prompt, count)
    for form in ("The harbour", prompt):
        reply = complete(server, form, stream, max_tokens=count)
        assert reply == (decode(expected, ids), ids, "length")


def test_a_list_of_prompts_gets_a_choice_each(server, expected):
    texts = ["The", "boats were", "whales"]
    prompts = [expected.tokenizer.encode(text) for text in texts]
    ids = [expected.greedy(prompt, 16) for prompt in prompts]
    fields = {"model": "tiny", "temperature": 0, "extra_body": EXTRA}

    reply = server.client.completions.create(prompt=texts, **fields)
    assert [(choice.index, choice.token_ids) for choice in reply.choices] == list(enumerate(ids))
    assert [choice.prompt_token_ids for choice in reply.choices] == prompts
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (sum(map(len, prompts)), 48)
    assert usage.total_tokens == usage.prompt_tokens + 48

    streamed = [[], [], []]
    for chunk in server.client.completions.create(prompt=prompts, stream=True, **fields):
        streamed[chunk.choices[0].index] += chunk.choices[0].token_ids
    assert streamed == ids


def test_a_chat_has_one_bos_and_reads_the_same_streamed(server, expected):
    fields = {"model": "tiny", "temperature": 0, "max_completion_tokens": 12, "extra_body": EXTRA}
    reply = server.client.chat.completions.create(messages=HELLO, **fields)
    [choice] = reply.choices
    prompt = expected.tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    assert choice.prompt_token_ids == prompt
    assert prompt.count(BOS_ID) == 1
    assert choice.token_ids == expected.greedy(prompt, 12)
    assert (reply.object, choice.message.role) == ("chat.completion", "assistant")
    assert choice.message.content == decode(expected, choice.token_ids)

    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    usage = {"stream_options": {"include_usage": True}}
    *chunks, last = server.client.chat.completions.create(
        messages=parts, stream=True, **usage, **fields
    )
    assert [chunk.choices[0].delta.role for chunk in chunks] == ["assistant"] + [None] * 11
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == choice.message.content
    assert {(c.id, c.object, c.usage) for c in chunks} == {(last.id, "chat.completion.chunk", None)}
    assert last.choices == []
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (len(prompt), 12)


def test_a_chat_with_no_limit_may_fill_the_context(server):
    messages = [{"role": "user", "content": "\x01" * 2000}]
    reply = server.client.chat.completions.create(model="tiny", messages=messages, extra_body=EXTRA)
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (2048, "length")


def test_rare_characters_survive_and_the_joined_stream_is_the_whole_reply(server, expected):
    def check(seed):
        prompt = "".join(random.Random(seed).choices("𠜎龘𩸽🫠👩\u200d\ufffd é", k=6))
        fields = {"temperature": 3, "seed": seed, "max_tokens": 10}
        text, ids, _ = whole = complete(server, prompt, **fields)
        assert complete(server, prompt, stream=True, **fields) == whole
        return text, ids

    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(check, range(100)))
    assert [text for text, _ in replies] == [decode(expected, ids) for _, ids in replies]
    assert any(character > "\x7f" and character != "\ufffd" for t, _ in replies for character in t)
    prompt = "𠜎🫠\ufffd"
    assert complete(server, prompt)[1] == expected.greedy(expected.tokenizer.encode(prompt), 16)


@pytest.fixture
def plain_reply(expected):
    """A prompt whose first five greedy tokens are distinct ASCII, with their ids and texts."""
    for token in range(260, 512):
        ids = expected.greedy([token], 5)
        texts = [decode(expected, [each]) for each in ids]
        if "".join(texts).isascii() and len(set(texts)) == 5 and min(map(len, texts[:3])) > 1:
            return [token], ids, texts
    raise AssertionError("the tiny model gives no such reply")


@both_ways
def test_a_stop_string_over_three_tokens_and_the_hand_off_cuts_exactly(server, plain_reply, stream):
    prompt, ids, texts = plain_reply
    stop = texts[0][1:] + texts[1] + texts[2][:1]
    reply = complete(server, prompt, stream, stop=["never", stop], max_tokens=2000)
    assert reply == (texts[0][:1], ids[:3], "stop")
    server.wait_until_idle()


@both_ways
def test_a_near_miss_at_the_last_token_loses_nothing(server, plain_reply, stream):
    prompt, ids, texts = plain_reply
    reply = complete(server, prompt, stream, stop="".join(texts[3:]) + "!", max_tokens=5)
    assert reply == ("".join(texts), ids, "length")


@both_ways
@pytest.mark.parametrize("place", [0, 3])
def test_a_stop_token_is_counted_but_not_shown(server, plain_reply, stream, place):
    prompt, ids, texts = plain_reply
    reply = complete(server, prompt, stream, extra={"stop_token_ids": [ids[place]]})
    assert reply == ("".join(texts[:place]), ids[: place + 1], "stop")


def test_a_repeated_prompt_reports_cached_tokens(server):
    cold, warm = (
        server.client.completions.create(model="tiny", prompt=PROSE[7:400]).usage for _ in range(2)
    )
    assert cold.prompt_tokens_details.cached_tokens == 0
    assert 0 < warm.prompt_tokens_details.cached_tokens <= warm.prompt_tokens


def test_each_sampling_field_reaches_the_sampler(server, expected):
    def ids(**extra):
        return complete(server, [5, 10], extra=extra, max_tokens=48)[1]

    greedy = expected.greedy([5, 10], 48)
    assert ids(temperature=2, seed=1) == ids(temperature=2, seed=1) != ids(temperature=2, seed=2)
    assert ids(temperature=2, top_k=1) == ids(temperature=2, top_p=1e-6) == greedy
    for penalty in ("presence_penalty", "frequency_penalty", "repetition_penalty"):
        assert ids(**{penalty: 2}) != greedy


def test_unknown_null_and_neutral_fields_change_nothing(server, expected):
    extra = {"no_stop_trim": False, "user": "x", "n": 1, "logprobs": None, "top_p": None}
    extra |= {"thinking_token_budget": -1, "lora_path": None, "repetition_detection": {}}
    # What vllm-router adds, or routes by.
    extra |= {"separate_reasoning": True, "stream_reasoning": True, "return_hidden_states": False}
    extra |= {"session_params": {"session_id": "a"}}
    assert complete(server, [5, 10], extra=extra)[1] == expected.greedy([5, 10], 16)


def test_sglangs_no_stop_trim_keeps_the_stop_string(server):
    def text(**fields):
        body = {"prompt": "a", "guided_choice": ["high water"], "stop": " wa"} | fields
        return server.http.post("/v1/completions", json=body).json()["choices"][0]["text"]

    assert (text(no_stop_trim=False), text(no_stop_trim=True)) == ("high", "high wa")


def test_a_stream_is_server_sent_events_ending_in_done(server):
    body = {"prompt": "a", "stream": True, "max_tokens": 3, "ignore_eos": True}
    reply = server.http.post("/v1/completions", json=body)
    assert reply.headers["content-type"].startswith("text/event-stream")
    *events, done, rest = reply.text.split("\n\n")
    assert (len(events), done, rest) == (3, "data: [DONE]", "")
    assert "token_ids" not in reply.text
