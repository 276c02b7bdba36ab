"""Gradients of the experts' A and B: one rank-sized product per expert."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch_triton import launch
from .pairs_triton import Pairs


@triton.jit(do_not_specialize=["top_k"])
def _lora_grad(
    low, wide, weights, out, order, offsets, top_k, rank, width,
    GATHER: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_R: tl.constexpr,
):  # fmt: skip
    """One program sums over all of one expert's rows, in order, for BLOCK_R by BLOCK_N of its result."""
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    r = tl.program_id(1) * BLOCK_R + tl.arange(0, BLOCK_R)
    expert = tl.program_id(2).to(tl.int64)
    end = tl.load(offsets + expert + 1)
    total = tl.zeros((BLOCK_N, BLOCK_R), tl.float32)
    for start in range(tl.load(offsets + expert), end, BLOCK_M):
        row = (start + tl.arange(0, BLOCK_M)).to(tl.int64)
        mask = row < end
        pair = tl.load(order + row, mask, other=0)
        source = row
        if GATHER:
            source = (pair // top_k).to(tl.int64)
        wide_tile = tl.load(wide + source[None, :] * width + n[:, None], mask[None, :] & (n < width)[:, None], other=0)
        low_tile = tl.load(low + row[:, None] * rank + r[None, :], mask[:, None] & (r < rank)[None, :], other=0)
        if weights is not None:
            weight = tl.load(weights + pair, mask, other=0).to(tl.float32)
            low_tile = (low_tile.to(tl.float32) * weight[:, None]).to(wide_tile.dtype)
        total = tl.dot(wide_tile, low_tile, total, input_precision="ieee")
    at = (expert * rank + r[None, :]) * width + n[:, None]
    tl.store(out + at, total, (r < rank)[None, :] & (n < width)[:, None])


def lora_grad(
    low: Tensor, wide: Tensor, pairs: Pairs, dtype: torch.dtype, *, gather: bool, weights: Tensor | None = None
) -> Tensor:
    """`low[rows].T @ wide[rows]` for each expert's rows, as [E, R, width]. An expert with no rows gets zeros.

    `gather` reads `wide` by token. `weights`, in pair order, scale the rows.
    """
    experts, rank, width = len(pairs.offsets) - 1, low.shape[1], wide.shape[1]
    out = low.new_empty(experts, rank, width, dtype=dtype)
    block_r = 16 if rank <= 16 else 32
    launch(_lora_grad, triton.cdiv(width, 128), triton.cdiv(rank, block_r), experts)(
        low, wide, weights, out, pairs.order, pairs.offsets, pairs.top_k, rank, width,
        GATHER=gather, BLOCK_M=128 // wide.itemsize, BLOCK_N=128, BLOCK_R=block_r, num_stages=3,
    )  # fmt: skip
    return out
