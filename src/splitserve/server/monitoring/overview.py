"""What the dashboard shows. Only the page reads it, so it is no part of the API."""

import msgspec
from msgspec.structs import replace

from splitserve.protocol.status import Status
from splitserve.server.monitoring.bottleneck import Bottleneck
from splitserve.server.monitoring.request_record import RequestRecord
from splitserve.server.monitoring.window import Quantiles, Window


class ChartPoint(msgspec.Struct, frozen=True, array_like=True):
    """A point of the charts: the requests of the few seconds before it."""

    at: float
    ttft: Quantiles | None
    tpot: Quantiles | None


class Overview(msgspec.Struct, frozen=True, kw_only=True):
    now: float  # on the clock of `history`
    model_name: str
    can_chat: bool
    ttft_slo: float
    tpot_slo: float
    status: Status
    bottleneck: Bottleneck
    window: Window
    requests_per_s: float
    rates: dict[str, dict[str, float]]  # each instance's counters, per second
    history: list[ChartPoint]
    running: list[RequestRecord]  # the oldest
    ended: list[RequestRecord]  # the latest, first

    def as_seen_by(self, tenant: bytes) -> "Overview":
        """A client chooses its requests' ids, so those are for its own key alone."""

        def shown(record: RequestRecord) -> RequestRecord:
            request_id = record.request_id if record.tenant == tenant else "(another key)"
            return replace(record, request_id=request_id, tenant=msgspec.UNSET)

        running, ended = list(map(shown, self.running)), list(map(shown, self.ended))
        return replace(self, running=running, ended=ended)
