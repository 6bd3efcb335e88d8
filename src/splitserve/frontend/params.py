"""What a caller may say about how to generate, checked once for every front end."""

import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NoReturn

from splitserve.spec.errors import InvalidRequestError
from splitserve.spec.request import Sampling

MAX_STOP_STRINGS = 64
MAX_STOP_STRING_CHARS = 1024
MAX_STOP_TOKEN_IDS = 1024

_INT32_MAX = 2**31 - 1
# Samplers work in float32, where dividing by less than this can overflow.
_GREEDY_BELOW = 1e-5
# A smaller share could round to zero there, and keep no token at all.
_LEAST_TOP_P = 1e-9


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """vLLM's names and defaults. A bad value raises `InvalidRequestError`, naming the field."""

    temperature: float = 1.0  # 0: greedy
    top_k: int = 0  # 0 or -1: no limit
    top_p: float = 1.0
    seed: int | None = None  # None or -1: a fresh one for each request
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    stop: str | Sequence[str] | None = ()
    stop_token_ids: Sequence[int] | None = ()
    ignore_eos: bool = False
    max_tokens: int | None = 16  # None: up to the length limit

    def __post_init__(self) -> None:
        checked = {
            "temperature": _number("temperature", self.temperature, 0, 10_000),
            "top_k": _integer("top_k", self.top_k, -1, _INT32_MAX),
            "top_p": _number("top_p", self.top_p, 0, 1),
            "presence_penalty": _number("presence_penalty", self.presence_penalty, -2, 2),
            "frequency_penalty": _number("frequency_penalty", self.frequency_penalty, -2, 2),
            "repetition_penalty": _number("repetition_penalty", self.repetition_penalty, 0.01, 100),
            "stop": _stop_strings(self.stop),
            "stop_token_ids": _stop_token_ids(self.stop_token_ids),
        }
        if self.top_p == 0:
            _refuse("top_p", "above 0", self.top_p)
        if not isinstance(self.ignore_eos, bool):
            _refuse("ignore_eos", "true or false", self.ignore_eos)
        if self.seed is not None:
            seed = _integer("seed", self.seed, -(2**63), 2**64 - 1)
            checked["seed"] = None if seed == -1 else seed
        if self.max_tokens is not None:
            checked["max_tokens"] = _integer("max_tokens", self.max_tokens, 1, _INT32_MAX)
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    def sampling(self, spare_seed: int) -> Sampling:
        """The part that the sampler needs. `spare_seed` serves if the caller gave none."""
        return Sampling(
            temperature=0.0 if self.temperature < _GREEDY_BELOW else self.temperature,
            top_k=max(self.top_k, 0),
            top_p=max(self.top_p, _LEAST_TOP_P),
            seed=(spare_seed if self.seed is None else self.seed) % 2**64,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
        )


def _refuse(name: str, wanted: str, value: object) -> NoReturn:
    # Python refuses to print an integer of thousands of digits.
    huge = isinstance(value, int) and value.bit_length() > 128
    shown = "a huge integer" if huge else reprlib.repr(value)
    raise InvalidRequestError(f"{name} must be {wanted}, not {shown}", name)


def _within(value: Any, kind: type, low: float, high: float) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool) and low <= value <= high  # type: ignore[operator]


def _number(name: str, value: Any, low: float, high: float) -> float:
    if not _within(value, Real, low, high):
        _refuse(name, f"a number from {low} to {high}", value)
    return float(value)


def _integer(name: str, value: Any, low: int, high: int) -> int:
    if not _within(value, Integral, low, high):
        _refuse(name, f"an integer from {low} to {high}", value)
    return int(value)


def _items(name: str, value: object, limit: int) -> Sequence[object]:
    if value is None:
        return ()
    if not isinstance(value, list | tuple) or len(value) > limit:
        _refuse(name, f"a list of at most {limit} items", value)
    return value


def _stop_strings(value: object) -> tuple[str, ...]:
    stops = []
    for stop in _items("stop", [value] if isinstance(value, str) else value, MAX_STOP_STRINGS):
        if not isinstance(stop, str) or not 0 < len(stop) <= MAX_STOP_STRING_CHARS:
            _refuse("stop", f"text of 1 to {MAX_STOP_STRING_CHARS} characters", stop)
        stops.append(stop)
    return tuple(stops)


def _stop_token_ids(value: object) -> tuple[int, ...]:
    items = _items("stop_token_ids", value, MAX_STOP_TOKEN_IDS)
    return tuple(_integer("stop_token_ids", item, 0, _INT32_MAX) for item in items)
