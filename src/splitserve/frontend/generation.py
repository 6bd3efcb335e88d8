"""One choice's life in the front end.

made by `Engine.prepare` -> `start` -> a `Delta` a token -> a finish reason, an error or `abort`
"""

from collections.abc import Callable
from typing import NamedTuple

from splitserve.errors import SplitserveError
from splitserve.frontend.outputs import Delta, Finish, Logprob, Logprobs, PromptLogprobs
from splitserve.frontend.sampling_params import SamplingParams
from splitserve.frontend.tokenization.detokenizer import Detokenizer, Vocabulary
from splitserve.frontend.tokenization.stop_strings import StopScanner
from splitserve.protocol.request import Request, Timeline, Token, TokenLogprobs
from splitserve.runtime.router.router import Handle, Router

Event = Delta | SplitserveError
# Called on the engine's loop. It must neither block nor raise.
Listener = Callable[["Generation", Event], None]


class Place(NamedTuple):
    overall: int
    prompt: int
    choice: int


class Generation:
    """Choice 0 speaks for its prompt, with `cached_tokens` and `prompt_logprobs`.

    Both are set before its first delta, though another choice's deltas may come earlier.
    """

    def __init__(
        self,
        place: Place,
        request: Request,
        params: SamplingParams,
        vocabulary: Vocabulary,
        listener: Listener,
        *,
        opens_reply: bool = False,
    ) -> None:
        self.index = place.overall  # among all that were prepared together, as OpenAI counts
        self.prompt_index = place.prompt
        self.choice = place.choice  # 0 to `n - 1`
        self.choices = params.n
        self.request = request
        self.listener = listener
        self.cached_tokens = 0
        self.prompt_logprobs: PromptLogprobs | None = None
        self.aborted = False
        self._params = params
        self._vocabulary = vocabulary
        self._detokenizer = Detokenizer(
            vocabulary,
            () if opens_reply else request.prompt,
            skip_special_tokens=params.skip_special_tokens,
            keep_first_space=request.grammar is not None,  # the grammar has counted it as text
        )
        keep_stop = params.include_stop_str_in_output
        self._scanner = StopScanner(params.stop, keep_stop=keep_stop) if params.stop else None
        self._handle: Handle | None = None

    @property
    def timeline(self) -> Timeline | None:
        return self._handle.timeline if self._handle else None

    def start(self, router: Router) -> None:
        self._handle = router.submit(self.request, self._on_token)

    def abort(self) -> None:
        """Frees the request. Harmless at any stage, and the listener hears no more."""
        self.aborted = True
        if self._handle is not None:
            self._handle.abort()

    def _on_token(self, token: Token | SplitserveError) -> None:
        if not isinstance(token, Token):
            self.listener(self, token)
            return
        if token.index == 0 and self.choice == 0:
            self.cached_tokens = token.cached_tokens
            if token.prompt_scores is not None:
                self.prompt_logprobs = [None, *map(self._logprobs, token.prompt_scores)]
        wanted = self._params.max_tokens != 0
        self.listener(self, self._delta(token) if wanted else Delta(None, "", "length"))

    def _delta(self, token: Token) -> Delta:
        params = self._params
        finish: Finish | None = token.finish_reason
        stop_reason: str | int | None = None
        if finish == "stop" and token.token_id in (params.stop_token_ids or ()):
            stop_reason = token.token_id
        is_shown = finish != "stop" or params.include_stop_str_in_output
        text = self._detokenizer.add(token.token_id) if is_shown else ""
        if finish is not None:
            text += self._detokenizer.finish()

        if self._scanner is not None and token.index >= params.min_tokens:
            text, stop = self._scanner.feed(text, last=finish is not None)
            if stop is not None:
                finish, stop_reason = "stop", stop
                self.abort()
        logprobs = None if token.score is None else self._logprobs(token.score)
        return Delta(token.token_id, text, finish, stop_reason, logprobs)

    def _logprobs(self, score: TokenLogprobs) -> Logprobs:
        text_of = self._vocabulary.text_of
        found = {score.token_id: Logprob(score.logprob, score.rank, text_of(score.token_id))}
        for rank, (token_id, logprob) in enumerate(score.likeliest, 1):
            found[token_id] = Logprob(logprob, rank, text_of(token_id))
        return found
