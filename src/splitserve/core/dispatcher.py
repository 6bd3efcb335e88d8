"""The front end's decisions. It owns each request's truth: the prompt and the tokens delivered.

Whatever an instance holds can be rebuilt from that. So a lost request, a gap in its tokens, and two
instances that disagree about a token all have one cure: a new attempt from what the client has.
"""

from dataclasses import dataclass, field

from splitserve.core.commands import Deliver, Link, Send
from splitserve.core.settings import Timeouts
from splitserve.spec import messages
from splitserve.spec.errors import SplitserveError, WorkerError
from splitserve.spec.messages import Attempt, Message
from splitserve.spec.peers import InstanceInfo
from splitserve.spec.request import Request, Timeline, Token
from splitserve.spec.status import Load

_MAX_FRUITLESS_ATTEMPTS = 8


@dataclass(frozen=True, slots=True)
class Route:
    prefill: InstanceInfo
    decode: InstanceInfo  # the same instance, for no hand-off


@dataclass(slots=True)
class _Flight:
    request: Request
    route: Route
    timeline: Timeline
    attempt: Attempt
    output: list[int] = field(default_factory=list)
    fruitless_attempts: int = 0
    # The rest describes the current attempt. Its owner is the instance that will finish it.
    owner: InstanceInfo = field(init=False)
    owner_next: int = 0  # index of the owner's next token
    early: dict[int, Token] = field(default_factory=dict)
    prefilling: bool = False
    heard_at: float = 0.0


class Dispatcher:
    def __init__(self, instances: list[InstanceInfo], timeouts: Timeouts) -> None:
        self.loads: dict[str, Load] = {}
        self.waiting = 0  # requests with no token yet
        self._instances: dict[Link, InstanceInfo] = {info.address: info for info in instances}
        self._timeouts = timeouts
        self._flights: dict[int, _Flight] = {}
        self._commands: list[Send | Deliver] = []

    @property
    def in_flight(self) -> int:
        return len(self._flights)

    def submit(self, request_id: int, request: Request, route: Route, now: float) -> Timeline:
        flight = _Flight(request, route, Timeline(now), Attempt(request_id, 0))
        self._flights[request_id] = flight
        self.waiting += 1
        self._launch(flight, now)
        return flight.timeline

    def abort(self, request_id: int, now: float) -> None:
        if flight := self._flights.get(request_id):
            self._recall(flight)
            self._land(flight, now)

    def receive(self, sender: Link, message: Message, now: float) -> None:
        instance = self._instances.get(sender)
        if instance is None:
            return
        match message:
            case messages.Tokens(tokens):
                for attempt, token in tokens:
                    if flight := self._flight(attempt):
                        self._token(flight, instance, token, now)
                    elif not token.finish_reason:
                        # Its abort may have been lost.
                        self._commands.append(Send(sender, messages.Abort(attempt)))
            case messages.Reached(attempt, phase):
                if (flight := self._flight(attempt)) and getattr(flight.timeline, phase) is None:
                    setattr(flight.timeline, phase, now)
            case messages.Failed(attempt, cause):
                if flight := self._flight(attempt):
                    self._fail(flight, WorkerError(f"{instance.id}: {cause}"), now)
            case messages.Report(load, unknown):
                self.loads[instance.id] = load
                for attempt in unknown:
                    if flight := self._flight(attempt):
                        self._retry(flight, now)

    def instance_lost(self, instance: InstanceInfo, error: SplitserveError, now: float) -> None:
        """Fail its requests. One whose prompt it had finished carries on at the decode instance."""
        self._instances.pop(instance.address, None)
        for flight in list(self._flights.values()):
            if flight.owner is instance or (flight.prefilling and flight.route.prefill is instance):
                self._fail(flight, error, now)

    def tick(self, now: float) -> None:
        quiet: dict[Link, list[Attempt]] = {link: [] for link in self._instances}
        for flight in list(self._flights.values()):
            if now - flight.heard_at < self._timeouts.quiet_s:
                continue
            if flight.early:
                self._retry(flight, now)
            else:
                flight.heard_at = now
                quiet[flight.owner.address].append(flight.attempt)
        self._commands += (Send(link, messages.Poll(attempts)) for link, attempts in quiet.items())

    def commands(self) -> list[Send | Deliver]:
        commands, self._commands = self._commands, []
        return commands

    def _flight(self, attempt: Attempt) -> _Flight | None:
        flight = self._flights.get(attempt.request)
        return flight if flight and flight.attempt == attempt else None

    def _launch(self, flight: _Flight, now: float) -> None:
        prefill, decode = flight.route.prefill, flight.route.decode
        if prefill.address not in self._instances:
            prefill = decode
        elif flight.request.max_tokens - len(flight.output) == 1:
            decode = prefill
        flight.owner, flight.owner_next, flight.early = decode, len(flight.output), {}
        flight.prefilling, flight.heard_at = prefill is not decode, now
        contents = (flight.attempt, flight.request, flight.output.copy())
        if prefill is decode:
            self._commands.append(Send(decode.address, messages.Submit(*contents)))
        else:
            self._commands.append(Send(prefill.address, messages.Submit(*contents, hand_off=True)))
            self._commands.append(Send(decode.address, messages.Submit(*contents, source=prefill)))

    def _token(self, flight: _Flight, sender: InstanceInfo, token: Token, now: float) -> None:
        if sender is not flight.owner:
            # The prefill instance's token, ahead of the owner's repeat of it.
            if token.index == len(flight.output):
                if token.finish_reason:
                    self._recall(flight)
                self._deliver(flight, token, now)
            return
        if token.index >= flight.owner_next:
            flight.early[token.index] = token
        # The owner's tokens count only in its own order, so each follows what the client has.
        while (ready := flight.early.pop(flight.owner_next, None)) is not None:
            flight.owner_next += 1
            if ready.index == len(flight.output):
                self._deliver(flight, ready, now)
            elif ready.token_id != flight.output[ready.index]:
                self._retry(flight, now)

    def _deliver(self, flight: _Flight, token: Token, now: float) -> None:
        if not flight.output:
            self.waiting -= 1
            flight.timeline.first_token = now
        flight.output.append(token.token_id)
        flight.heard_at, flight.prefilling, flight.fruitless_attempts = now, False, 0
        self._commands.append(Deliver(flight.attempt.request, token))
        if token.finish_reason:
            self._land(flight, now)

    def _retry(self, flight: _Flight, now: float) -> None:
        flight.fruitless_attempts += 1
        if flight.fruitless_attempts >= _MAX_FRUITLESS_ATTEMPTS:
            cause = f"{flight.owner.id} lost the request {_MAX_FRUITLESS_ATTEMPTS} times in a row"
            self._fail(flight, WorkerError(cause), now)
        elif flight.route.decode.address not in self._instances:
            self._fail(flight, WorkerError(f"{flight.route.decode.id} is gone"), now)
        else:
            self._recall(flight)
            flight.attempt = Attempt(flight.attempt.request, flight.attempt.number + 1)
            self._launch(flight, now)

    def _fail(self, flight: _Flight, error: SplitserveError, now: float) -> None:
        self._commands.append(Deliver(flight.attempt.request, error))
        self.abort(flight.attempt.request, now)

    def _recall(self, flight: _Flight) -> None:
        for address in dict.fromkeys((flight.route.prefill.address, flight.owner.address)):
            if address in self._instances:
                self._commands.append(Send(address, messages.Abort(flight.attempt)))

    def _land(self, flight: _Flight, now: float) -> None:
        del self._flights[flight.attempt.request]
        self.waiting -= not flight.output
        flight.early.clear()
        flight.timeline.ended = now
