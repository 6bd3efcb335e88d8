"""Tells a model that gives NaN for every prompt from one that does so for a few.

Clients' requests can't settle that, or one client could make a server look unhealthy. So after a
request has given NaN, the router sends prompts of its own.
"""

import logging
import math
from collections.abc import Callable

from splitserve.errors import NanLogitsError, SplitserveError
from splitserve.protocol.request import Request, Token

logger = logging.getLogger("splitserve")

_PROBES = 3
_CHECK_EVERY_S = 10.0


class ModelCheck:
    def __init__(
        self,
        vocab_size: int,
        submit: Callable[[Request, Callable[[Token | SplitserveError], None]], object],
    ) -> None:
        self.fault: str | None = None  # set while no prompt gives a token
        self._vocab_size = vocab_size
        self._submit = submit
        self._has_given_a_token = False
        self._checked_at = -math.inf
        self._failed_probes = 0

    def on_token(self) -> None:
        self._has_given_a_token, self.fault = True, None

    def on_nan(self, error: NanLogitsError, now: float) -> None:
        if now - self._checked_at < _CHECK_EVERY_S:
            return
        self._checked_at, self._failed_probes = now, 0
        logger.warning("a request failed on %s", error)
        if not self._has_given_a_token:
            self.fault = str(error)  # until a probe shows otherwise
        try:
            for number in range(1, _PROBES + 1):
                token_id = self._vocab_size * number // (_PROBES + 1)
                self._submit(Request(prompt=[token_id], max_tokens=1), self._probe_ended)
        except SplitserveError:
            self._checked_at = -math.inf  # it is overloaded or closing, so the next one asks again

    def _probe_ended(self, event: Token | SplitserveError) -> None:
        self._failed_probes += isinstance(event, NanLogitsError)
        if isinstance(event, NanLogitsError) and self._failed_probes == _PROBES:
            self.fault = str(event)
            logger.error("no prompt gives a token, so the server is unhealthy: %s", event)
