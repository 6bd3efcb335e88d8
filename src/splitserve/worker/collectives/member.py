"""What one rank knows of its tensor parallel group."""

from dataclasses import dataclass

from splitserve.config.network import Network
from splitserve.config.timeouts import TimeoutConfig
from splitserve.protocol.rank_messages import RankAddresses


@dataclass(frozen=True, kw_only=True)
class GroupMember:
    index: int  # into the three sequences below
    ranks: range  # as numbered in the instance
    contacts: list[RankAddresses]
    vocabs: list[range]
    network: Network
    timeouts: TimeoutConfig
