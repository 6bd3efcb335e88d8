"""Parsers of text that arrives in pieces.

A parser is a generator that looks at one character, and yields to move on to the next. It never
learns where the pieces were cut, so a stream always joins to the whole reply.
"""

from collections.abc import Callable, Generator
from typing import TypeVar

_T = TypeVar("_T")
ParseSteps = Generator[None, None, _T]


class IncrementalParser:
    def __init__(self) -> None:
        self._char = ""  # empty at the end of the text
        self._steps: ParseSteps[None] | None = None

    def _read(self) -> ParseSteps[None]:
        """Must go on until the end of the text."""
        raise NotImplementedError

    def _push(self, text: str, *, last: bool) -> None:
        steps = self._steps = self._steps or self._read()
        for self._char in text:
            next(steps)
        if last:
            self._char = ""
            for _ in steps:
                pass

    def _spaces(self) -> ParseSteps[str]:
        taken = []
        while self._char.isspace():
            taken.append(self._char)
            yield
        return "".join(taken)

    def _match(self, word: str) -> ParseSteps[str]:
        """Takes as much of `word` as is there, and returns that."""
        for count, char in enumerate(word):
            if self._char != char:
                return word[:count]
            yield
        return word

    def _until(self, marker: str, show: Callable[[str], object]) -> ParseSteps[str]:
        """Shows what comes before a marker, in which the first character is not repeated.

        Returns the marker with the spaces before it, or nothing if the text ended first.
        """
        while self._char:
            spaces = yield from self._spaces()
            seen = yield from self._match(marker)
            if seen == marker:
                return spaces + seen
            show(spaces + seen)
            if not seen:
                show(self._char)
                yield
        return ""

    def _rest(self, show: Callable[[str], object]) -> ParseSteps[None]:
        while self._char:
            show(self._char)
            yield
