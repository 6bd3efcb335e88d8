"""Infers the block size and the time unit of a trace with `hash_ids`, which states neither.

Mooncake's traces have 512 tokens an id and whole milliseconds. Qwen's Bailian traces have the same
keys, with 16 tokens an id and seconds with a fraction.
"""

from collections.abc import Sequence
from typing import NamedTuple

from splitserve.bench.traces.files import BadRowError

_MOONCAKE_TOKENS = 512
_BAILIAN_TOKENS = 16
_LARGER_TOKENS = (1024, 2048, 4096, 8192)
_SAMPLE_PROMPTS = 500


class HashedPrompt(NamedTuple):
    line: int
    tokens: int
    ids: int


def block_tokens(prompts: Sequence[HashedPrompt]) -> int:
    """The size whose blocks match the ids. A prompt's last, partial block may have one or not."""
    if not prompts:
        return 0
    overfull = next((each for each in prompts if each.ids > _blocks(each, _MOONCAKE_TOKENS)), None)
    if overfull is None:
        # Few ids may also name just the start of a prompt, so a larger size needs good evidence.
        sizes = _LARGER_TOKENS if len({each.ids for each in prompts}) > 2 else ()
        exact = (size for size in sizes if all(p.ids == _blocks(p, size) for p in prompts))
        return next(exact, _MOONCAKE_TOKENS)
    sample = prompts[:: -(-len(prompts) // _SAMPLE_PROMPTS)]

    def matches(size: int) -> int:
        return sum(each.tokens // size <= each.ids <= _blocks(each, size) for each in sample)

    # Short prompts match several sizes. Then a power of two is the likeliest, and the larger one.
    size = max(range(_MOONCAKE_TOKENS, 0, -1), key=lambda n: (matches(n), n.bit_count() == 1))
    if 2 * matches(size) <= len(sample) and size != _MOONCAKE_TOKENS:
        raise BadRowError(
            overfull.line,
            f"{overfull.ids:,} hash_ids for {overfull.tokens:,} tokens, and no block size matches "
            "most lines; give each block of a prompt one id",
        )
    return size


def time_unit_s(times: Sequence[float], block: int, line: int) -> float:
    """If the times suggest one format and the block size the other, the mean gap decides."""
    has_fractions = any(time % 1 for time in times)
    if has_fractions == (block == _BAILIAN_TOKENS):
        return 1.0 if has_fractions else 1e-3
    gap = (max(times) - min(times)) / max(1, len(times) - 1)
    unclear_from = 10 if block == _BAILIAN_TOKENS else 1
    if unclear_from <= gap < 10 * unclear_from:
        raise BadRowError(
            line,
            f"requests are {gap:.3g} apart on average, which may be seconds or milliseconds; "
            "name the time timestamp_s or timestamp_ms",
        )
    return 1.0 if gap < unclear_from else 1e-3


def _blocks(prompt: HashedPrompt, size: int) -> int:
    return -(-prompt.tokens // size)
