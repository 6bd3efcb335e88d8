"""The time that a step spends on swaps, on copies of blocks, and on snapshots."""

from collections import Counter
from itertools import chain

from splitserve.models.sharding import shard_of
from splitserve.protocol.launch import InstanceConfig
from splitserve.protocol.step import StepPlan

# Assumed, for each rank.
SWAP_BYTES_PER_S = 20e9  # PCIe 4, or a copy within host memory
_COPY_BYTES_PER_S = {"cpu": SWAP_BYTES_PER_S, "cuda": 1e12}


class CopyTimes:
    def __init__(self, config: InstanceConfig) -> None:
        model, layout = config.model.spec, config.layout
        caches = [shard_of(model, layout, rank).cache for rank in range(layout.size)]
        size, width = config.cache.block_size, layout.stage_size
        # For each stage, its ranks' blocks: their remainder by the stride, and their bytes.
        self._stages = [
            {
                (
                    each.partition * each.dp + each.dp_rank,
                    size * each.block_token_bytes(config.dtype),
                )
                for each in caches[first : first + width]
            }
            for first in range(0, layout.size, width)
        ]
        self._stride, self._has_state = caches[0].stride, model.has_state
        self._copy_bytes_per_s = _COPY_BYTES_PER_S[config.device]

    def of(self, plan: StepPlan) -> list[float]:
        """For each stage's slowest rank, which moves only its own blocks. Empty if none does."""
        copies = [block for _, block in plan.copies]
        for chunk in plan.chunks if self._has_state else ():
            copies += chain(*chunk.snapshot.block_tables) if chunk.snapshot else ()
        if not (copies or plan.swap_in or plan.swap_out):
            return []
        copied = Counter(block % self._stride for block in copies)
        swapped = Counter(block % self._stride for block, _ in plan.swap_in + plan.swap_out)
        return [
            max(
                size_bytes
                * (copied[own] / self._copy_bytes_per_s + swapped[own] / SWAP_BYTES_PER_S)
                for own, size_bytes in ranks
            )
            for ranks in self._stages
        ]
