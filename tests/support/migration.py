"""Makes the routers in this process migrate streams whenever they can."""

import contextlib
from unittest import mock

from splitserve.core.router.dispatcher import Dispatcher


@contextlib.contextmanager
def migrating_all_the_time():
    """To any other instance, whatever its role."""
    receive = Dispatcher.receive

    def receive_and_migrate(self, sender, message, now):
        receive(self, sender, message, now)
        for state in self.requests:
            if state.can_migrate and now >= state.may_migrate_at:
                others = set(self.instances.usable()) - {state.active.route.decode}
                self.migrate(state, others.pop(), "balance", now)

    with mock.patch.object(Dispatcher, "receive", receive_and_migrate):
        yield
