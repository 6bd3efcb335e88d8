"""Formatting log-probabilities, with no server."""

import math

from tokenizers import Tokenizer, decoders, models

from splitserve.frontend.tokenization.detokenizer import Vocabulary
from splitserve.protocol.request import TokenLogprobs
from splitserve.server.openai.logprobs import LogprobsFormatter


def formatter(top_count, *, as_ids=False):
    tokenizer = Tokenizer(models.BPE({"a": 0, "b": 1, "c": 2, "ð": 3}, []))
    tokenizer.decoder = decoders.ByteLevel()
    return LogprobsFormatter(Vocabulary(tokenizer), top_count, as_ids=as_ids)


def test_a_sampled_token_that_ties_for_the_top_is_listed_there():
    [entry] = formatter(2).for_chat([TokenLogprobs(2, -2.0, 2, [(0, -1.0), (1, -2.0)])]).content
    assert [each.token for each in entry.top_logprobs] == ["a", "c"]


def test_minus_infinity_and_part_of_a_character_are_written_as_openai_writes_them():
    sampled = TokenLogprobs(3, -math.inf, 4, [(0, -1.0)])
    table = formatter(1).for_text([(0, None, 0), (3, sampled, 1)])
    assert (table.tokens, table.token_logprobs) == (["a", "bytes:\\xf0"], [None, -9999.0])
    assert table.top_logprobs == [None, {"a": -1.0, "bytes:\\xf0": -9999.0}]
    [entry] = formatter(1, as_ids=True).for_chat([sampled]).content
    assert (entry.token, entry.logprob, entry.bytes) == ("token_id:3", -9999.0, (0xF0,))
