"""The parts of byte-pair encoders that GGUF files and tiktoken's leave out."""

from collections.abc import Iterable, Mapping, Sequence

from tokenizers import Regex, Tokenizer, decoders, pre_tokenizers

# Patterns that cut a text into words. No merge joins two words.
_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _cased_words(suffix: str = f"{_SUFFIX}?", only: str = "") -> str:
    either = r"\p{Lm}\p{Lo}\p{M}" + only
    upper, lower = rf"[\p{{Lu}}\p{{Lt}}{either}]", rf"[\p{{Ll}}{either}]"
    return f"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"


def _any(*patterns: str) -> str:
    return "|".join((*patterns, _SPACES))


GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|\s+(?!\S)|\s+"
LLAMA3 = _any(_SUFFIX, _LEAD + r"\p{L}+", r"\p{N}{1,3}", _SIGNS + r"[\r\n]*")
QWEN2 = _any(_SUFFIX, _LEAD + r"\p{L}+", r"\p{N}", _SIGNS + r"[\r\n]*")
QWEN3_5 = _any(_SUFFIX, _LEAD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")
O200K = _any(_cased_words(), r"\p{N}{1,3}", _SIGNS + r"[\r\n/]*")
TEKKEN = _any(_cased_words(suffix=""), r"\p{N}", _SIGNS + r"[\r\n/]*")
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"
TEKKEN_THOUSANDS = _any(_cased_words(suffix=""), _THOUSANDS, _SIGNS + r"[\r\n/]*")
KIMI = _any(r"\p{Han}+", _cased_words(only=r"&&[^\p{Han}]"), r"\p{N}{1,3}", _SIGNS + r"[\r\n]*")
# Each of these cuts the pieces of the one before it.
DIGITS_THEN_GPT2 = (r"\p{N}", GPT2)
DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    _any(
        r"[!-/:-@\[-`{-~][A-Za-z]+",
        r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
        r" ?[\p{P}\p{S}]+[\r\n]*",
    ),
)
DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", r"\p{N}")


def make_byte_level(backend: Tokenizer, patterns: Sequence[str]) -> None:
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()


def merges_that_spell(tokens: Iterable[str], ids: Mapping[str, int]) -> list[tuple[str, str]]:
    """tiktoken and SentencePiece list no merges: they join any neighbours that spell a token."""
    return [
        (left, right)
        for token in tokens
        for cut in range(1, len(token))
        if (left := token[:cut]) in ids and (right := token[cut:]) in ids
    ]
