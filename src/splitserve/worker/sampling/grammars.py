"""The grammars of an instance's sequences, on the rank that samples.

A matcher only saves work: it is built from the output so far, and each `SamplingMetadata`
brings that output again. The matcher consumes only the tokens that it has not seen.
"""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from msgspec.structs import replace

from splitserve.protocol.request import TokenizerInfo
from splitserve.protocol.step import UNMASKED, CompileGrammar, SamplingMetadata
from splitserve.worker.sampling.matchers import Matchers, failure, in_brief

if TYPE_CHECKING:
    from llguidance import LLMatcher

# Processor time. Every stream in the step waits for a mask, and nearly all take under 1 ms.
MAX_MASK_S = 1.0
MAX_DRAFT_MASKS_S = 0.02  # once a chunk's masks have taken this long, it keeps no more drafts
_FAILED = "the grammar failed: "


@dataclass(slots=True)
class _MatcherState:
    matcher: "LLMatcher"
    consumed: int


class Grammars:
    def __init__(self) -> None:
        self._tokenizers: dict[str, TokenizerInfo] = {}
        self._matchers: dict[str, Matchers] = {}
        self._lock = threading.Lock()
        self._states: dict[int, _MatcherState] = {}

    def accept(self, command: CompileGrammar) -> Callable[[], str | None]:
        """Call this in order of arrival. Its result compiles on any thread, and gives any error."""
        tokenizer_info = command.grammar.tokenizer_info
        self._tokenizers.setdefault(tokenizer_info.digest, tokenizer_info)
        return lambda: self._compile(command)

    def forget(self, sequence: int) -> None:
        self._states.pop(sequence, None)

    def constrain(
        self, sequence: int, rows: list[SamplingMetadata], output: list[int], drafts: list[int]
    ) -> list[SamplingMetadata | str]:
        """Each row with a mask of the tokens that may follow, or why none may.

        The first follows `output`, and each other a draft. Rows past a forbidden one are left out.
        """
        if (state := self._states.get(sequence)) is None:
            return [_FAILED + "its request has ended"]
        ends_at = time.thread_time() + MAX_DRAFT_MASKS_S
        masked = [_masked(state.matcher, output[state.consumed :], rows[0])]
        state.consumed = len(output)
        # llguidance's `rollback` keeps its last mask, and may give that again for another text.
        matcher = state.matcher.deep_copy() if drafts else state.matcher
        for token_id, row in zip(drafts, rows[1:], strict=True):
            if isinstance(last := masked[-1], str) or not _allows(last, token_id):
                break
            has_time = time.thread_time() < ends_at
            masked.append(_masked(matcher, [token_id], row) if has_time else UNMASKED)
        return masked

    def forced(self, sequence: int, output: list[int]) -> list[int]:
        """The tokens that must follow `output`."""
        if (state := self._states.get(sequence)) is None:
            return []
        state.matcher.consume_tokens(output[state.consumed :])
        state.consumed = len(output)
        return [] if state.matcher.is_stopped() else state.matcher.compute_ff_tokens()

    def _compile(self, command: CompileGrammar) -> str | None:
        digest = command.grammar.tokenizer_info.digest
        try:
            with self._lock:
                if digest not in self._matchers:
                    self._matchers[digest] = Matchers(self._tokenizers[digest])
        except (ImportError, ValueError) as error:
            return _FAILED + in_brief(str(error))
        matcher = self._matchers[digest].new(command.grammar.source, command.output)
        if cause := failure(matcher):
            return _FAILED + cause
        self._states[command.sequence] = _MatcherState(matcher, len(command.output))
        return None


def _masked(
    matcher: "LLMatcher", new: list[int], metadata: SamplingMetadata
) -> SamplingMetadata | str:
    began = time.thread_time()
    matcher.consume_tokens(new)
    allowed = matcher.compute_bitmask()
    if cause := failure(matcher):
        return _FAILED + cause
    if time.thread_time() - began > MAX_MASK_S:
        return _FAILED + f"one token took it over {MAX_MASK_S:g} s; simplify it"
    # A grammar that can only end does so, whatever `min_tokens` says.
    banned = metadata.banned if metadata.banned and _any_but(allowed, metadata.banned) else ()
    return replace(metadata, allowed=allowed, banned=banned)


def _allows(row: SamplingMetadata, token_id: int) -> bool:
    assert row.allowed is not None
    return bool(row.allowed[token_id // 8] >> token_id % 8 & 1)


def _any_but(allowed: bytes, tokens: tuple[int, ...]) -> bool:
    return bool(int.from_bytes(allowed, "little") & ~sum(1 << token for token in set(tokens)))
