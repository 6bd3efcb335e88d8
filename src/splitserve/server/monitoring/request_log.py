"""One line in the log for each request that ends, however many choices it had."""

import logging
from collections.abc import Sequence

from msgspec.structs import asdict

from splitserve.config.slo import SLOConfig
from splitserve.server.monitoring.request_record import RequestRecord

_log = logging.getLogger("splitserve.requests")


def log_request(
    request_id: str,
    path: str,
    status: int | None,
    records: Sequence[RequestRecord],
    objectives: SLOConfig,
) -> None:
    """`status` is None if the client left before any reply."""
    if not _log.isEnabledFor(logging.INFO):
        return
    fields: dict[str, object] = {"request_id": request_id, "path": path, "status": status}
    if not records:
        fields["outcome"] = "abort" if status is None else "refused"
        text = f"refused with {status}" if status else "abort"
    else:
        # The times and the outcome are those of the worst choice.
        worst = max(records, key=lambda each: (not each.is_complete, each.spans.whole))
        output_tokens = sum(each.output_tokens for each in records)
        fields |= {
            "outcome": worst.outcome,
            "choices": len(records),
            "prompt_tokens": sum(each.prompt_tokens for each in records if not each.shares_prompt),
            "cached_tokens": sum(each.cached_tokens for each in records),
            "output_tokens": output_tokens,
            "ttft_s": _rounded(worst.ttft),
            "tpot_s": _rounded(worst.tpot),
            "latency_s": _rounded(worst.spans.whole),
            **{f"{phase}_s": _rounded(span) for phase, span in asdict(worst.spans).items()},
            "met_objectives": worst.meets(objectives),
            "prefill_instance": worst.prefill_instance,
            "decode_instance": worst.decode_instance,
        }
        text = f"{worst.outcome} after {output_tokens} tokens and {worst.spans.whole:.3f} s"
    _log.info("request %s: %s", request_id, text, extra={"fields": fields})


def _rounded(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds, 6)
