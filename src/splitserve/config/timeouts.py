"""How long a rank may take before its instance counts as failed."""

import msgspec


class TimeoutConfig(msgspec.Struct, frozen=True, kw_only=True):
    """In seconds."""

    startup_timeout: float
    worker_timeout: float  # between heartbeats
    step_timeout: float
