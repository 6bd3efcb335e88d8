"""llguidance's matchers, the same for the front end's check and for the rank that samples."""

import zlib
from typing import TYPE_CHECKING

from splitserve.protocol.request import TokenizerInfo

if TYPE_CHECKING:
    from llguidance import LLMatcher

_MAX_CAUSE_CHARS = 300


class Matchers:
    """Slow to make, and so made once for a tokenizer. Only this loads llguidance."""

    def __init__(self, tokenizer_info: TokenizerInfo) -> None:
        import llguidance

        assert tokenizer_info.packed is not None
        self._tokenizer = llguidance.LLTokenizer(
            zlib.decompress(tokenizer_info.packed).decode(),
            n_vocab=tokenizer_info.size,
            eos_token=list(tokenizer_info.end_token_ids),
        )
        self._limits = llguidance.LLParserLimits(verbose_errors=False)
        self._make = llguidance.LLMatcher

    def new(self, source: str, output: list[int]) -> "LLMatcher":
        """One that has consumed `output`. Ask `failure` how that went."""
        matcher = self._make(self._tokenizer, source, log_level=0, limits=self._limits)
        matcher.consume_tokens(output)
        matcher.compute_bitmask()  # the first is much the slowest
        return matcher

    def encodes_as_text(self, text: str) -> bool:
        """Whether its usual tokens are all ordinary ones, and spell it exactly."""
        tokens = self._tokenizer.tokenize_str(text)
        has_special = any(map(self._tokenizer.is_special_token, tokens))
        return not has_special and self._tokenizer.decode_bytes(tokens) == text.encode()


def failure(matcher: "LLMatcher") -> str | None:
    return in_brief(matcher.get_error()) if matcher.is_error() else None


def in_brief(error: str) -> str:
    """llguidance goes on to quote the grammar."""
    return error.strip().partition("\n")[0][:_MAX_CAUSE_CHARS]
