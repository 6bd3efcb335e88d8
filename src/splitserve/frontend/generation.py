"""One request's life in the front end.

made by `Engine.prepare` -> `start` -> a `Delta` a token -> a finish reason, an error or `abort`
"""

from collections.abc import Callable

from splitserve.frontend.detokenizer import Detokenizer, Vocabulary
from splitserve.frontend.outputs import Delta, Finish
from splitserve.frontend.params import SamplingParams
from splitserve.frontend.stops import StopScanner
from splitserve.runtime.router import Handle, Router
from splitserve.spec.errors import SplitserveError
from splitserve.spec.request import Request, Timeline, Token

Event = Delta | SplitserveError
# Called on the engine's loop. It must neither block nor raise.
Listener = Callable[["Generation", Event], None]


class Generation:
    def __init__(
        self,
        index: int,
        request: Request,
        params: SamplingParams,
        vocabulary: Vocabulary,
        listener: Listener,
    ) -> None:
        self.index = index  # among the prompts that were prepared together
        self.request = request
        self.listener = listener
        self.cached_tokens = 0
        self.aborted = False
        self._callers_stop_ids = params.stop_token_ids or ()
        self._detokenizer = Detokenizer(vocabulary, request.prompt)
        self._scanner = StopScanner(params.stop) if params.stop else None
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
        if token.index == 0:
            self.cached_tokens = token.cached_tokens

        finish: Finish | None = token.finish_reason
        stop_reason: str | int | None = None
        if finish == "stop":
            text = ""
            if token.token_id in self._callers_stop_ids:
                stop_reason = token.token_id
        else:
            text = self._detokenizer.add(token.token_id)
        if finish is not None:
            text += self._detokenizer.finish()

        if self._scanner is not None:
            text, stop = self._scanner.feed(text, last=finish is not None)
            if stop is not None:
                finish, stop_reason = "stop", stop
                self.abort()
        self.listener(self, Delta(token.token_id, text, finish, stop_reason))
