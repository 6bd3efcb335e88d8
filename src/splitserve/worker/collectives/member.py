"""What one rank knows of its tensor parallel group."""

from dataclasses import dataclass

from splitserve.config.network import Network
from splitserve.protocol.rank_messages import RankAddresses


@dataclass(frozen=True, kw_only=True)
class GroupMember:
    index: int  # into the three sequences below
    ranks: range  # as numbered in the instance
    contacts: list[RankAddresses]
    vocabs: list[range]
    network: Network
    join_timeout_s: float
    timeout_s: float
