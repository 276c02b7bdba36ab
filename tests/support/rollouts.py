"""Look into the rollout engine, and limit its memory."""

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from support.tiny import tiny
from trainer_ext.models.inspection import base_model
from trainer_ext.platforms import ops
from trainer_ext.rollout import kv_allocator, model_runner, session


def runner_of(model):
    """The `ModelRunner` of the model's last rollout."""
    return session._states[base_model(model)].runner


def unserved_hybrid():
    """A model that the engine cannot serve: our recurrent ops do not have its convolution's activation."""
    return tiny("qwen3_next", hidden_act="gelu")


def limit_blocks(monkeypatch, count):
    """Give each pool `count` usable blocks, in chunks of a few."""

    def grow(allocator, urgent=False):
        pool = allocator.pool
        missing = count + 1 - sum(map(len, pool.chunks.values()))
        if missing <= 0:
            return range(0)
        ids = pool.add_chunk(allocator._allocate(6 * pool.block_bytes, 1)[0].fill_(255))[:missing]  # NaN in every type.
        pool.chunks[ids.start] = pool.chunks[ids.start][: len(ids)]
        return ids

    monkeypatch.setattr(kv_allocator.KVCacheAllocator, "grow", grow)


# What the KV cache takes of a small free memory. The rest is headroom.
POOL_SHARE = 0.9 - 1 / 3


def limit_memory(monkeypatch, budget):
    """Give the blocks and the slots a device with `budget` bytes, which come filled with NaN."""
    live = []
    allocate = kv_allocator.KVCacheAllocator._allocate

    def free_memory(device):
        live[:] = [(storage, size) for storage, size in live if not storage.expired()]
        return budget - sum(size for _, size in live)

    def counted(allocator, nbytes, count):
        memory = [tensor.fill_(255) for tensor in allocate(allocator, nbytes, count)]
        live.extend((StorageWeakRef(tensor.untyped_storage()), nbytes) for tensor in memory)
        return memory

    monkeypatch.setattr(kv_allocator, "free_memory", free_memory)
    monkeypatch.setattr(kv_allocator, "fragmented_memory", lambda _: 0)
    monkeypatch.setattr(kv_allocator.KVCacheAllocator, "_allocate", counted)


def run_ahead_eagerly(monkeypatch, ahead=True):
    """Schedule as with CUDA graphs, and run each step eagerly."""
    monkeypatch.setattr(ops, "has_graphs", lambda _: ahead)
    if not torch.cuda.is_available():
        monkeypatch.setattr(session, "supports_piecewise_graphs", lambda *_: False)
    monkeypatch.setattr(model_runner.ModelRunner, "_decode_and_capture", model_runner.ModelRunner._decode)


def assert_same_sequences(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        assert (one.output_ids, one.finish_reason) == (other.output_ids, other.finish_reason)
        assert one.logprobs == pytest.approx(other.logprobs, abs=1e-4)
        assert torch.equal(torch.cat(one.routes), torch.cat(other.routes))
        assert len(torch.cat(one.routes)) == len(one.token_ids) - 1


def count_prefills(monkeypatch):
    """A list that gets the number of tokens of each prefill forward."""
    counts = []
    run_backbone = model_runner.run_backbone

    def counted(model, batch, **inputs):
        if not batch.is_decode:
            counts.append(inputs["input_ids"].numel())
        return run_backbone(model, batch, **inputs)

    monkeypatch.setattr(model_runner, "run_backbone", counted)
    return counts


def count_tokens(model):
    """A list that gets the number of tokens of each of the model's forwards."""
    counts = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].numel()))
    return counts
