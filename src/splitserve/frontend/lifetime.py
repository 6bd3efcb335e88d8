"""A request's timeline as DistServe's seven lifetime events."""

import itertools

from splitserve.protocol.request import Timeline


def lifetime_events(timeline: Timeline) -> dict[str, float]:
    """Each event's time, in order. A phase that was skipped or overlapped has zero length.

    DistServe's clients compare these with their own `time.perf_counter()`. On Linux that is the
    timeline's monotonic clock, and every process of a machine shares it.
    """
    # A transfer that never ended was given up, and the prompt was computed again in its place.
    transfer_began = timeline.transfer_ended and timeline.transfer_began
    reached = {
        "issued": timeline.submitted,
        "context_begin": timeline.prefill_began,
        "context_end": timeline.first_token,
        "migration_begin": transfer_began,
        "migration_end": timeline.transfer_ended,
        "decoding_begin": None,  # a request joins the batch as soon as its KV is there
        "decoding_end": timeline.ended,
    }
    times = itertools.accumulate((time or timeline.submitted for time in reached.values()), max)
    return dict(zip(reached, times, strict=True))
