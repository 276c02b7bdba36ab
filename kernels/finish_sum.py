"""Add up a `PendingSum` in a fixed order: as another kernel loads it, or in a launch of its own."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from .int_math import cdiv
from .launch import gdc_launch_dependents, gdc_wait, launch, pdl_options
from .operands import DeviceInfo
from .pending_sum import PendingSum

BLOCK_N = 1024


@triton.jit
def load_row(ptrs, mask, split_stride, NUM_SPLITS: tl.constexpr, dtype: tl.constexpr):
    """Load the sum of some values' partial sums, rounded to `dtype`, as fp32."""
    values = tl.load(ptrs, mask, other=0.0)
    if NUM_SPLITS > 1:
        for split in tl.static_range(1, NUM_SPLITS):
            values += tl.load(ptrs + split * split_stride, mask, other=0.0)
        values = values.to(dtype)
    return values.to(tl.float32)


@triton.jit
def load_pairs(topk_ids_ptr, topk_weights_ptr, pair_rows_ptr, num_experts, token, TOP_K: tl.constexpr):
    """Return for each of a token's pairs whether it has a row, that row, and its weight. With no routing, ()."""
    pairs = ()  # type: tuple
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        if pair_rows_ptr is None:
            expert = tl.load(topk_ids_ptr + pair, cache_modifier=".cg")
            has_row = (expert >= 0) & (expert < num_experts)
            row = pair
        else:
            row = tl.load(pair_rows_ptr + pair, cache_modifier=".cg").to(tl.int64)
            has_row = row >= 0
            # A skipped pair reads row 0 and drops it. With selects in place of masks, all loads are in flight together.
            row = tl.maximum(row, 0)
        weight = 1.0
        if topk_weights_ptr is not None:
            weight = tl.load(topk_weights_ptr + pair, cache_modifier=".cg").to(tl.float32)
        pairs += ((has_row, row, weight),)
    return pairs


@triton.jit
def load_token(partials_ptr, pairs, token, columns, N, split_stride, NUM_SPLITS: tl.constexpr, dtype: tl.constexpr):
    """Load a token's columns of a pending sum, rounded to `dtype`, as fp32. Its pairs are summed in their order."""
    if len(pairs) == 0:
        total = load_row(partials_ptr + token * N + columns, columns < N, split_stride, NUM_SPLITS, dtype)
    else:
        total = tl.zeros(columns.shape, tl.float32)
        for choice in tl.static_range(len(pairs)):
            has_row, row, weight = pairs[choice]
            values = load_row(partials_ptr + row * N + columns, columns < N, split_stride, NUM_SPLITS, dtype)
            total += tl.where(has_row, values * weight, 0.0)
        total = total.to(dtype).to(tl.float32)
    return total


@triton.jit
def _finish_sum_kernel(
    partials_ptr,  # [NUM_SPLITS, rows, N]
    topk_ids_ptr,  # This and the next three are a `PairRouting`. Without one, TOP_K is 0.
    topk_weights_ptr,
    pair_rows_ptr,
    num_experts,
    split_stride,
    out_ptr,  # [T, N]
    N,
    NUM_SPLITS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Write out a pending sum.

    Grid: (T, N blocks). One program sums BLOCK_N columns of one token. PDL: loads the routing, and then waits.
    """
    gdc_launch_dependents(USE_PDL)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    pairs = load_pairs(topk_ids_ptr, topk_weights_ptr, pair_rows_ptr, num_experts, token, TOP_K)
    gdc_wait(USE_PDL)
    total = load_token(partials_ptr, pairs, token, columns, N, split_stride, NUM_SPLITS, out_ptr.dtype.element_ty)
    tl.store(out_ptr + token * N + columns, total, columns < N)


def split_stride(pending: PendingSum) -> int:
    """Return the distance between the splits. For a single one it is 0, so that no size compiles another kernel."""
    return pending.partials.stride(0) if len(pending.partials) > 1 else 0


def sum_arguments(pending: PendingSum) -> dict[str, Any]:
    """Return a kernel's arguments for `load_pairs` and `load_token`."""
    assert pending.partials.is_contiguous()
    topk_ids, topk_weights, pair_rows, num_experts = pending.routing or (None, None, None, 0)
    return {
        "partials_ptr": pending.partials,
        "topk_ids_ptr": topk_ids,
        "topk_weights_ptr": topk_weights,
        "pair_rows_ptr": pair_rows,
        "num_experts": num_experts,
        "split_stride": split_stride(pending),
        "NUM_SPLITS": len(pending.partials),
        "TOP_K": 0 if topk_ids is None else topk_ids.shape[1],
    }


def finish_sum(pending: PendingSum, device_info: DeviceInfo, out: Tensor | None = None) -> Tensor:
    """Return the sum as [T, N], in `out` if that is given."""
    partials = pending.partials
    n = partials.shape[2]
    if out is None:
        if len(partials) == 1 and pending.routing is None:
            return partials[0]
        out = partials.new_empty(pending.num_tokens, n, dtype=pending.dtype)
    launch(_finish_sum_kernel, pending.num_tokens, cdiv(n, BLOCK_N))(
        **sum_arguments(pending), out_ptr=out, N=n, BLOCK_N=BLOCK_N, **pdl_options(device_info.hopper)
    )
    return out
