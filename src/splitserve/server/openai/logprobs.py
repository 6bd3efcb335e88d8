"""Log-probabilities in the formats of OpenAI's two routes, and in vLLM's for a prompt."""

from collections.abc import Iterable

import msgspec

from splitserve.frontend.outputs import Logprob, Logprobs, PromptLogprobs
from splitserve.frontend.tokenization.detokenizer import Vocabulary
from splitserve.server.openai.response_types import (
    Candidate,
    ChatLogprobs,
    TextLogprobs,
    TokenLogprob,
)

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class LogprobWriter:
    def __init__(self, vocabulary: Vocabulary, likeliest: int, *, as_ids: bool) -> None:
        self._vocabulary = vocabulary
        self._likeliest = likeliest
        self._as_ids = as_ids

    def for_text(self, places: Iterable[tuple[int, Logprobs | None, int]]) -> TextLogprobs:
        """Each place is a token, its scores and its offset in the text."""
        table = TextLogprobs([], [], [], [])
        for token_id, scores, offset in places:
            table.tokens.append(self._name(token_id))
            table.text_offset.append(offset)
            if scores is None:
                table.token_logprobs.append(None)
                table.top_logprobs.append(None)
                continue
            table.token_logprobs.append(_finite(scores[token_id]))
            top: dict[str, float] = {}
            for each in (*_best(scores, self._likeliest), token_id):
                top.setdefault(self._name(each), _finite(scores[each]))  # names can repeat
            table.top_logprobs.append(top)
        return table

    def for_chat(self, places: Iterable[tuple[int, Logprobs]]) -> ChatLogprobs:
        content = []
        for token_id, scores in places:
            top = [self._candidate(each, scores) for each in _best(scores, self._likeliest)]
            drawn = self._candidate(token_id, scores)
            content.append(TokenLogprob(drawn.token, drawn.logprob, drawn.bytes, top))
        return ChatLogprobs(content, None)

    def _candidate(self, token_id: int, scores: Logprobs) -> Candidate:
        spelling = list(self._vocabulary.spelling_of(token_id))
        return Candidate(self._name(token_id), _finite(scores[token_id]), spelling)

    def _name(self, token_id: int) -> str:
        if self._as_ids:
            return f"token_id:{token_id}"
        spelling = self._vocabulary.spelling_of(token_id)
        try:
            return spelling.decode()
        except UnicodeDecodeError:  # as OpenAI does, so that parts of characters stay distinct
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def for_prompt(prompt: list[int], places: PromptLogprobs, likeliest: int) -> PromptLogprobs:
    return [
        scores
        and {
            each: msgspec.structs.replace(scores[each], logprob=_finite(scores[each]))
            for each in (token_id, *_best(scores, likeliest))
        }
        for token_id, scores in zip(prompt, places, strict=True)
    ]


def _best(scores: Logprobs, count: int) -> list[int]:
    return sorted(scores, key=lambda token_id: scores[token_id].rank)[:count]


def _finite(score: Logprob) -> float:
    return max(_IMPOSSIBLE, score.logprob)
