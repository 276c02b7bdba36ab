"""Sort token-expert pairs by expert (`moe_permute`), and sum each token's results again (`moe_sum`).

A pair is an index into the flattened `topk_ids` [T, top_k], so pair p belongs to token p // top_k. There are
M = T * top_k of them. A pair is skipped if its id is not an expert's, or its token is padding. Only indices are sorted:
the GEMMs gather the tokens themselves. Unlike in vLLM's `moe_align_block_size`, an expert's rows are not padded to a
block.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..finish_sum import finish_sum
from ..int_math import cdiv, next_power_of_2
from ..launch import gdc_wait_and_launch_dependents, launch, pdl_options
from ..operands import DeviceInfo
from ..pending_sum import PairRouting, PendingSum

# In the one-kernel sort every program reads all the pairs, which takes too long for more than this.
MAX_PAIRS_FOR_ONE_KERNEL = 4096
# Up to here a program is a single warp, whose sums need no shared memory.
MAX_PAIRS_FOR_ONE_WARP = 128
# The pairs that one program of the two-kernel sort takes.
CHUNK_SIZE = 1024
NUM_OVERLAP_COUNTERS = tl.constexpr(3)


class SortedTokens(NamedTuple):
    """The pairs in a stable order by expert. A place in that order is a row of the grouped GEMMs. All are int32."""

    sorted_ids: Tensor  # [M]: each row's pair. Skipped pairs get no row, so the end may be unwritten.
    expert_offsets: Tensor  # [E + 1]: expert e has the rows from expert_offsets[e] up to expert_offsets[e + 1].
    pair_rows: Tensor  # [M]: each pair's row, the inverse of sorted_ids, or -1 if it is skipped.
    tile_counter: Tensor  # [1]: for the Hopper GEMM's tile scheduler. It is zero between kernels.
    overlap_counters: Tensor  # [3, E]: zeros, which `projections.py` uses once.
    top_k: int

    @property
    def num_experts(self) -> int:
        return self.expert_offsets.shape[0] - 1


def max_m_tiles(m: int, block_m: int, sorted_tokens: SortedTokens | None) -> int:
    """Bound a GEMM's M tiles without reading the device. Each expert may end in a partly filled tile."""
    if sorted_tokens is None:
        return cdiv(m, block_m)
    return min(m, m // block_m + sorted_tokens.num_experts)


@triton.jit
def _load_ids(topk_ids_ptr, padding_mask_ptr, pairs, num_pairs, top_k, num_experts):
    """Load the pairs' experts, with `num_experts` for those that are skipped."""
    ids = tl.load(topk_ids_ptr + pairs, pairs < num_pairs, other=-1).to(tl.int32)
    is_kept = (ids >= 0) & (ids < num_experts)
    if padding_mask_ptr is not None:
        is_kept &= tl.load(padding_mask_ptr + pairs // top_k, pairs < num_pairs, other=0) == 0
    return tl.where(is_kept, ids, num_experts)


@triton.jit(do_not_specialize=["num_pairs"])
def _sort_by_expert_kernel(
    topk_ids_ptr,  # [M]
    padding_mask_ptr,  # [T], or None
    sorted_ids_ptr,  # This and the next four are the outputs: see SortedTokens.
    expert_offsets_ptr,
    pair_rows_ptr,
    tile_counter_ptr,
    overlap_counters_ptr,
    num_pairs,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Sort few pairs in one launch, without atomics, so that every run gives the same order.

    Grid: (E + 1,). Program e counts the pairs of the experts before e, and then places its own. The last program
    writes the total, and marks the skipped pairs. PDL: waits at the start.
    """
    gdc_wait_and_launch_dependents(USE_PDL)
    expert = tl.program_id(0)
    num_experts = tl.num_programs(0) - 1
    tl.store(tile_counter_ptr, 0, expert == 0)
    for index in tl.static_range(NUM_OVERLAP_COUNTERS):
        tl.store(overlap_counters_ptr + index * num_experts + expert, 0, expert < num_experts)
    lanes = tl.arange(0, BLOCK)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, num_pairs, BLOCK):
        ids = _load_ids(topk_ids_ptr, padding_mask_ptr, start + lanes, num_pairs, TOP_K, num_experts)
        earlier += (ids < expert).to(tl.int32)
    next_row = tl.sum(earlier)
    tl.store(expert_offsets_ptr + expert, next_row)
    for start in range(0, num_pairs, BLOCK):
        pairs = start + lanes
        ids = _load_ids(topk_ids_ptr, padding_mask_ptr, pairs, num_pairs, TOP_K, num_experts)
        is_own = ids == expert
        rows = next_row + tl.cumsum(is_own.to(tl.int32), 0) - 1
        tl.store(sorted_ids_ptr + rows, pairs, is_own & (ids < num_experts))
        tl.store(pair_rows_ptr + pairs, tl.where(ids < num_experts, rows, -1), is_own & (pairs < num_pairs))
        next_row += tl.sum(is_own.to(tl.int32))


@triton.jit
def _count_per_expert(ids, num_experts, BLOCK_E: tl.constexpr):
    """Count the pairs of each expert, as [BLOCK_E]."""
    return tl.histogram(tl.minimum(ids, BLOCK_E - 1), BLOCK_E, ids < num_experts)


@triton.jit(do_not_specialize=["num_pairs"])
def _count_chunks_kernel(
    topk_ids_ptr,  # [M]
    padding_mask_ptr,  # [T], or None
    counts_ptr,  # Output, [chunks, BLOCK_E]
    num_pairs,
    num_experts,
    TOP_K: tl.constexpr,
    CHUNK_SIZE: tl.constexpr,
    BLOCK_E: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Count each expert's pairs in each chunk: the first half of a counting sort.

    Grid: (chunks,). One program counts one chunk. PDL: waits at the start.
    """
    gdc_wait_and_launch_dependents(USE_PDL)
    pairs = tl.program_id(0) * CHUNK_SIZE + tl.arange(0, CHUNK_SIZE)
    ids = _load_ids(topk_ids_ptr, padding_mask_ptr, pairs, num_pairs, TOP_K, num_experts)
    counts_ptrs = counts_ptr + tl.program_id(0) * BLOCK_E + tl.arange(0, BLOCK_E)
    tl.store(counts_ptrs, _count_per_expert(ids, num_experts, BLOCK_E))


@triton.jit(do_not_specialize=["num_pairs"])
def _scatter_chunks_kernel(
    topk_ids_ptr,  # [M]
    padding_mask_ptr,  # [T], or None
    counts_ptr,  # [chunks, BLOCK_E]
    sorted_ids_ptr,  # This and the next four are the outputs: see SortedTokens.
    expert_offsets_ptr,
    pair_rows_ptr,
    tile_counter_ptr,
    overlap_counters_ptr,
    num_pairs,
    num_experts,
    TOP_K: tl.constexpr,
    CHUNK_SIZE: tl.constexpr,
    BLOCK_E: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Give each pair its row: the second half of a counting sort, with the order of `_sort_by_expert_kernel`.

    Grid: (chunks,). One program sums all chunks' counts, and then places its own chunk. PDL: waits at the start.
    """
    CHUNKS_PER_LOAD: tl.constexpr = 8192 // BLOCK_E
    BLOCK: tl.constexpr = 128  # Pairs placed at once. Each is compared with all the others.
    gdc_wait_and_launch_dependents(USE_PDL)
    chunk = tl.program_id(0)
    experts = tl.arange(0, BLOCK_E)
    lanes = tl.arange(0, BLOCK)
    in_all_chunks = tl.zeros((BLOCK_E,), tl.int32)
    in_earlier_chunks = tl.zeros((BLOCK_E,), tl.int32)
    for start in range(0, tl.num_programs(0), CHUNKS_PER_LOAD):
        chunks = start + tl.arange(0, CHUNKS_PER_LOAD)[:, None]
        counts = tl.load(counts_ptr + chunks * BLOCK_E + experts[None, :], chunks < tl.num_programs(0), other=0)
        in_all_chunks += tl.sum(counts, 0)
        in_earlier_chunks += tl.sum(tl.where(chunks < chunk, counts, 0), 0)
    end_rows = tl.cumsum(in_all_chunks, 0)
    if chunk == 0:
        tl.store(expert_offsets_ptr + 1 + experts, end_rows, experts < num_experts)
        tl.store(expert_offsets_ptr, 0)
        tl.store(tile_counter_ptr, 0)
        for index in tl.static_range(NUM_OVERLAP_COUNTERS):
            tl.store(overlap_counters_ptr + index * num_experts + experts, 0, experts < num_experts)
    next_rows = end_rows - in_all_chunks + in_earlier_chunks
    for start in range(chunk * CHUNK_SIZE, (chunk + 1) * CHUNK_SIZE, BLOCK):
        ids = _load_ids(topk_ids_ptr, padding_mask_ptr, start + lanes, num_pairs, TOP_K, num_experts)
        earlier_of_same_expert = (ids[:, None] == ids[None, :]) & (lanes[:, None] < lanes[None, :])
        num_ahead = tl.sum(earlier_of_same_expert.to(tl.int32), 0)
        rows = tl.gather(next_rows, tl.minimum(ids, BLOCK_E - 1), 0) + num_ahead
        tl.store(sorted_ids_ptr + rows, start + lanes, ids < num_experts)
        tl.store(pair_rows_ptr + start + lanes, tl.where(ids < num_experts, rows, -1), start + lanes < num_pairs)
        next_rows += _count_per_expert(ids, num_experts, BLOCK_E)


def moe_permute(
    topk_ids: Tensor, num_experts: int, device_info: DeviceInfo, padding_mask: Tensor | None = None
) -> SortedTokens:
    """Sort the pairs of `topk_ids` [T, top_k] by expert. It and `padding_mask` [T, 1] are contiguous."""
    num_pairs = topk_ids.numel()
    top_k = topk_ids.shape[1]
    sorted_ids = topk_ids.new_empty(num_pairs, dtype=torch.int32)
    expert_offsets = sorted_ids.new_empty(num_experts + 1)
    pair_rows = sorted_ids.new_empty(num_pairs)
    tile_counter = sorted_ids.new_empty(1)
    overlap_counters = sorted_ids.new_empty(NUM_OVERLAP_COUNTERS.value, num_experts)
    shared = {
        "topk_ids_ptr": topk_ids,
        "padding_mask_ptr": padding_mask,
        "num_pairs": num_pairs,
        "TOP_K": top_k,
        **pdl_options(device_info.hopper),
    }
    if num_pairs <= MAX_PAIRS_FOR_ONE_KERNEL:
        one_warp = num_pairs <= MAX_PAIRS_FOR_ONE_WARP
        launch(_sort_by_expert_kernel, num_experts + 1)(
            sorted_ids_ptr=sorted_ids,
            expert_offsets_ptr=expert_offsets,
            pair_rows_ptr=pair_rows,
            tile_counter_ptr=tile_counter,
            overlap_counters_ptr=overlap_counters,
            BLOCK=MAX_PAIRS_FOR_ONE_WARP if one_warp else 1024,
            num_warps=1 if one_warp else 8,
            **shared,
        )
    else:
        num_chunks = cdiv(num_pairs, CHUNK_SIZE)
        block_e = max(32, next_power_of_2(num_experts))
        counts = sorted_ids.new_empty(num_chunks, block_e)
        launch(_count_chunks_kernel, num_chunks)(
            counts_ptr=counts,
            num_experts=num_experts,
            CHUNK_SIZE=CHUNK_SIZE,
            BLOCK_E=block_e,
            **shared,
        )
        launch(_scatter_chunks_kernel, num_chunks)(
            counts_ptr=counts,
            sorted_ids_ptr=sorted_ids,
            expert_offsets_ptr=expert_offsets,
            pair_rows_ptr=pair_rows,
            tile_counter_ptr=tile_counter,
            overlap_counters_ptr=overlap_counters,
            num_experts=num_experts,
            CHUNK_SIZE=CHUNK_SIZE,
            BLOCK_E=block_e,
            **shared,
        )
    return SortedTokens(sorted_ids, expert_offsets, pair_rows, tile_counter, overlap_counters, top_k)


def moe_sum(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor | None,
    sorted_tokens: SortedTokens,
    out: Tensor,
    device_info: DeviceInfo,
) -> None:
    """Fill `out` [T, N] with the sum of each token's rows of `x` [M, N], times `topk_weights` if they are given."""
    routing = PairRouting(topk_ids, topk_weights, sorted_tokens.pair_rows, sorted_tokens.num_experts)
    finish_sum(PendingSum(x[None], out.dtype, routing), device_info, out)
