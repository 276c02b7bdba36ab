"""Sort token-expert pairs by expert, and sum each token's pairs again. Pair p is token p // top_k."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .overlap_triton import follow, overlapped
from .tiles import Chip


class Pairs(NamedTuple):
    """Expert e owns sorted rows `offsets[e]` to `offsets[e + 1]`, and sorted row i is pair `order[i]`.

    Pair p is row `places[p]`. Skipped pairs get no row, so `order` is unwritten from `offsets[-1]` on. `taken` is
    zero between kernels, for one that hands out its tiles as it runs.
    """

    order: Tensor
    offsets: Tensor
    places: Tensor
    taken: Tensor
    top_k: int


@triton.jit(do_not_specialize=["count"])
def _sort_pairs(ids, order, offsets, places, taken, count, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    """One program places one expert's pairs, in their own order: no atomics, so every run agrees."""
    follow(OVERLAP)
    expert = tl.program_id(0)
    tl.store(taken, 0, expert == 0)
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
            place = row + tl.cumsum(mine.to(tl.int32), 0) - 1
            tl.store(order + place, start + lane, mine)
            tl.store(places + start + lane, place, mine)
            row += tl.sum(mine.to(tl.int32))


def sort_pairs(ids: Tensor, experts: int, chip: Chip) -> Pairs:
    count = ids.numel()
    tensors = [ids.new_empty(size, dtype=torch.int32) for size in (count, experts + 1, count, 1)]
    block, warps = (512, 4) if count <= 1024 else (4096, 16)
    _sort_pairs[(experts + 1,)](ids, *tensors, count, BLOCK=block, num_warps=warps, **overlapped(chip.hopper))
    return Pairs(*tensors, ids.shape[1])  # type: ignore[call-arg, arg-type]


@triton.jit
def _sum_pairs(
    rows, ids, places, weights, out, experts, width, TOP_K: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr
):
    """One program sums BLOCK columns of one token."""
    follow(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for slot in tl.static_range(TOP_K):
        pair = token * TOP_K + slot
        expert = tl.load(ids + pair)
        kept = (expert >= 0) & (expert < experts)
        # Selects in place of masks, so that the loads of all slots are in flight together.
        place = tl.where(kept, tl.load(places + pair), 0).to(tl.int64)
        row = tl.load(rows + place * width + column, column < width).to(tl.float32)
        if weights is not None:
            row *= tl.load(weights + pair).to(tl.float32)
        total += tl.where(kept, row, 0.0)
    tl.store(out + token * width + column, total, column < width)


def sum_pairs(rows: Tensor, ids: Tensor, weights: Tensor | None, pairs: Pairs, chip: Chip) -> Tensor:
    """[tokens * top_k, width], sorted by expert, to [tokens, width]."""
    (tokens, top_k), width = ids.shape, rows.shape[1]
    out = rows.new_empty(tokens, width)
    _sum_pairs[tokens, triton.cdiv(width, 1024)](
        rows, ids, pairs.places, weights, out, len(pairs.offsets) - 1, width, top_k, 1024, **overlapped(chip.hopper)
    )
    return out
