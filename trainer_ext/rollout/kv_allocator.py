"""Grow the KV cache pool a chunk at a time, for as long as the forwards keep their working memory.

Nothing is planned from a figure for free memory, which says nothing of its fragments. A chunk is allocated, and kept
only if enough is still free afterwards.
"""

import torch
from torch import Tensor

from ..kernels.attention.kv_cache import KVCachePool
from ..platforms.memory import fragmented_memory, free_memory, release_cached_memory

CHUNK_BYTES = 256 * 2**20  # Small enough to fit the holes that the update leaves, and to be reused by it.
MIN_CHUNK_BLOCKS = 4  # Each chunk loses up to one more block to alignment.
MAX_WORKSPACE_BYTES = 2 * 2**30  # For a prefill chunk, the logits and the decode graphs.
MARGIN = 0.1  # This share of the free memory is left too, for the allocator's rounding.


def _headroom(free: int) -> int:
    """Return how much of `free` bytes the pool must leave."""
    return min(free, int(MARGIN * free) + min(MAX_WORKSPACE_BYTES, free // 2))


class KVCacheAllocator:
    """Adds chunks to `pool`, during one rollout."""

    def __init__(self, pool: KVCachePool) -> None:
        self.pool = pool
        self.device = pool.address.device
        self.chunk_blocks = max(MIN_CHUNK_BLOCKS, CHUNK_BYTES // pool.block_bytes)
        free = free_memory(self.device)
        self.headroom = _headroom(free)
        # A CUDA graph's memory comes straight from the driver, so the fragments must not be all that is left.
        self.unfragmented_headroom = _headroom(free - fragmented_memory(self.device))

    def grow(self, urgent: bool = False) -> range:
        """Add a chunk, and return its block ids: none once memory is short.

        An `urgent` call may take from the headroom. It is for when nothing can run without more blocks.
        """
        while self.chunk_blocks >= MIN_CHUNK_BLOCKS:
            memory = self._allocate_within_headroom(self.chunk_blocks)
            if memory is None:
                # A chunk that is cut from a large cached segment turns the rest of that into a fragment.
                release_cached_memory(self.device)
                memory = self._allocate_within_headroom(self.chunk_blocks)
            if memory is not None:
                return self.pool.add_chunk(memory)
            self.chunk_blocks //= 2
        memory = self._allocate(MIN_CHUNK_BLOCKS) if urgent else None
        return range(0) if memory is None else self.pool.add_chunk(memory)

    def _allocate_within_headroom(self, num_blocks: int) -> Tensor | None:
        if free_memory(self.device) - self._chunk_bytes(num_blocks) < self.headroom:
            return None
        memory = self._allocate(num_blocks)
        unfragmented = free_memory(self.device) - fragmented_memory(self.device)
        return memory if unfragmented >= self.unfragmented_headroom else None

    def _allocate(self, num_blocks: int) -> Tensor | None:
        if self._chunk_bytes(num_blocks) > free_memory(self.device):  # A host would promise memory that it lacks.
            return None
        try:
            return torch.empty(self._chunk_bytes(num_blocks), dtype=torch.uint8, device=self.device)
        except torch.OutOfMemoryError:
            return None

    def _chunk_bytes(self, num_blocks: int) -> int:
        return (num_blocks + 1) * self.pool.block_bytes
