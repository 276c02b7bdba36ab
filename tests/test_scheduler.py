"""The scheduler and the block managers, on a stand-in cache that holds a hash of the tokens up to each place."""

import random
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.rollouts import POOL_SHARE, limit_memory

from trainer_ext.kernels.attention.kv_cache import BLOCK_SIZE, KVCachePool
from trainer_ext.kernels.recurrent.slots_ref import NO_SLOT
from trainer_ext.rollout.block_manager import PADDING_BLOCK, BlockManager, blocks_for
from trainer_ext.rollout.hybrid_block_manager import MAX_CACHED_STATES, HybridBlockManager
from trainer_ext.rollout.kv_allocator import KVCacheAllocator
from trainer_ext.rollout.prefill_plan import PrefillLimits, plan_prefill
from trainer_ext.rollout.scheduler import Scheduler
from trainer_ext.rollout.sequence import Sequence
from trainer_ext.rollout.state_slots import SlotPool

STEPS = 4
BLOCK_BYTES = 64
LIMITS = PrefillLimits(max_tokens=50, max_num_seqs=3)


class Cache:
    """With an `allocator`, it also checks that the memory which it is told to use has not been freed."""

    def __init__(self, allocator=None):
        self.allocator = allocator
        self.blocks = {}
        self.states = {NO_SLOT: hash(())}
        self.computed = 0
        self.batch_sizes = []

    def place(self, sequence, position):
        block = self.blocks.setdefault(sequence.block_table[position // BLOCK_SIZE], [None] * BLOCK_SIZE)
        return block, position % BLOCK_SIZE

    def check_allocated(self, blocks=(), slots=()):
        if self.allocator:
            chunks = self.allocator.chunks()
            assert all(any(block in chunk for chunk in chunks) for block in blocks)
            assert set(slots) <= {NO_SLOT, *self.allocator.slots.slots}

    def run(self, sequence, start, end):
        """Store these positions, and check that attention and the recurrence would read the sequence's own tokens."""
        tokens = sequence.token_ids
        for position in range(end):
            block, offset = self.place(sequence, position)
            if position >= start:
                block[offset] = hash(tokens[: position + 1])
            elif position % 7 == 0 or position >= start - BLOCK_SIZE:
                assert block[offset] == hash(tokens[: position + 1])
        if self.allocator:
            self.states[sequence.slot] = hash(tokens[:end])

    def check_state(self, sequence, position):
        self.check_allocated(sequence.block_table, [sequence.slot])
        assert not self.allocator or self.states[sequence.slot] == hash(sequence.token_ids[:position])

    def prefill(self, prefills, blocks):
        for stage in plan_prefill(prefills):
            for source, target in stage.block_copies:
                self.check_allocated(blocks=[source, target])
                self.blocks[target] = list(self.blocks[source])
            for source, target in stage.slot_copies:
                self.check_allocated(slots=[source, target])
                self.states[target] = self.states[source]
            for chunk in stage.chunks(LIMITS):
                for prefill, start, _ in chunk:
                    if start:
                        self.check_state(prefill.sequence, start)
                for prefill, start, end in chunk:
                    self.run(prefill.sequence, start, end)
                    self.computed += end - start
        for each in prefills:
            assert all(hit.routes is not None for hit in each.cached)
            each.sequence.routes = [torch.empty(len(each.token_ids), 0, 0)]
            blocks.finish_prefill(each, each.sequence.routes[0])


def run(sequences, blocks, cache, max_num_seqs=5):
    scheduler = Scheduler(blocks, max_num_seqs, STEPS)
    for sequence in sequences:
        scheduler.add(sequence)
    while scheduler.running or scheduler.waiting:
        while not scheduler.extend():
            scheduler.preempt()
        cache.prefill(scheduler.admit(), blocks)
        assert scheduler.running
        cache.batch_sizes.append(len(scheduler.running))
        for sequence in list(scheduler.running):
            assert PADDING_BLOCK not in sequence.block_table
            cache.check_state(sequence, sequence.num_tokens - 1)
            for _ in range(min(STEPS, sequence.steps_left)):
                cache.run(sequence, sequence.num_tokens - 1, sequence.num_tokens)
                sequence.output_ids.append(random.Random(sequence.seed + sequence.num_tokens).randrange(2))
                sequence.routes.append(torch.empty(1, 0, 0))
            if not sequence.steps_left:
                scheduler.remove(sequence)
    assert not blocks.ref_counts


def hybrid_manager(monkeypatch, budget, slot_bytes, cache_finished=False):
    """Return a manager on the real allocator, and its stand-in cache. Of `budget`, 60% is headroom."""
    limit_memory(monkeypatch, budget)
    pool = KVCachePool(BLOCK_BYTES, torch.zeros(1, dtype=torch.int64))
    allocator = KVCacheAllocator(pool, SlotPool(SimpleNamespace(nbytes=slot_bytes)))
    blocks = HybridBlockManager(cache_finished)
    blocks.attach(allocator)
    blocks.add_blocks(allocator.grow(urgent=True))
    return blocks, Cache(allocator)


def two_turns(sequences, blocks, cache):
    run(sequences, blocks, cache)
    run([Sequence((*each.token_ids, *[3] * (each.seed % 20)), each.seed, 9) for each in sequences], blocks, cache)


def most_blocks(sequences):
    return blocks_for(max(len(each.prompt_ids) + each.max_tokens for each in sequences) + 30)


seeded = settings(max_examples=60, deadline=None, derandomize=True, database=None)
queues = st.lists(
    st.tuples(st.sampled_from([1, 16, 17, 30, 100]), st.integers(0, 2), st.integers(1, 150)), min_size=1, max_size=10
).map(
    lambda shapes: [
        Sequence((*[7] * (length - 1), *[9] * tail, 7), seed, max_tokens)
        for seed, (length, tail, max_tokens) in enumerate(shapes)
    ]
)


@seeded
@given(sequences=queues, spare=st.integers(0, 40), cache_finished=st.booleans())
def test_every_sequence_ends_and_reads_only_its_own_tokens(sequences, spare, cache_finished):
    count = most_blocks(sequences) + spare
    blocks = BlockManager(cache_finished)
    blocks.add_blocks(range(count + 1))
    two_turns(sequences, blocks, Cache())
    assert sorted([*blocks.free, *blocks.evictable]) == list(range(1, count + 1))


@seeded
@given(sequences=queues, spare=st.integers(0, 300), slot_blocks=st.sampled_from([1, 5, 20]), cached=st.booleans())
def test_every_sequence_of_a_hybrid_ends_and_goes_on_from_its_own_state(sequences, spare, slot_blocks, cached):
    # A chunk of four blocks loses one more to alignment.
    budget = ((most_blocks(sequences) + 6) * 5 // 4 + slot_blocks + spare) * BLOCK_BYTES
    with pytest.MonkeyPatch.context() as monkeypatch:
        blocks, cache = hybrid_manager(monkeypatch, budget, slot_blocks * BLOCK_BYTES, cached)
        two_turns(sequences, blocks, cache)
    allocated = [block for chunk in cache.allocator.chunks() for block in chunk]
    assert sorted([PADDING_BLOCK, *blocks.free, *blocks.pins]) == sorted(allocated)
    assert sorted([*blocks.free_slots, *(each.slot for each in blocks.states.values())]) == sorted(
        cache.allocator.slots.slots
    )
    while blocks._evict_state(lambda node: False):
        pass
    assert not (blocks.pins or blocks.queued or blocks.tree.children or blocks.tree.demand)


def test_a_long_queue_keeps_its_common_prefix_and_a_small_pool():
    blocks = BlockManager()
    chunks = (range(start, start + 4) for start in range(0, 10**6, 4))
    blocks.grow = lambda urgent: next(chunks)
    cache = Cache()
    run([Sequence((*[7] * 160, *[number] * 20), number, 5) for number in range(8, 208)], blocks, cache)
    assert cache.computed == 160 + 200 * 19
    assert len(blocks.free) + len(blocks.evictable) < 30


@pytest.mark.parametrize("num_slots", [5, 1000])
def test_a_long_queue_of_groups_prefills_each_token_once_and_keeps_few_states(num_slots, monkeypatch):
    slot_bytes = 100 * BLOCK_BYTES
    blocks, cache = hybrid_manager(monkeypatch, int((num_slots + 0.9) * slot_bytes / POOL_SHARE), slot_bytes)
    prompts = [(*[7] * 100, *[number] * 20) for number in range(8, 38)]
    run([Sequence(prompt, seed, 2 + seed) for prompt in prompts for seed in range(7)], blocks, cache)
    assert cache.computed == 100 + 30 * 19
    assert len(blocks.states) <= MAX_CACHED_STATES


def test_slots_and_blocks_take_each_others_spare_memory(monkeypatch):
    """There is room for 400 blocks, or for 20 slots."""
    blocks, cache = hybrid_manager(monkeypatch, int(400 * BLOCK_BYTES / POOL_SHARE), 20 * BLOCK_BYTES)
    batch_sizes = []
    for length in (2, 900, 2):
        cache.batch_sizes = []
        run([Sequence((seed,) * length, seed, 13) for seed in range(20)], blocks, cache, max_num_seqs=20)
        batch_sizes.append(max(cache.batch_sizes))
    assert batch_sizes[0] >= 15 and batch_sizes[1] >= 4 and batch_sizes[2] >= 15
