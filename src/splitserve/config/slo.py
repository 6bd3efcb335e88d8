"""The service level objectives."""

import msgspec

# Auto mode's aims for the time between a stream's tokens, in TPOTs.
USUAL_GAP = 0.8
MEAN_GAP = 0.95  # what streams are held to, with a margin for the way to the client


class SLOConfig(msgspec.Struct, frozen=True, rename={"ttft_s": "ttft", "tpot_s": "tpot"}):
    """The `--json` reports show it, under the shorter names."""

    ttft_s: float
    tpot_s: float
