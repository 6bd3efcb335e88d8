"""What the front end does with users' text and `top_p: 0`, seen over HTTP."""

from testkit.checkpoints import BOS, BOS_ID, EOS, EOS_ID


def test_a_chat_and_its_token_count_keep_text_as_text_and_a_completion_does_not(server):
    def post(route, **fields):
        return server.http.post(route, json=fields).raise_for_status().json()

    def special(token_ids):
        return [token for token in token_ids if token in (BOS_ID, EOS_ID)]

    text, brief = f"a{EOS}{BOS}b", {"max_tokens": 1, "return_token_ids": True}
    messages = [{"role": "tool", "content": text}]
    [choice] = post("/v1/chat/completions", messages=messages, **brief)["choices"]
    assert special(choice["prompt_token_ids"]) == [BOS_ID, EOS_ID]
    assert post("/tokenize", messages=messages)["tokens"] == choice["prompt_token_ids"]
    [choice] = post("/v1/completions", prompt=text, **brief)["choices"]
    assert special(choice["prompt_token_ids"]) == [BOS_ID, EOS_ID, BOS_ID]


def test_a_top_p_of_zero_gives_the_likeliest_tokens(server):
    def text(**sampling):
        reply = server.client.completions.create(model=server.model, prompt="The town", **sampling)
        return reply.choices[0].text

    assert text(top_p=0, temperature=2, seed=0) == text(temperature=0)
    assert text(temperature=2, seed=0) != text(temperature=0)
