"""What a caller asks for, and what has come of it so far."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields

import splitserve

RequestId = str | int

# The values at which these ask for one plain continuation, the only kind there is.
_PLAIN: dict[str, list[object]] = {
    "use_beam_search": [False],
    "n": [1],
    "best_of": [1, None],
    "logprobs": [None],
}


@dataclass
class SamplingParams:
    n: int = 1
    best_of: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = -1
    use_beam_search: bool = False
    stop: str | Sequence[str] | None = None
    ignore_eos: bool = False
    max_tokens: int = 16
    logprobs: int | None = None

    def __post_init__(self) -> None:
        self.stop = list(self.translated().stop or ())
        self.best_of = self.best_of or self.n

    def translated(self) -> splitserve.SamplingParams:
        for name, plain in _PLAIN.items():
            if (value := getattr(self, name)) not in plain:
                message = f"{name} = {value!r} is not supported; leave it out"
                raise splitserve.InvalidRequestError(message, name)
        same_names = (each.name for each in fields(SamplingParams) if each.name not in _PLAIN)
        return splitserve.SamplingParams(**{name: getattr(self, name) for name in same_names})


@dataclass
class Request:
    """Shared by all of a request's step outputs, so it shows the latest state."""

    request_id: RequestId
    prompt: str
    prompt_token_ids: list[int]
    sampling_params: SamplingParams
    generated_tokens: list[str] = field(default_factory=list)
    generated_token_ids: list[int] = field(default_factory=list)
    is_finished: bool = False

    def get_response(self) -> str:
        return "".join(self.generated_tokens)

    def get_input_len(self) -> int:
        return len(self.prompt_token_ids)

    def get_output_len(self) -> int:
        return len(self.generated_token_ids)
