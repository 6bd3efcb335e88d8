"""An instance's KV cache."""

import msgspec


class CacheConfig(msgspec.Struct, frozen=True, kw_only=True):
    block_size: int
    # The pool has this many blocks for each cache group, and the groups share them: see
    # `BlockDemand` for what that holds. None: as many as the GPUs have room for.
    num_blocks: int | None
    swap_blocks: int = 0  # likewise for each group
    enable_prefix_caching: bool = True
    gpu_memory_utilization: float = 0.9

    def blocks_for(self, tokens: int) -> int:
        """In one group's block table."""
        return -(-tokens // self.block_size)
