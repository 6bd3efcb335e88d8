"""What one rank knows of its tensor parallel group."""

from dataclasses import dataclass

from splitserve.spec.network import Network
from splitserve.spec.ranks import Contact


@dataclass(frozen=True, kw_only=True)
class Member:
    index: int  # into the three sequences below
    ranks: range  # as numbered in the instance
    contacts: list[Contact]
    vocabs: list[range]
    network: Network
    join_timeout_s: float
    timeout_s: float
