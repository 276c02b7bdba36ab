"""The KV cache pool takes what can really be had."""

import pytest
import torch
from support.tiny import DEVICE, lora, tiny, token_lists

from trainer_ext import generate, load_model
from trainer_ext.kernels.attention.kv_cache import KVCachePool
from trainer_ext.rollout import kv_allocator, model_runner

MIB = 2**20


class Allocator:
    """A caching allocator with `holes` between live tensors, and `untouched` bytes that the driver still has."""

    def __init__(self, monkeypatch, holes, untouched):
        self.holes = list(holes)
        self.untouched = untouched
        self.live = []
        monkeypatch.setattr(kv_allocator, "free_memory", lambda _: sum(self.free()))
        monkeypatch.setattr(kv_allocator, "fragmented_memory", lambda _: sum(self.free()[:-1]))
        monkeypatch.setattr(kv_allocator, "torch", self)
        self.uint8 = torch.uint8
        self.OutOfMemoryError = torch.OutOfMemoryError

    def free(self):
        sizes = [*self.holes, self.untouched]
        for storage, place, size in self.live:
            sizes[place] -= 0 if storage.expired() else size
        return sizes

    def empty(self, size, **options):
        place = next((place for place, free in enumerate(self.free()) if free >= size), None)
        if place is None:
            raise torch.OutOfMemoryError("no piece is large enough")
        tensor = torch.empty(size, **options)
        self.live.append((torch.multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage()), place, size))
        return tensor


def test_the_pool_fills_the_fragments_and_leaves_the_forward_its_memory(monkeypatch):
    memory = Allocator(monkeypatch, [3 * MIB] * 40, 10 * MIB)
    pool = KVCachePool(64 * 1024, torch.zeros(1, dtype=torch.int64, device=DEVICE))
    allocator = kv_allocator.KVCacheAllocator(pool)
    ids = []
    while grown := allocator.grow():
        ids += grown
    assert len(set(ids)) == len(ids) and len(ids) * pool.block_bytes > 45 * MIB
    assert memory.free()[-1] >= 4.3 * MIB and sum(memory.free()) >= 56 * MIB
    assert all(pool.block(each).data_ptr() == pool.base + each * pool.block_bytes for each in ids)
    assert allocator.grow(urgent=True)


def test_later_turns_leave_the_same_headroom_as_the_first(monkeypatch):
    memory = Allocator(monkeypatch, [], 10 * MIB)
    pool = KVCachePool(16 * 1024, torch.zeros(1, dtype=torch.int64, device=DEVICE))
    for _ in range(4):
        allocator = kv_allocator.KVCacheAllocator(pool)
        while allocator.grow():
            pass
    assert 4.3 * MIB < sum(memory.free()) < 4.5 * MIB


def test_a_rollout_runs_where_no_fragment_holds_one_sequence(monkeypatch):
    model = load_model(tiny(), lora())
    options = {"do_sample": True, "seed": 1, "max_new_tokens": 20, "num_return_sequences": 2}
    expected = generate(model, token_lists(200, 150), **options).completion_ids
    Allocator(monkeypatch, [5 * 8192] * 20, 0)
    assert generate(model, token_lists(200, 150), **options).completion_ids == expected


@pytest.mark.gpu
def test_a_rollout_runs_under_a_cap_on_an_allocator_that_is_full_of_fragments():
    model = load_model(tiny(dtype=torch.bfloat16, head_dim=128, num_key_value_heads=4, num_hidden_layers=8), lora())
    prompts = token_lists(*[1000] * 64)  # A GiB of keys and values.
    options = {"max_new_tokens": 20, "eos_token_id": None}
    generate(model, prompts[:1], **options)
    torch.cuda.empty_cache()
    cap = torch.cuda.memory_reserved() + 1536 * MIB
    torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1])
    try:
        segments = [torch.empty(64 * MIB, dtype=torch.uint8, device=DEVICE) for _ in range(18)]
        del segments
        halves = [torch.empty(33 * MIB, dtype=torch.uint8, device=DEVICE) for _ in range(18)]
        pins = [torch.empty(29 * MIB, dtype=torch.uint8, device=DEVICE) for _ in range(18)]
        del halves
        assert list(map(len, generate(model, prompts, **options).completion_ids)) == [20] * 64
        del pins
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_no_more_rows_decode_at_once_than_their_logits_leave_room_for(monkeypatch, caplog):
    model = load_model(tiny(vocab_size=4096), lora())
    options = {"do_sample": True, "seed": 1, "max_new_tokens": 3, "num_return_sequences": 40, "top_k": 0, "top_p": 0.9}
    expected = generate(model, token_lists(4), **options).completion_ids
    assert "logits of more sequences" not in caplog.text
    Allocator(monkeypatch, [], 10 * MIB)  # The headroom holds 27 rows of 160 KiB, and the next graph size below is 24.
    sample = model_runner.sample
    rows = []
    monkeypatch.setattr(model_runner, "sample", lambda logits, *args: rows.append(len(logits)) or sample(logits, *args))
    assert generate(model, token_lists(4), **options).completion_ids == expected
    assert max(rows) == 24 and "logits of more sequences" in caplog.text
