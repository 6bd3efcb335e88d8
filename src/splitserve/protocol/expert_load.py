"""What routing has sent to one rank's experts."""

import msgspec


class ExpertLoad(msgspec.Struct, frozen=True, gc=False):
    """Sums over the rank's layers, since it started. Padding counts for nothing."""

    tokens: int = 0  # a token counts once for each of the rank's experts that it was routed to
    reads: int = 0  # an expert counts once for each step in which it had a token
