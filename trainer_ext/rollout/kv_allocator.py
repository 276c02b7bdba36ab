"""Grow the KV cache and the state slots a chunk at a time, for as long as the forwards keep their working memory.

Nothing is planned from a figure for free memory, which says nothing of its fragments. A chunk is allocated, and kept
only if enough is still free afterwards.
"""

import torch
from torch import Tensor

from ..kernels.attention.kv_cache import KVCachePool
from ..platforms.memory import fragmented_memory, free_memory, release_cached_memory
from .state_slots import SlotPool

CHUNK_BYTES = 256 * 2**20  # Small enough to fit the holes that the update leaves, and to be reused by it.
MIN_CHUNK_BLOCKS = 4  # Each chunk loses up to one more block to alignment.
MAX_CHUNK_BLOCKS = 2**15  # The host lists every block.
MAX_CHUNK_SLOTS = 64
MIN_CHUNKS_WITH_SLOTS = 8  # Blocks and slots compete, so no chunk of either may take much of their memory.
MAX_WORKSPACE_BYTES = 2 * 2**30  # For a prefill chunk, the logits and the decode graphs.
MARGIN = 0.1  # This share of the free memory is left too, for the allocator's rounding.


def _headroom(free: int) -> int:
    """Return how much of `free` bytes the pool must leave."""
    return min(free, int(MARGIN * free) + min(MAX_WORKSPACE_BYTES, free // 3))


class KVCacheAllocator:
    """Adds chunks to `pool`, and slots to `slots`, during one rollout.

    An `urgent` call may take from the headroom. It is for when nothing can run without more memory.
    """

    def __init__(self, pool: KVCachePool, slots: SlotPool | None = None) -> None:
        self.pool = pool
        self.slots = slots
        self.device = pool.address.device
        free = free_memory(self.device)
        # What earlier turns hold counts as free, or each turn would take a share of the last one's headroom.
        held = sum(each.nbytes for each in (*pool.chunks.values(), *(slots.slots.values() if slots else ())))
        self.headroom = min(free, _headroom(free + held))
        # A CUDA graph's memory comes straight from the driver, so the fragments must not be all that is left.
        self.unfragmented_headroom = _headroom(free + held - fragmented_memory(self.device))
        share = (free + held - self.headroom) // MIN_CHUNKS_WITH_SLOTS
        self.chunk_bytes = min(CHUNK_BYTES, share) if slots else CHUNK_BYTES
        self._reset_chunk_sizes()

    def grow(self, urgent: bool = False) -> range:
        """Add a chunk, and return its block ids: none once memory is short."""
        while self.chunk_blocks >= MIN_CHUNK_BLOCKS:
            if memory := self._allocate_within_headroom((self.chunk_blocks + 1) * self.pool.block_bytes, 1):
                return self.pool.add_chunk(memory[0])
            self.chunk_blocks //= 2
        memory = self._allocate((MIN_CHUNK_BLOCKS + 1) * self.pool.block_bytes, 1) if urgent else []
        return self.pool.add_chunk(memory[0]) if memory else range(0)

    def grow_slots(self, urgent: bool = False) -> list[int]:
        """Add a few slots, and return them: none once memory is short."""
        assert self.slots
        while self.chunk_slots:
            if memory := self._allocate_within_headroom(self.slots.layout.nbytes, self.chunk_slots):
                return list(map(self.slots.add, memory))
            self.chunk_slots //= 2
        return list(map(self.slots.add, self._allocate(self.slots.layout.nbytes, 1))) if urgent else []

    def chunks(self) -> list[range]:
        """Return the block ids of each chunk."""
        return [range(first, first + len(blocks)) for first, blocks in self.pool.chunks.items()]

    def free_chunk(self, block_ids: range) -> None:
        del self.pool.chunks[block_ids.start]
        self._reset_chunk_sizes()

    def free_slots(self, slots: list[int]) -> None:
        assert self.slots
        for slot in slots:
            del self.slots.slots[slot]
        self._reset_chunk_sizes()

    def _reset_chunk_sizes(self) -> None:
        """Each size is halved until a chunk fits, and is not tried again until memory has been freed."""
        self.chunk_blocks = max(MIN_CHUNK_BLOCKS, min(MAX_CHUNK_BLOCKS, self.chunk_bytes // self.pool.block_bytes))
        num_slots = self.chunk_bytes // self.slots.layout.nbytes if self.slots else 0
        self.chunk_slots = max(1, min(MAX_CHUNK_SLOTS, num_slots))

    def _allocate_within_headroom(self, nbytes: int, count: int) -> list[Tensor]:
        if free_memory(self.device) - count * nbytes < self.headroom:
            return []
        if memory := self._allocate_unfragmented(nbytes, count):
            return memory
        # A chunk that is cut from a large cached segment turns the rest of that into a fragment.
        release_cached_memory(self.device)
        return self._allocate_unfragmented(nbytes, count)

    def _allocate_unfragmented(self, nbytes: int, count: int) -> list[Tensor]:
        memory = self._allocate(nbytes, count)
        unfragmented = free_memory(self.device) - fragmented_memory(self.device)
        return memory if unfragmented >= self.unfragmented_headroom else []

    def _allocate(self, nbytes: int, count: int) -> list[Tensor]:
        """Return `count` tensors of `nbytes` each, or none."""
        if count * nbytes > free_memory(self.device):  # A host would promise memory that it lacks.
            return []
        try:
            return [torch.empty(nbytes, dtype=torch.uint8, device=self.device) for _ in range(count)]
        except torch.OutOfMemoryError:
            return []
