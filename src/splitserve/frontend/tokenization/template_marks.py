"""Rewriting a chat template so that it writes a mark before each token in its own text.

The mark is a variable, so each rendering can have a fresh one that no message could hold. A
template that looks for a token in a message then finds it only where that has been marked too.
"""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import jinja2
from jinja2 import nodes

MARK = "splitserve_mark"

# With transformers' settings for white space.
_JINJA = jinja2.Environment(trim_blocks=True, lstrip_blocks=True)
_DROPPED = ("whitespace", "comment_begin", "comment", "comment_end", "raw_begin", "raw_end")
# What follows a string that goes on to build a longer one.
_JOINS = ("+", "~", "%", "|", ".")
# Their argument is a set of characters, to which a mark would add.
_STRIPS = ("strip", "lstrip", "rstrip", "trim")
# Where a literal's own text ends, and a value may follow.
_HOLE = re.compile(r"%s|\{\w*\}|\Z")
# These begin any XML tag or list, and a template may put a schema's key after them.
_BRACKETS = ("<", "</", "[", "[/")


@dataclass(frozen=True)
class MarkedTemplate:
    source: str
    literal_tokens: set[str]  # the tokens that it holds whole
    separators: set[str]  # those of them at which it splits a text


class TokenFinder:
    """Finds tokens in a text. For templates, not for messages: its time grows with their number."""

    def __init__(self, tokens: Collection[str]) -> None:
        longest_first = sorted(tokens, key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._beginnings = {token[:end] for token in tokens for end in range(1, len(token))}
        self._longest = max(map(len, tokens), default=0)

    def partial_tokens(self, text: str) -> Iterator[tuple[int, str]]:
        """The beginnings of tokens that a value may complete, as in `'<|' + role + '|>'`."""
        for hole in _HOLE.finditer(text):
            for start in range(max(0, hole.start() - self._longest), hole.start()):
                if (piece := text[start : hole.start()]) in self._beginnings:
                    yield start, piece
                    break


def mark_template(source: str, finder: TokenFinder, *, every_piece: bool) -> MarkedTemplate:
    """A piece of a token is marked if it is clearly meant to build one, or with `every_piece`."""
    lexemes = _lexemes(source)
    words = ["", "", *(value if kind != "string" else "" for kind, value in lexemes), ""]
    written: list[str] = []
    literal_tokens: set[str] = set()
    separators: set[str] = set()
    for index, (kind, value) in enumerate(lexemes):
        if kind not in ("data", "string"):
            written.append(value + (" " if not kind.endswith("_end") else ""))
            continue
        called = words[index] if kind == "string" and words[index + 1] == "(" else ""
        tokens = {found.start(): found[0] for found in finder.pattern.finditer(value)}
        is_joined = kind == "data" or words[index + 3] in _JOINS
        starts = set(tokens).union(
            start
            for start, piece in finder.partial_tokens(value)
            if every_piece or (is_joined and piece not in _BRACKETS)
        )
        literal_tokens.update(tokens.values())
        if called in ("split", "rsplit", "partition", "rpartition"):
            separators.update(tokens.values())
        expression = _expression(value, [] if called in _STRIPS else sorted(starts))
        written.append(f"{{{{ {expression} }}}}" if kind == "data" else f"{expression} ")
    return MarkedTemplate("".join(written), literal_tokens, separators)


def _lexemes(source: str) -> list[tuple[str, str]]:
    """Each kind and value. Text has lost the spaces that Jinja strips, and strings are read."""
    lexemes: list[tuple[str, str]] = []
    for _, kind, value in _JINJA.lex(source):
        if kind == "string":
            value = next(_JINJA.parse(f"{{{{ {value} }}}}").find_all(nodes.Const)).value
        if kind in ("data", "string") and lexemes and lexemes[-1][0] == kind:
            value = lexemes.pop()[1] + value
        if kind not in _DROPPED:
            lexemes.append((kind, value.strip() if kind.endswith(("_begin", "_end")) else value))
    return lexemes


def _expression(text: str, starts: list[int]) -> str:
    pieces = (text[start:end] for start, end in zip([0, *starts], [*starts, None], strict=True))
    joined = f" ~ {MARK} ~ ".join(json.dumps(piece, ensure_ascii=False) for piece in pieces)
    return f"({joined})" if starts else joined
