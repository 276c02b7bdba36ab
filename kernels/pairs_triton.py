"""Sort token-expert pairs by expert, and sum each token's pairs again. Pair p is token p // top_k."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .overlap_triton import follow, overlapped
from .tiles import Chip

FEW_PAIRS, CHUNK = 4096, 1024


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


@triton.jit
def _chosen(ids, pair, count, experts):
    """The pairs' experts, or `experts` for those that are skipped."""
    chosen = tl.load(ids + pair, pair < count, other=-1).to(tl.int32)
    return tl.where((chosen >= 0) & (chosen < experts), chosen, experts)


@triton.jit
def _tally(chosen, experts, BLOCK_E: tl.constexpr):
    return tl.histogram(tl.minimum(chosen, BLOCK_E - 1), BLOCK_E, chosen < experts)


@triton.jit(do_not_specialize=["count"])
def _count_pairs(ids, counts, count, experts, CHUNK: tl.constexpr, BLOCK_E: tl.constexpr, OVERLAP: tl.constexpr):
    follow(OVERLAP)
    chosen = _chosen(ids, tl.program_id(0) * CHUNK + tl.arange(0, CHUNK), count, experts)
    tl.store(counts + tl.program_id(0) * BLOCK_E + tl.arange(0, BLOCK_E), _tally(chosen, experts, BLOCK_E))


@triton.jit(do_not_specialize=["count"])
def _place_pairs(
    ids, counts, order, offsets, places, taken, count, experts,
    CHUNK: tl.constexpr, BLOCK_E: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """The same order as `_sort_pairs`, where one program for each expert would take too long: one takes a chunk."""
    follow(OVERLAP)
    own, expert, lane = tl.program_id(0), tl.arange(0, BLOCK_E), tl.arange(0, 128)
    totals, earlier = tl.zeros((BLOCK_E,), tl.int32), tl.zeros((BLOCK_E,), tl.int32)
    for start in range(0, tl.num_programs(0), 8192 // BLOCK_E):
        chunk = start + tl.arange(0, 8192 // BLOCK_E)[:, None]
        found = tl.load(counts + chunk * BLOCK_E + expert[None, :], chunk < tl.num_programs(0), other=0)
        totals, earlier = totals + tl.sum(found, 0), earlier + tl.sum(tl.where(chunk < own, found, 0), 0)
    ends = tl.cumsum(totals, 0)
    if own == 0:
        tl.store(offsets + 1 + expert, ends, expert < experts)
        tl.store(offsets, 0)
        tl.store(taken, 0)
    rows = ends - totals + earlier
    for start in range(own * CHUNK, (own + 1) * CHUNK, 128):
        chosen = _chosen(ids, start + lane, count, experts)
        ahead = tl.sum(((chosen[:, None] == chosen[None, :]) & (lane[:, None] < lane[None, :])).to(tl.int32), 0)
        place = tl.gather(rows, tl.minimum(chosen, BLOCK_E - 1), 0) + ahead
        tl.store(order + place, start + lane, chosen < experts)
        tl.store(places + start + lane, place, chosen < experts)
        rows += _tally(chosen, experts, BLOCK_E)


def sort_pairs(ids: Tensor, experts: int, chip: Chip) -> Pairs:
    count = ids.numel()
    tensors = [ids.new_empty(size, dtype=torch.int32) for size in (count, experts + 1, count, 1)]
    overlap = overlapped(chip.hopper)
    if count <= FEW_PAIRS:
        _sort_pairs[(experts + 1,)](ids, *tensors, count, BLOCK=1024, num_warps=8, **overlap)
    else:
        counts = tensors[0].new_empty(-(-count // CHUNK), max(32, 1 << (experts - 1).bit_length()))
        _count_pairs[(len(counts),)](ids, counts, count, experts, CHUNK, counts.shape[1], **overlap)
        _place_pairs[(len(counts),)](ids, counts, *tensors, count, experts, CHUNK, counts.shape[1], **overlap)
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
