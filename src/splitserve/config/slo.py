"""The service level objectives."""

import msgspec


class SLOConfig(msgspec.Struct, frozen=True, rename={"ttft_s": "ttft", "tpot_s": "tpot"}):
    """The `--json` reports show it, under the shorter names."""

    ttft_s: float
    tpot_s: float
