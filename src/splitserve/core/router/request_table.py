"""A router's open requests: by id, by parent, and how many of each tenant's still wait."""

from collections import Counter
from collections.abc import Iterator

from splitserve.core.router.instances import InstanceView
from splitserve.core.router.request_state import RequestState
from splitserve.protocol.messages import Attempt


class RequestTable:
    def __init__(self) -> None:
        self.by_id: dict[int, RequestState] = {}  # in order of arrival
        self.waiting: Counter[bytes] = Counter()  # requests with no token yet, by tenant
        self._by_parent: dict[int, dict[RequestState, None]] = {}

    def __iter__(self) -> Iterator[RequestState]:
        """Over a copy, so that requests may end meanwhile."""
        return iter(list(self.by_id.values()))

    def add(self, state: RequestState) -> None:
        self.by_id[state.attempt.request] = state
        self.waiting[state.request.tenant] += 1
        if (parent_id := state.request.parent_id) is not None:
            self._by_parent.setdefault(parent_id, {})[state] = None

    def remove(self, state: RequestState) -> None:
        del self.by_id[state.attempt.request]
        self.waiting[state.request.tenant] -= not state.output
        if (parent_id := state.request.parent_id) is not None:
            del self._by_parent[parent_id][state]
            if not self._by_parent[parent_id]:
                del self._by_parent[parent_id]

    def find(self, attempt: Attempt) -> RequestState | None:
        """None unless that attempt is its request's active one."""
        state = self.by_id.get(attempt.request)
        return state if state and state.active and state.attempt == attempt else None

    def sibling_instance(
        self, state: RequestState, among: list[InstanceView]
    ) -> InstanceView | None:
        """Where another choice of the same prompt decodes, and so where that prompt will be."""
        parent_id = state.request.parent_id
        for sibling in () if parent_id is None else self._by_parent.get(parent_id, ()):
            if sibling.active and sibling.active.route.decode in among:
                return sibling.active.route.decode
        return None

    def may_queue(self, count: int, tenant: bytes, limit: int) -> bool:
        """A full queue still takes a tenant's even share, or one could shut the others out."""
        if self.waiting.total() + count <= limit:
            return True
        tenants = len({tenant, *+self.waiting})
        return self.waiting[tenant] + count <= limit // tenants
