"""Drafts from text: what followed the last time that a stream's latest tokens were seen.

Tokens are held as the characters of a string, so that a search runs in C and needs no index.
"""

import sys
from collections import OrderedDict
from collections.abc import Iterable

MAX_VOCAB_SIZE = sys.maxunicode
_SEPARATOR = chr(sys.maxunicode)
_LONG_ENOUGH = 32  # no longer match is looked for
_ANSWER_TOKENS = 1 << 15  # kept for each cache salt
_SALTS = 64


def _as_text(token_ids: Iterable[int]) -> str:
    return "".join(map(chr, token_ids))


class RecentAnswers:
    """By cache salt, which covers the tenant, so that a draft's speed tells nobody of another's."""

    def __init__(self) -> None:
        self._texts: OrderedDict[bytes, str] = OrderedDict()

    def add(self, salt: bytes, answer: list[int]) -> None:
        text = self._texts.pop(salt, "") + _as_text(answer[-_ANSWER_TOKENS:]) + _SEPARATOR
        self._texts[salt] = text[-_ANSWER_TOKENS:]
        if len(self._texts) > _SALTS:
            self._texts.popitem(last=False)

    def of(self, salt: bytes) -> str:
        return self._texts.get(salt, "")


class SuffixMatch:
    """The longest earlier occurrence of one stream's end, and of those the latest."""

    def __init__(self) -> None:
        self.length = 0
        self._text = ""
        self._source: str | None = None  # None: its own text
        self._end = 0  # in the source

    @property
    def is_long(self) -> bool:
        return self.length >= _LONG_ENOUGH

    def follow(self, tokens: list[int]) -> None:
        """Take the new tokens. The match goes on if they are what it foretold."""
        new = _as_text(tokens[len(self._text) :])
        self._text += new
        if self.length and (self._source or self._text).startswith(new, self._end):
            self.length, self._end = self.length + len(new), self._end + len(new)
        else:
            self.length = 0

    def search(self, answers: str) -> None:
        """For a longer match. It reads each text once."""
        text = self._text
        for source in (text, answers):
            limit = len(source) - 1  # something must follow
            while not self.is_long and self.length < len(text):
                length = self.length + 1
                if (start := source.rfind(text[-length:], 0, limit)) < 0:
                    break
                end, most = start + length, min(start + length, len(text), _LONG_ENOUGH)
                while length < most and source[end - length - 1] == text[-length - 1]:
                    length += 1
                self.length, self._end, limit = length, end, end - 1
                self._source = None if source is text else source

    def continuation(self, most: int) -> list[int]:
        if not self.length:
            return []
        after = (self._source or self._text)[self._end : self._end + most]
        if self._source is None:  # a match that reaches the end of its own text is a cycle
            after = (after * most)[:most]
        return list(map(ord, after.partition(_SEPARATOR)[0]))
