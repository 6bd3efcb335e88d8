"""Made-up statuses and records, and a reader for Prometheus text."""

from prometheus_client.parser import text_string_to_metric_families

from splitserve.config.slo import SLOConfig
from splitserve.protocol.status import HandoffStatus, InstanceStatus, Status
from splitserve.server.monitoring.request_record import RequestRecord, Spans

OBJECTIVES = SLOConfig(2.0, 0.05)
MARKUP = "<img/src=x/onerror=window.ran=1>\"'\\n%s"


def instance(name, role=None, **fields):
    usual = {"state": "ready", "pids": [1], "backend": "native", "tp": 1, "pp": 1}
    usual["kv_blocks_total"] = 100
    return InstanceStatus(id=name, role=role or name.partition("-")[0], **usual | fields)


def status(*instances, mode="split", in_flight=0):
    return Status(
        model="tiny",
        mode=mode,
        dtype="float32",
        max_model_len=2048,
        requests_in_flight=in_flight,
        failovers=0,
        handoffs=HandoffStatus(transport="shm", completed=0, failed=0, bytes=0),
        instances=list(instances),
    )


def record(outcome="length", *, on=(None, None), **seconds):
    """Of 11 tokens, and on time unless `seconds` says otherwise."""
    spans = Spans(**{"prefill": 0.1, "decode": 0.1} | seconds)
    return RequestRecord(
        request_id="r",
        outcome=outcome,
        prompt_tokens=100,
        output_tokens=11,
        spans=spans,
        ttft=spans.to_first_token,
        tpot=spans.after_first_token / 10,
        prefill_instance=on[0],
        decode_instance=on[1],
    )


class Scrape:
    def __init__(self, text):
        self.families = list(text_string_to_metric_families(text))
        self.samples = [sample for family in self.families for sample in family.samples]

    def values(self, name, **labels):
        return [
            sample.value
            for sample in self.samples
            if sample.name == f"splitserve:{name}" and labels.items() <= sample.labels.items()
        ]

    def total(self, name, **labels):
        return sum(self.values(name, **labels))

    def counters(self):
        return {
            (sample.name, *sorted(sample.labels.items())): sample.value
            for family in self.families
            if family.type in ("counter", "histogram")
            for sample in family.samples
        }

    def went_back_from(self, earlier):
        now = self.counters()
        return [key for key, value in earlier.counters().items() if now.get(key, -1) < value]
