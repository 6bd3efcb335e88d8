"""How long the core waits for each thing."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Limits:
    num_blocks: int
    block_size: int
    max_num_batched_tokens: int
    max_num_seqs: int
    max_context_tokens: int | None = None  # known tokens of a batch; one sequence may pass it
    swap_blocks: int = 0
    stages: int = 1
    prefix_caching: bool = True
    look_ahead: bool = False  # plan a step before the last one's tokens are known; one stage only
    least_tapered_tokens: int = 256  # a shorter step would compute too slowly

    @property
    def max_steps_in_flight(self) -> int:
        return self.stages + self.look_ahead

    def passes_context_limit(self, tokens: int) -> bool:
        return self.max_context_tokens is not None and tokens > self.max_context_tokens

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)


@dataclass(frozen=True, kw_only=True)
class Timeouts:
    lease_s: float = 15.0  # an instance gives up a peer or a front end after this much silence
    renew_s: float = 1.0
    transfer_s: float = 30.0  # for one pull
    jam_s: float = 2.0  # an instance that leases have jammed waits this long to give one up
    quiet_s: float = 2.0  # the front end asks after a request that has been silent this long
    silence_s: float = 6.0  # the front end gives up an instance that answers no poll for this long
    stranded_s: float = 60.0  # a request waits this long for any instance to be able to take it
    stall_s: float = 60.0  # nothing has moved a request for this long, so recovery begins
    memory_s: float = 60.0  # an ended attempt is remembered, so that late messages are harmless
