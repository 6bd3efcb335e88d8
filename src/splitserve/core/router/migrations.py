"""The router's side of live migration.

    begun: the target is sent an attempt of its own -> committed, or cancelled

The two instances settle between them whose the stream is, so only one of them makes each token. The
router learns of it from the source's `Migrated`, or from the target's first token if that is
sooner. The source's last tokens may then still be on their way.
"""

from collections import Counter

from msgspec.structs import replace

from splitserve.core.commands import Send
from splitserve.core.router.instances import InstanceTable, InstanceView
from splitserve.core.router.request_state import AttemptState, Migration, RequestState, Route
from splitserve.core.router.request_table import RequestTable
from splitserve.protocol import messages
from splitserve.protocol.messages import Abort, Attempt
from splitserve.protocol.status import MigrationReason, MigrationStatus

_RETRY_S = 0.5  # doubles with each failure in a row
_MOST_DOUBLINGS = 6


class Migrations:
    def __init__(self, requests: RequestTable, instances: InstanceTable) -> None:
        self.open: dict[Attempt, RequestState] = {}  # by the target's attempt
        self._requests, self._instances = requests, instances
        self._completed: Counter[str] = Counter()
        self._failed = 0

    def status(self) -> MigrationStatus:
        reasons = dict(self._completed)
        return MigrationStatus(
            completed=sum(reasons.values()), failed=self._failed, reasons=reasons
        )

    def begin(
        self,
        state: RequestState,
        target: InstanceView,
        reason: MigrationReason,
        submit: messages.Submit,
        now: float,
    ) -> Send:
        """The stream counts in the load of both instances until it is over."""
        assert state.active is not None
        source, attempt = state.active.route.decode.info, state.new_attempt()
        active = AttemptState(Route(target, target, 0, []), state.length, 0, now, is_isolated=False)
        state.migration, self.open[attempt] = Migration(attempt, active, reason), state
        origin = messages.Migration(
            source, state.attempt, now - (state.timeline.first_token or now)
        )
        return Send(target.info.address, replace(submit, attempt=attempt, migration=origin))

    def commit(self, attempt: Attempt, now: float) -> RequestState | None:
        """None unless it is the attempt of an open migration."""
        if (state := self.open.pop(attempt, None)) is None:
            return None
        migration, old = state.migration, state.active
        assert migration is not None
        assert old is not None
        migration.active.close()
        route = migration.active.route
        state.active = AttemptState(
            route,
            state.length,
            old.next_index,
            now,
            is_isolated=False,
            out_of_order=old.out_of_order.copy(),
            is_sent=True,
            needs_prefill=False,
            migrated_from=state.attempt,
        )
        old.close()
        state.attempt, state.migration = attempt, None
        state.migrated_at, state.failed_migrations = now, 0
        state.timeline.decode_instance = route.decode.info.id
        self._completed[migration.reason] += 1
        return state

    def stream_of(self, attempt: Attempt, now: float) -> RequestState | None:
        """For a token that is not of its request's active attempt."""
        state = self._requests.by_id.get(attempt.request)
        if state and state.active and state.active.migrated_from == attempt:
            return state
        return self.commit(attempt, now)

    def cancel(self, state: RequestState) -> list[Send]:
        """Of its migration, if it has one. The source is told too, since it may have stopped."""
        if (migration := state.migration) is None:
            return []
        assert state.active is not None
        state.migration = None
        del self.open[migration.attempt]
        migration.active.close()
        ends = filter(self._instances.has, (migration.target, state.active.route.decode))
        return [Send(each.info.address, Abort(migration.attempt)) for each in ends]

    def fail(self, state: RequestState, now: float) -> list[Send]:
        """The stream stays where it is, and may try again after a while."""
        assert state.migration is not None
        self._failed += 1
        state.may_migrate_at = now + _RETRY_S * 2 ** min(state.failed_migrations, _MOST_DOUBLINGS)
        state.failed_migrations += 1
        state.failed_target = state.migration.target
        state.failed_target.tokenizer_digest = None  # it may have been lost on the way
        return self.cancel(state)

    def to(self, instance: InstanceView) -> list[RequestState]:
        states = self.open.values()
        return [each for each in states if each.migration and each.migration.target is instance]
