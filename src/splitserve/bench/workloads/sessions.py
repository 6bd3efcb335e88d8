"""Agent traffic: sessions whose every turn resends the history, with the model's own answers.

A session's text is one stream of random tokens, and each turn's prompt is a longer start of it.
An answer replaces the tokens that follow its prompt. So a failed turn leaves the later ones whole.
"""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from splitserve.bench.workloads.lengths import log_normal
from splitserve.bench.workloads.requests import WorkloadRequest

WORKING_SET_TOKENS = 20_480

_SYSTEM_TOKENS = 512
_SESSION_TOKENS = 4000  # a session ends before it would pass this
_MESSAGE = log_normal(64, 0.6, 400)
_ANSWER = log_normal(16, 0.6, 100)


def agent_turns(count: int, working_set_tokens: int, rng: random.Random) -> list[WorkloadRequest]:
    """The open sessions hold about `working_set_tokens` at any time, and at any rate.

    They are of all ages from the start, and a new one takes the place of each that ends.
    """
    own_tokens = _SESSION_TOKENS - _SYSTEM_TOKENS
    opened = max(1, round((working_set_tokens - _SYSTEM_TOKENS) / (own_tokens / 2)))
    # Each session and its length, the longest paused first.
    paused = [(n, _SYSTEM_TOKENS + int((n + 0.5) / opened * own_tokens)) for n in range(opened)]
    rng.shuffle(paused)
    turns = []
    for index in range(count):
        session, history = paused.pop(rng.randrange(-(-len(paused) // 2)))
        message, answer = _MESSAGE(rng), _ANSWER(rng)
        if history + message + answer > _SESSION_TOKENS:
            session, history, opened = opened, 0, opened + 1
        prompt = (history or _SYSTEM_TOKENS) + message
        turn = WorkloadRequest(index, 0.0, prompt, answer, (0,), _SYSTEM_TOKENS)
        turns.append(msgspec.structs.replace(turn, session=session, history_tokens=history))
        paused.append((session, prompt + answer))
    return turns


class Answer(NamedTuple):
    start: int  # the length of its prompt
    length: int
    token_ids: Sequence[int]  # empty if the server does not give them
    text: str = ""


class Histories:
    """What each session has been answered so far."""

    def __init__(self) -> None:
        self._answers: dict[tuple[int, int], list[Answer]] = defaultdict(list)

    def of(self, request: WorkloadRequest) -> Sequence[Answer]:
        key = request.session_key
        return self._answers.get(key, ()) if key else ()

    def add(self, request: WorkloadRequest, token_ids: Sequence[int], text: str = "") -> None:
        if key := request.session_key:
            answer = Answer(request.prompt_tokens, request.output_tokens, token_ids, text)
            self._answers[key].append(answer)

    def earlier_turns(self, requests: Sequence[WorkloadRequest]) -> Iterator[WorkloadRequest]:
        """For each session that began before these requests, one that brings its history."""
        seen = set(self._answers)
        for request in requests:
            if (key := request.session_key) and key not in seen:
                seen.add(key)
                if (length := min(request.history_tokens, request.prompt_tokens) - 1) > 0:
                    yield msgspec.structs.replace(request, prompt_tokens=length, output_tokens=1)


def with_answers(token_ids: list[int], answers: Sequence[Answer]) -> list[int]:
    length = len(token_ids)
    for answer in answers:
        token_ids[answer.start : answer.start + len(answer.token_ids)] = answer.token_ids
    return token_ids[:length]
