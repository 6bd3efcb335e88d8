"""Deltas gathered into a `RequestOutput`."""

from dataclasses import dataclass, field

from splitserve.frontend.generation import Generation
from splitserve.frontend.outputs import CompletionOutput, Delta, Finish, Logprobs, RequestOutput
from splitserve.frontend.sampling_params import SamplingParams
from splitserve.frontend.tokenization.prompts import Prompt


@dataclass(slots=True)
class _Choice:
    token_ids: list[int] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    cumulative_logprob: float = 0.0
    finish_reason: Finish | None = None
    stop_reason: str | int | None = None


class Transcript:
    """One request's output so far."""

    def __init__(self, request_id: str, prompt: Prompt, params: SamplingParams) -> None:
        self._request_id = request_id
        self._prompt = prompt
        self._has_logprobs = params.logprobs is not None
        self._choices = [_Choice() for _ in range(params.n)]

    def add(self, index: int, delta: Delta) -> None:
        choice = self._choices[index]
        choice.finish_reason, choice.stop_reason = delta.finish_reason, delta.stop_reason
        if delta.token_id is None:
            return
        choice.token_ids.append(delta.token_id)
        choice.texts.append(delta.text)
        if delta.logprobs is not None:
            choice.logprobs.append(delta.logprobs)
            choice.cumulative_logprob += delta.logprobs[delta.token_id].logprob

    def abort(self) -> None:
        for choice in self._choices:
            choice.finish_reason = choice.finish_reason or "abort"

    def output(self, first: Generation) -> RequestOutput:
        """`first` is choice 0, which speaks for the prompt."""
        completions = [
            CompletionOutput(
                index=index,
                text="".join(choice.texts),
                token_ids=choice.token_ids.copy(),
                token_texts=choice.texts.copy(),
                cumulative_logprob=choice.cumulative_logprob if self._has_logprobs else None,
                logprobs=choice.logprobs.copy() if self._has_logprobs else None,
                finish_reason=choice.finish_reason,
                stop_reason=choice.stop_reason,
            )
            for index, choice in enumerate(self._choices)
        ]
        return RequestOutput(
            request_id=self._request_id,
            prompt=self._prompt.text,
            prompt_token_ids=self._prompt.token_ids,
            prompt_logprobs=first.prompt_logprobs,
            outputs=completions,
            finished=all(completion.finished() for completion in completions),
            num_cached_tokens=first.cached_tokens,
            timeline=first.timeline,
        )
