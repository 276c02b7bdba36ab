"""Sort token-expert pairs by expert, and sum each token's pairs again. Pair p is token p // top_k."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor


class Pairs(NamedTuple):
    """Expert e owns sorted rows `offsets[e]` to `offsets[e + 1]`, and sorted row i is pair `order[i]`.

    Skipped pairs get no row, so `order` is unwritten from `offsets[-1]` on.
    """

    order: Tensor
    offsets: Tensor
    top_k: int


@triton.jit(do_not_specialize=["count"])
def _sort_pairs(ids, order, offsets, count, BLOCK: tl.constexpr):
    """One program places one expert's pairs, in their own order: no atomics, so every run agrees."""
    expert = tl.program_id(0)
    lane = tl.arange(0, BLOCK)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, count, BLOCK):
        chosen = tl.load(ids + start + lane, start + lane < count, other=-1).to(tl.int32)
        earlier += ((chosen >= 0) & (chosen < expert)).to(tl.int32)
    row = tl.sum(earlier)
    tl.store(offsets + expert, row)
    if expert < tl.num_programs(0) - 1:
        for start in range(0, count, BLOCK):
            mine = tl.load(ids + start + lane, start + lane < count, other=-1).to(tl.int32) == expert
            tl.store(order + row + tl.cumsum(mine.to(tl.int32), 0) - 1, start + lane, mine)
            row += tl.sum(mine.to(tl.int32))


def sort_pairs(ids: Tensor, experts: int) -> Pairs:
    order, offsets = ids.new_empty(ids.numel(), dtype=torch.int32), ids.new_empty(experts + 1, dtype=torch.int32)
    block, warps = (512, 4) if ids.numel() <= 2048 else (8192, 16)
    _sort_pairs[(experts + 1,)](ids, order, offsets, ids.numel(), BLOCK=block, num_warps=warps)
    return Pairs(order, offsets, ids.shape[1])


@triton.jit
def _sum_pairs(rows, ids, weights, out, experts, width, TOP_K: tl.constexpr, BLOCK: tl.constexpr):
    """One program sums BLOCK columns of one token."""
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for slot in tl.static_range(TOP_K):
        pair = token * TOP_K + slot
        expert = tl.load(ids + pair)
        kept = (expert >= 0) & (expert < experts)
        # The select comes after the load, so that the loads of all slots are in flight together.
        row = tl.load(rows + pair * width + column, column < width).to(tl.float32)
        if weights is not None:
            row *= tl.load(weights + pair).to(tl.float32)
        total += tl.where(kept, row, 0.0)
    tl.store(out + token * width + column, total, column < width)


def sum_pairs(rows: Tensor, ids: Tensor, weights: Tensor | None, experts: int) -> Tensor:
    """[tokens * top_k, width], in pair order, to [tokens, width]."""
    (tokens, top_k), width = ids.shape, rows.shape[1]
    out = rows.new_empty(tokens, width)
    _sum_pairs[tokens, triton.cdiv(width, 1024)](rows, ids, weights, out, experts, width, TOP_K=top_k, BLOCK=1024)
    return out
