"""The grammars of an instance's sequences, on the rank that samples.

A matcher only saves work: it is built from the output so far, and each draw brings that output
again, of which the matcher takes what it has not seen.
"""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from msgspec.structs import replace

from splitserve.protocol.request import TokenizerInfo
from splitserve.protocol.step import CompileGrammar, SamplingMetadata
from splitserve.worker.sampling.matchers import Matchers, failure, in_brief

if TYPE_CHECKING:
    from llguidance import LLMatcher

# Processor time. Every stream in the step waits for a mask, and nearly all take under 1 ms.
MAX_MASK_S = 1.0
_FAILED = "the grammar failed: "


@dataclass(slots=True)
class _Progress:
    matcher: "LLMatcher"
    taken: int


class Grammars:
    def __init__(self) -> None:
        self._lexicons: dict[str, TokenizerInfo] = {}
        self._matchers: dict[str, Matchers] = {}
        self._making = threading.Lock()
        self._progress: dict[int, _Progress] = {}

    def accept(self, order: CompileGrammar) -> Callable[[], str | None]:
        """Call this in order of arrival. Its result compiles on any thread, and gives any error."""
        self._lexicons.setdefault(order.grammar.tokenizer_info.digest, order.grammar.tokenizer_info)
        return lambda: self._compile(order)

    def forget(self, sequence: int) -> None:
        self._progress.pop(sequence, None)

    def constrain(
        self, sequence: int, draw: SamplingMetadata, output: list[int]
    ) -> SamplingMetadata | str:
        """The draw with the tokens that may follow `output`, or why there are none."""
        progress = self._progress.get(sequence)
        if progress is None:
            return _FAILED + "its request has ended"
        began = time.thread_time()
        progress.matcher.consume_tokens(output[progress.taken :])
        progress.taken = len(output)
        allowed = progress.matcher.compute_bitmask()
        if cause := failure(progress.matcher):
            return _FAILED + cause
        if time.thread_time() - began > MAX_MASK_S:
            return _FAILED + f"one token took it over {MAX_MASK_S:g} s; simplify it"
        # A grammar that can only end does so, whatever `min_tokens` says.
        banned = draw.banned if draw.banned and _any_but(allowed, draw.banned) else ()
        return replace(draw, allowed=allowed, banned=banned)

    def _compile(self, order: CompileGrammar) -> str | None:
        digest = order.grammar.tokenizer_info.digest
        try:
            with self._making:
                if digest not in self._matchers:
                    self._matchers[digest] = Matchers(self._lexicons[digest])
        except (ImportError, ValueError) as error:
            return _FAILED + in_brief(str(error))
        matcher = self._matchers[digest].new(order.grammar.source, order.output)
        if cause := failure(matcher):
            return _FAILED + cause
        self._progress[order.sequence] = _Progress(matcher, len(order.output))
        return None


def _any_but(allowed: bytes, tokens: tuple[int, ...]) -> bool:
    return bool(int.from_bytes(allowed, "little") & ~sum(1 << token for token in set(tokens)))
