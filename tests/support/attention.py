"""Attention in fp64 with all its logits, which the attention kernels are checked against, and a KV cache for them."""

import torch

from trainer_ext.kernels.attention.kv_cache import KVCachePool, block_id_dtype

from .kernel_cases import DEVICE

SCALE = 0.2


def expected(q, k, v, window=None, sinks=None, softcap=None, selected=True):
    """Attend within one sequence. `selected` [queries, keys] hides more keys."""
    k, v = (each.double().repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
    distance = torch.arange(len(q), device=q.device)[:, None] - torch.arange(len(q), device=q.device)
    visible = (distance >= 0) & (distance < (window or len(q))) & selected
    logits = SCALE * torch.einsum("qhd,khd->hqk", q.double(), k)
    weights = (softcap * torch.tanh(logits / softcap) if softcap else logits).exp() * visible
    total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.double().exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", weights / total, v)


def scattered_pool(block_bytes, count):
    """A pool of three chunks, of which one lies before the first, and `count` of its block ids in a random order."""
    pool = KVCachePool(block_bytes, torch.zeros(1, dtype=torch.int64, device=DEVICE))
    size = (count // 3 + 2) * block_bytes + 512
    memory = torch.full((3 * size,), 255, dtype=torch.uint8, device=DEVICE).split(size)  # NaN in every type.
    ids = torch.tensor([each for index in (1, 0, 2) for each in pool.add_chunk(memory[index])])
    assert ids.min() < 0
    return pool, ids[torch.randperm(len(ids))[:count]].to(DEVICE, block_id_dtype(DEVICE))


def largest_allocation(work):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        work()
    return max(event.self_cpu_memory_usage for event in profile.events())
