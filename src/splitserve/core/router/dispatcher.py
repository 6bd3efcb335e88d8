"""The front end's decisions. It owns each request's truth: the prompt and the tokens delivered.

Whatever an instance holds can be rebuilt from that. So a lost instance, a lost request, a gap in
the tokens, and two instances that disagree on one all have the same cure: a new attempt from what
the client has. A request that keeps being there when instances die is tried apart from other such
suspects, and fails if they die again.
"""

import math
from collections import Counter

from msgspec.structs import replace

from splitserve.config.slo import SLOConfig
from splitserve.core.commands import Deliver, DispatcherCommand, GaveUp, PeerLink, Send
from splitserve.core.router.core_allocation import lend_cores
from splitserve.core.router.instances import InstanceTable, InstanceView
from splitserve.core.router.kv_handshakes import HandshakeTracker
from splitserve.core.router.policies import Policy, Route, RoutingRequest
from splitserve.core.router.request_state import LOSSES_TO_CONVICT, AttemptState, RequestState
from splitserve.core.router.shedding import Shedder
from splitserve.core.router.stalls import Watchdog
from splitserve.core.timeouts import Timeouts
from splitserve.errors import NanLogitsError, SplitserveError, WorkerError
from splitserve.protocol import messages
from splitserve.protocol.instance_info import InstanceInfo
from splitserve.protocol.messages import Attempt, Message
from splitserve.protocol.request import Request, Timeline, Token

_MAX_FRUITLESS_ATTEMPTS = 8
_MOVE_AFTER = 0.1  # of the bound on a request's delay


class Dispatcher:
    def __init__(
        self,
        policy: Policy,
        timeouts: Timeouts,
        *,
        hands_off: bool = True,
        aims_at: SLOConfig | None = None,
        shed_past: SLOConfig | None = None,
        max_delay_s: float = math.inf,
    ) -> None:
        self.members = InstanceTable()
        self.pairs = HandshakeTracker(roles_change=aims_at is not None)
        self.watchdog = Watchdog(timeouts.stall_s)
        self.waiting_by_tenant: Counter[bytes] = Counter()  # requests with no token yet
        self.failovers = 0
        self._policy = policy
        self._timeouts = timeouts
        self._hands_off = hands_off
        self._aims_at = aims_at
        self._max_delay_s = max_delay_s
        self._shedder = Shedder(shed_past, is_paced=bool(aims_at)) if shed_past else None
        self._lends_cores = False
        self._flights: dict[int, RequestState] = {}
        self._parked: dict[RequestState, None] = {}  # in order of arrival
        self._held: dict[
            RequestState, None
        ] = {}  # routed, and waiting to hear that the route is alive
        self._sounded: set[InstanceView] = set()
        self._families: dict[int, dict[RequestState, None]] = {}
        self._commands: list[DispatcherCommand] = []

    @property
    def in_flight(self) -> int:
        return len(self._flights)

    @property
    def waiting(self) -> int:
        return self.waiting_by_tenant.total()

    def may_queue(self, count: int, tenant: bytes, limit: int) -> bool:
        """A full queue still takes a tenant's even share, or one could shut the others out."""
        if self.waiting + count <= limit:
            return True
        tenants = len({tenant, *+self.waiting_by_tenant})
        return self.waiting_by_tenant[tenant] + count <= limit // tenants

    def add(self, info: InstanceInfo) -> None:
        """It gets requests once it has answered a poll."""
        self._lends_cores |= info.cores is not None
        self._poll(self.members.add(info), [])

    def remove(self, link: PeerLink, cause: str, now: float) -> None:
        """Its requests resume elsewhere."""
        member = self.members.by_link.get(link)
        if member is None:
            return
        self.members.remove(member)
        self.pairs.left(member)
        self._sounded.clear()
        for flight in list(self._flights.values()):
            if flight.leg and flight.leg.depends_on(member):
                self._fail_over(flight, cause, now, on_purpose=member.stats.draining)

    def submit(self, request_id: int, request: Request, now: float) -> Timeline:
        """Raises `OverloadedError`, before any work is sent, for a request that would be late."""
        flight = RequestState(Attempt(request_id, 0), request, Timeline(now))
        route = self._route(flight, now)
        if route and self._shedder:
            self._shedder.admit(request, route, now)
        self._flights[request_id] = flight
        if request.parent_id is not None:
            self._families.setdefault(request.parent_id, {})[flight] = None
        self.waiting_by_tenant[request.tenant] += 1
        self._launch(flight, route, now)
        return flight.timeline

    def abort(self, request_id: int, now: float) -> None:
        if flight := self._flights.get(request_id):
            self._recall(flight)
            self._land(flight, now)

    def fail_all(self, error: SplitserveError, now: float) -> None:
        for flight in list(self._flights.values()):
            self._fail(flight, error, now)

    def receive(self, sender: PeerLink, message: Message, now: float) -> None:
        member = self.members.by_link.get(sender)
        if member is None:
            return
        match message:
            case messages.Tokens(tokens):
                was_trying = member.is_trying_a_suspect
                for attempt, token in tokens:
                    if flight := self._flight(attempt):
                        self._token(flight, member, token, now)
                    elif not token.finish_reason:
                        # Its abort may have been lost.
                        self._commands.append(Send(sender, messages.Abort(attempt)))
                if was_trying and not member.is_trying_a_suspect:
                    self._launch_parked(now)
            case messages.PhaseReached(attempt, phase):
                if (flight := self._flight(attempt)) and getattr(flight.timeline, phase) is None:
                    setattr(flight.timeline, phase, now)
            case messages.Failed(attempt):
                if flight := self._flight(attempt):
                    self._fail(flight, _error_of(message, member.info), now)
            case messages.HandshakeResult():
                self.pairs.met(member, message)
            case messages.InstanceReport() if message.incarnation == member.info.incarnation:
                is_new = member.load is None
                self.members.reported(member, message, now)
                for attempt in message.unknown:
                    if flight := self._flight(attempt):
                        self._retry(flight, member, now)
                if message.waits:
                    self._heed(member, message, now)
                if is_new and self._hands_off:
                    self._commands += self.pairs.joined(member, self.members.usable(), now)
                for flight in list(self._held):
                    self._send_if_alive(flight, now)
                if is_new:
                    self._launch_parked(now)

    def tick(self, now: float) -> None:
        silence_s = self._timeouts.silence_s
        for member in self.members.tick(now, silence_s):
            cause = f"{member.info.id} is frozen or cut off: it was silent for {silence_s:g} s"
            self._commands.append(GaveUp(member.info, cause))
            self.remove(member.info.address, cause, now)
        self._commands += self.pairs.tick(now)
        self._policy.tick(self.members.usable(), now)
        self._lend_cores(repeat=True)
        self._launch_parked(now)
        self._move_to_idle_instances(now)
        self._ask_after_quiet_ones(now)
        self.watchdog.tick(now)
        self._commands += self.watchdog.take_news()

    def commands(self) -> list[DispatcherCommand]:
        commands, self._commands = self._commands, []
        return commands

    def _move_to_idle_instances(self, now: float) -> None:
        """A queue's length was only a guess when its requests were routed."""
        idle = {member for member in self.members.usable() if member.is_idle}
        settled: set[InstanceView] = set()  # their oldest request is best left where it is
        for flight in list(self._flights.values()) if idle else ():
            if now - flight.timeline.submitted < _MOVE_AFTER * self._max_delay_s:
                break
            if not (flight.leg and flight.is_movable) or flight.leg.route.prefill in settled | idle:
                continue
            if (route := self._route(flight, now)) and route.prefill in idle:
                self._relaunch(flight, now, route)
            else:
                settled.add(flight.leg.route.prefill)

    def _ask_after_quiet_ones(self, now: float) -> None:
        quiet: dict[InstanceView, list[Attempt]] = {
            each: [] for each in self.members.by_link.values()
        }
        prompts: dict[InstanceView, list[Attempt]] = {each: [] for each in quiet}
        for flight in list(self._flights.values()):
            leg = flight.leg
            if leg is None or not leg.is_sent or now - leg.heard_at < self._timeouts.quiet_s:
                continue
            if leg.early:
                self._retry(flight, leg.route.decode, now)
            else:
                leg.heard_at = now
                quiet[leg.route.decode].append(flight.attempt)
                if leg.needs_prefill and leg.route.prefill is not leg.route.decode:
                    prompts[leg.route.prefill].append(flight.attempt)
        idle = {member for member in self.members.usable() if member.is_idle}
        for member, attempts in quiet.items():
            is_peer_idle = len(idle) > (member in idle)
            self._poll(member, attempts, tuple(prompts[member]), is_peer_idle)

    def _heed(self, member: InstanceView, report: messages.InstanceReport, now: float) -> None:
        for attempt, wait in report.waits:
            flight = self._flight(attempt)
            if flight is None or not self.watchdog.is_stalled(flight, member, wait):
                continue
            stall = self.watchdog.prescribe(flight, member, self._able(flight.request), now)
            if stall.recovery == "resubmit":
                self._relaunch(flight, now)
            elif stall.recovery == "restart":  # its requests fail over once it has gone
                order = messages.Quit(member.info.incarnation, f"a request {stall.symptom}")
                self._commands.append(Send(member.info.address, order))
            elif stall.recovery == "fail":
                text = f"the request stalled three times; the last time, it {stall.symptom}"
                self._fail(flight, WorkerError(text), now)

    def _lend_cores(self, *, repeat: bool = False) -> None:
        if self._lends_cores:
            self._commands += lend_cores(self.members.by_link.values(), repeat=repeat)

    def _poll(
        self,
        member: InstanceView,
        quiet: list[Attempt],
        prompts: tuple[Attempt, ...] = (),
        is_peer_idle: bool = False,
    ) -> None:
        place = member.cache_place if len(self.members.by_link) > 1 else None
        poll = messages.Poll(quiet, place, prompts, is_peer_idle)
        self._commands.append(Send(member.info.address, poll))

    def _flight(self, attempt: Attempt) -> RequestState | None:
        flight = self._flights.get(attempt.request)
        return flight if flight and flight.leg and flight.attempt == attempt else None

    def _able(self, request: Request) -> list[InstanceView]:
        length = len(request.prompt) + request.max_tokens
        return [each for each in self.members.usable() if each.info.max_model_len >= length]

    def _route(self, flight: RequestState, now: float) -> Route | None:
        request = flight.request
        members = self._able(request)
        if members:
            flight.stranded_at = None
        elif flight.stranded_at is None:
            flight.stranded_at = now
        if flight.is_suspect:
            members = [member for member in members if not member.is_trying_a_suspect]
        if not members:
            return None
        members = [member for member in members if not member.is_stuck] or members
        members = [member for member in members if member is not flight.avoids] or members
        if not flight.is_suspect and (home := self._home(request.parent_id, members)):
            return Route(home, home, len(flight.output), [])
        is_last_token = request.max_tokens - len(flight.output) == 1
        in_place = is_last_token or flight.is_suspect or not self._hands_off
        job = RoutingRequest(request.prompt + flight.output, in_place, request.cache_salt)
        return self._policy.route(job, members, self.members.prefixes)

    def _home(self, family: int | None, members: list[InstanceView]) -> InstanceView | None:
        """Where another choice of the same prompt decodes, and so where that prompt will be."""
        for kin in () if family is None else self._families.get(family, ()):
            if kin.leg and kin.leg.route.decode in members:
                return kin.leg.route.decode
        return None

    def _launch(self, flight: RequestState, route: Route | None, now: float) -> None:
        if route is None:
            self._parked[flight] = None
            if flight.stranded_at is None:
                return
            self.watchdog.stranded(flight, now - flight.stranded_at, now)
            if now - flight.stranded_at >= self._timeouts.stranded_s:
                cause = flight.last_loss or "no instance can take the request"
                self._fail(flight, WorkerError(f"{cause}, and no other instance took over"), now)
            return
        self._parked.pop(flight, None)
        length = len(flight.request.prompt) + len(flight.output)
        flight.leg = AttemptState(
            route, length, len(flight.output), now, is_trial=flight.is_suspect
        )
        self.members.prefixes.assume(route.prefill.bit | route.decode.bit, route.keys)
        self._send_if_alive(flight, now)

    def _send_if_alive(self, flight: RequestState, now: float) -> None:
        """Instances often die together, and a request must not be blamed for those already dead."""
        leg, lost_at = flight.leg, flight.last_loss_at
        assert leg is not None
        ends = dict.fromkeys((leg.route.prefill, leg.route.decode))
        if unheard := [end for end in ends if lost_at is not None and end.answered_at <= lost_at]:
            self._held[flight] = None
            for member in unheard:
                if member not in self._sounded:
                    self._sounded.add(member)
                    self._poll(member, [])
            return
        self._held.pop(flight, None)
        leg.is_sent, leg.heard_at = True, now
        prefill, decode = leg.route.prefill, leg.route.decode
        flight.timeline.prefill_instance = prefill.info.id
        flight.timeline.decode_instance = decode.info.id
        self._lend_cores()
        if prefill is decode:
            self._send(flight, decode, now)
        else:
            self._send(flight, prefill, now, hand_off=True)
            self._send(flight, decode, now, source=prefill.info)

    def _send(
        self,
        flight: RequestState,
        to: InstanceView,
        now: float,
        hand_off: bool = False,
        source: InstanceInfo | None = None,
    ) -> None:
        request = flight.request
        if (grammar := request.grammar) and grammar.tokenizer_info.digest == to.tokenizer_info:
            tokenizer_info = replace(grammar.tokenizer_info, packed=None)
            request = replace(request, grammar=replace(grammar, tokenizer_info=tokenizer_info))
        elif grammar:
            to.tokenizer_info = (
                grammar.tokenizer_info.digest
            )  # megabytes, so a batch must not repeat it
        output, waited_s = flight.output.copy(), now - flight.timeline.submitted
        timing = self._aims_at, waited_s, self._max_delay_s
        submit = messages.Submit(flight.attempt, request, output, hand_off, source, *timing)
        self._commands.append(Send(to.info.address, submit))

    def _launch_parked(self, now: float) -> None:
        for flight in list(self._parked):
            self._launch(flight, self._route(flight, now), now)

    def _token(self, flight: RequestState, sender: InstanceView, token: Token, now: float) -> None:
        leg = flight.leg
        assert leg is not None
        if sender is not leg.route.decode:
            # The prefill instance's token, ahead of the decode instance's repeat of it.
            if sender is leg.route.prefill and token.index == len(flight.output):
                self._deliver(flight, token, now)
            return
        leg.needs_prefill = False
        if token.index == leg.next_index == len(flight.output) and not leg.early:
            leg.next_index += 1
            self._deliver(flight, token, now)
            return
        if token.index >= leg.next_index:
            leg.early[token.index] = token
        # Its tokens count only in its own order, so each follows what the client has.
        while (ready := leg.early.pop(leg.next_index, None)) is not None:
            leg.next_index += 1
            if ready.index == len(flight.output):
                self._deliver(flight, ready, now)
            elif ready.token_id != flight.output[ready.index]:
                self._retry(flight, sender, now)

    def _deliver(self, flight: RequestState, token: Token, now: float) -> None:
        flight.advance(token, now)
        if len(flight.output) == 1:
            self.waiting_by_tenant[flight.request.tenant] -= 1
            flight.timeline.first_token = now
            self._lend_cores()
        self._commands.append(Deliver(flight.attempt.request, token))
        if token.finish_reason:
            if flight.leg and flight.leg.needs_prefill:
                self._recall(flight)
            self._land(flight, now)

    def _fail_over(self, flight: RequestState, cause: str, now: float, *, on_purpose: bool) -> None:
        was_there = flight.leg is not None and flight.leg.is_sent
        self.failovers += was_there
        flight.last_loss, flight.last_loss_at = cause, now
        if was_there and not on_purpose:
            flight.losses, flight.tokens_since_loss = flight.losses + 1, 0
        if flight.losses >= LOSSES_TO_CONVICT:
            text = f"{flight.losses} instances in a row failed while serving this request"
            self._fail(flight, WorkerError(f"{text}; the last time, {cause}"), now)
        else:
            self._relaunch(flight, now)

    def _retry(self, flight: RequestState, member: InstanceView, now: float) -> None:
        flight.fruitless_attempts += 1
        member.tokenizer_info = None
        if flight.fruitless_attempts >= _MAX_FRUITLESS_ATTEMPTS:
            cause = f"{member.info.id} lost the request {_MAX_FRUITLESS_ATTEMPTS} times in a row"
            self._fail(flight, WorkerError(cause), now)
        else:
            self._relaunch(flight, now)

    def _relaunch(self, flight: RequestState, now: float, route: Route | None = None) -> None:
        self._recall(flight)
        flight.attempt = Attempt(flight.attempt.request, flight.attempt.number + 1)
        self._launch(flight, route or self._route(flight, now), now)

    def _fail(self, flight: RequestState, error: SplitserveError, now: float) -> None:
        self._commands.append(Deliver(flight.attempt.request, error))
        self.abort(flight.attempt.request, now)

    def _recall(self, flight: RequestState) -> None:
        self._held.pop(flight, None)
        if leg := flight.leg:
            for member in dict.fromkeys((leg.route.prefill, leg.route.decode)):
                if self.members.by_link.get(member.info.address) is member:
                    self._commands.append(Send(member.info.address, messages.Abort(flight.attempt)))
            leg.close()
            flight.leg = None

    def _land(self, flight: RequestState, now: float) -> None:
        del self._flights[flight.attempt.request]
        self._parked.pop(flight, None)
        if (family := flight.request.parent_id) is not None:
            del self._families[family][flight]
            if not self._families[family]:
                del self._families[family]
        if flight.leg:
            flight.leg.close()
        self.waiting_by_tenant[flight.request.tenant] -= not flight.output
        flight.timeline.ended = now
        self._lend_cores()


def _error_of(failure: messages.Failed, instance: InstanceInfo) -> WorkerError:
    if failure.cause is None:
        return NanLogitsError.on(instance.id, instance.fingerprint.dtype)
    return WorkerError(f"{instance.id}: {failure.cause}")
