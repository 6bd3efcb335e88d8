"""The service level objectives."""

import msgspec


class SLOConfig(msgspec.Struct, frozen=True, array_like=True):
    ttft_s: float
    tpot_s: float
