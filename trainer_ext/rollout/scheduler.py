"""Which sequences run: first come first served, with preemption by recompute when the KV cache is full."""

from collections import deque

import torch

from .block_manager import BlockManager, Prefill, blocks_for
from .sequence import Sequence

LOOKAHEAD = 64  # Decode steps for which a sequence gets blocks at a time, so that the batch is seldom uploaded again.


def blocks_needed(sequence: Sequence, steps: int) -> int:
    """Return the blocks that a sequence fills in `steps` more decode steps. A step stores the token before its own."""
    return blocks_for(sequence.num_tokens + min(steps, sequence.steps_left) - 1)


class Scheduler:
    """Sequences get blocks as they grow, since most stop early.

    `was_short` tells whether any had to wait for blocks, and `was_full` whether any did for a place in the batch.
    """

    def __init__(self, blocks: BlockManager, max_num_seqs: int, steps_per_launch: int) -> None:
        self.blocks = blocks
        self.max_num_seqs = max_num_seqs
        self.steps_per_launch = steps_per_launch
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.was_short = False
        self.was_full = False

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)
        self.blocks.enqueue(sequence)

    def admit(self) -> list[Prefill]:
        """Start the waiting sequences that fit, and return their prefills, which must run in this order."""
        prefills = []
        # Left available, so that a sequence that starts is not soon preempted.
        watermark = sum(map(self._next_growth, self.running)) if self.waiting else 0
        while self.waiting and len(self.running) < self.max_num_seqs:
            sequence = self.waiting[0]
            prefill = self.blocks.allocate(sequence, blocks_needed(sequence, LOOKAHEAD), watermark)
            if prefill is None and not self.running:
                prefill = self._allocate_alone(sequence)
            if prefill is None:
                self.was_short = True
                break
            prefills.append(prefill)
            self.running.append(self.waiting.popleft())
            self.blocks.dequeue(sequence)
            watermark += self._next_growth(sequence)
        self.was_full |= bool(self.waiting) and len(self.running) == self.max_num_seqs
        return prefills

    def needs_blocks(self) -> bool:
        """Return whether a running sequence lacks blocks for the next launch."""
        return not all(map(self._has_room, self.running))

    def extend(self) -> bool:
        """Give the running sequences blocks for the steps ahead, and return whether all have enough for a launch."""
        has_room = all(self.blocks.extend(each, blocks_needed(each, self.steps_per_launch)) for each in self.running)
        if has_room:
            for sequence in self.running:
                self.blocks.extend(sequence, blocks_needed(sequence, LOOKAHEAD))
        return has_room

    def preempt(self) -> None:
        """Send the newest sequence back to the queue. It must have no step in flight, and will be prefilled again."""
        sequence = self.running.pop()
        self.blocks.release(sequence, cache=True)
        self.waiting.appendleft(sequence)
        self.blocks.enqueue(sequence)
        self.was_short = True

    def remove(self, sequence: Sequence, may_cache: bool = True) -> None:
        """Take out a sequence that has finished or is aborted."""
        if sequence.block_table:
            self.running.remove(sequence)
            self.blocks.release(sequence, cache=may_cache and self.blocks.cache_finished)
        else:
            self.waiting.remove(sequence)
            self.blocks.dequeue(sequence)

    def _has_room(self, sequence: Sequence) -> bool:
        return len(sequence.block_table) >= blocks_needed(sequence, self.steps_per_launch)

    def _next_growth(self, sequence: Sequence) -> int:
        return max(0, blocks_needed(sequence, 2 * LOOKAHEAD) - len(sequence.block_table))

    def _allocate_alone(self, sequence: Sequence) -> Prefill:
        prefill = self.blocks.allocate(sequence, blocks_needed(sequence, self.steps_per_launch), urgent=True)
        if prefill is None:
            raise torch.OutOfMemoryError(
                f"The KV cache of one sequence of {sequence.num_tokens} tokens does not fit in free memory. Lower"
                " max_completion_length or max_new_tokens, or shorten the prompts."
            )
        return prefill
