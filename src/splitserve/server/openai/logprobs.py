"""Log-probabilities in the formats of OpenAI's two routes, and in vLLM's for a prompt.

This runs for every alternative of every token, so each token's label is made only once.
"""

import functools
from collections.abc import Callable, Iterable

from splitserve.frontend.generation import Generation
from splitserve.frontend.outputs import Logprob, PromptLogprobs
from splitserve.frontend.tokenization.detokenizer import Vocabulary
from splitserve.protocol.request import TokenLogprobs
from splitserve.server.openai.response_types import (
    ChatLogprobs,
    ChatTokenLogprob,
    TextLogprobs,
    TopLogprob,
)

_FLOOR = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks

# A token, its log-probabilities (None for a prompt's first token), and its offset in the text.
TextPosition = tuple[int, TokenLogprobs | None, int]


class LogprobsFormatter:
    def __init__(self, vocabulary: Vocabulary, top_count: int, *, as_ids: bool) -> None:
        self._label = _labeller(vocabulary, as_ids)
        self._top_count = top_count

    def for_text(self, positions: Iterable[TextPosition]) -> TextLogprobs:
        label, table = self._label, TextLogprobs([], [], [], [])
        for token_id, sampled, offset in positions:
            name = label(token_id)[0]
            table.tokens.append(name)
            table.text_offset.append(offset)
            if sampled is None:
                table.token_logprobs.append(None)
                table.top_logprobs.append(None)
                continue
            top: dict[str, float] = {}
            for each, logprob in _top(sampled, self._top_count):
                # Names can repeat, and the likelier token keeps its own.
                top.setdefault(label(each)[0], logprob if logprob > _FLOOR else _FLOOR)
            top.setdefault(name, own := max(_FLOOR, sampled.logprob))
            table.token_logprobs.append(own)
            table.top_logprobs.append(top)
        return table

    def for_chat(self, tokens: Iterable[TokenLogprobs]) -> ChatLogprobs:
        label, content = self._label, []
        for sampled in tokens:
            top = []
            for each, logprob in _top(sampled, self._top_count):
                name, raw = label(each)
                top.append(TopLogprob(name, logprob if logprob > _FLOOR else _FLOOR, raw))
            name, raw = label(sampled.token_id)
            content.append(ChatTokenLogprob(name, max(_FLOOR, sampled.logprob), raw, top))
        return ChatLogprobs(content, None)


def prompt_logprobs(first: Generation, top_count: int | None) -> PromptLogprobs | None:
    if top_count is None or first.prompt_logprobs is None:
        return None
    text_of = first.vocabulary.text_of
    positions: PromptLogprobs = [None]
    for sampled in first.prompt_logprobs:
        own, top = sampled.token_id, dict(_top(sampled, top_count))
        entries = {own: Logprob(max(_FLOOR, sampled.logprob), sampled.rank, text_of(own))}
        for rank, (each, logprob) in enumerate(sampled.top_logprobs, 1):
            if each == own or each in top:
                entries[each] = Logprob(
                    logprob if logprob > _FLOOR else _FLOOR, rank, text_of(each)
                )
        positions.append(entries)
    return positions


def _top(sampled: TokenLogprobs, count: int) -> list[tuple[int, float]]:
    """The `count` likeliest tokens. The sampled one is among them if its rank says so."""
    top = sampled.top_logprobs
    if sampled.rank <= count and sampled.token_id not in dict(top):
        own = (sampled.token_id, sampled.logprob)
        top = [*top[: sampled.rank - 1], own, *top[sampled.rank - 1 :]]  # it lost a tie
    return top[:count]


@functools.lru_cache(maxsize=2)  # a server has one vocabulary
def _labeller(vocabulary: Vocabulary, as_ids: bool) -> Callable[[int], tuple[str, tuple[int, ...]]]:
    """Gives a token's name and its bytes."""

    @functools.cache
    def label(token_id: int) -> tuple[str, tuple[int, ...]]:
        raw = vocabulary.raw_bytes_of(token_id)
        try:
            name = f"token_id:{token_id}" if as_ids else raw.decode()
        except UnicodeDecodeError:  # as OpenAI does, so that parts of characters stay distinct
            name = "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)
        return name, tuple(raw)

    return label
