"""A router's top-k. `torch.topk` is the twin, and takes two kernels and several times as long on such short rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def ranks(row, experts, K: tl.constexpr):
    """Each score's place among the largest, or K. Of equal scores the first wins."""
    BLOCK: tl.constexpr = row.shape[0]
    lane = tl.arange(0, BLOCK)
    # Integers in the order of the floats, so that even NaN leaves K distinct ids.
    bits = row.to(tl.float32).to(tl.int32, bitcast=True)
    GONE: tl.constexpr = -(2**31)
    keys = tl.where(lane < experts, tl.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), GONE + 1), GONE)
    place = tl.full((BLOCK,), K, tl.int32)
    for slot in tl.static_range(K):
        taken = lane == tl.min(tl.where(keys == tl.max(keys), lane, BLOCK))
        keys, place = tl.where(taken, GONE, keys), tl.where(taken, slot, place)
    return place


@triton.jit
def _top_k(scores, values, ids, experts, K: tl.constexpr, BLOCK: tl.constexpr):
    """One program ranks one token's scores."""
    token, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    row = tl.load(scores + token * experts + lane, lane < experts, other=0.0)
    place = ranks(row, experts, K)
    tl.store(values + token * K + place, row, place < K)
    tl.store(ids + token * K + place, lane, place < K)


def top_k(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The k largest of each row of [tokens, experts], largest first, and their places."""
    tokens, experts = scores.shape
    values, ids = scores.new_empty(tokens, k), scores.new_empty(tokens, k, dtype=torch.int64)
    _top_k[(tokens,)](scores.contiguous(), values, ids, experts, k, triton.next_power_of_2(experts), num_warps=1)
    return values, ids
