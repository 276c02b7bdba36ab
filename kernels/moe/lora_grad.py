"""The gradients of the experts' LoRA A and B: one rank-sized product for each expert."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..int_math import cdiv
from ..launch import launch
from .permute import SortedTokens

BLOCK_N = 128
# A step of the loop takes 64 rows in 16 bits and 32 in fp32, so that its shared memory is the same in both.
STEP_BYTES_PER_COLUMN = 128


@triton.jit(do_not_specialize=["top_k"])
def _lora_grad_kernel(
    shrunk_ptr,  # [M, R]
    x_ptr,  # [M, N], or with GATHER [T, N]
    topk_weights_ptr,  # [T, top_k], or None
    out_ptr,  # [E, R, N]
    sorted_ids_ptr,  # [M]
    expert_offsets_ptr,  # [E + 1]
    top_k,
    rank,
    N,
    GATHER: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_R: tl.constexpr,
):
    """Compute `shrunk.T @ x` over each expert's rows.

    Grid: (N blocks, R blocks, E). One program sums over all of one expert's rows in order, with no atomics, for
    BLOCK_R by BLOCK_N of the result. No PDL.
    """
    offs_n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    offs_r = tl.program_id(1) * BLOCK_R + tl.arange(0, BLOCK_R)
    expert = tl.program_id(2).to(tl.int64)
    end_row = tl.load(expert_offsets_ptr + expert + 1)
    acc = tl.zeros((BLOCK_N, BLOCK_R), tl.float32)
    for start in range(tl.load(expert_offsets_ptr + expert), end_row, BLOCK_M):
        rows = (start + tl.arange(0, BLOCK_M)).to(tl.int64)
        row_mask = rows < end_row
        pairs = tl.load(sorted_ids_ptr + rows, row_mask, other=0)
        x_rows = rows
        if GATHER:
            x_rows = (pairs // top_k).to(tl.int64)
        x_ptrs = x_ptr + x_rows[None, :] * N + offs_n[:, None]
        x = tl.load(x_ptrs, row_mask[None, :] & (offs_n < N)[:, None], other=0)
        shrunk_ptrs = shrunk_ptr + rows[:, None] * rank + offs_r[None, :]
        shrunk = tl.load(shrunk_ptrs, row_mask[:, None] & (offs_r < rank)[None, :], other=0)
        if topk_weights_ptr is not None:
            routing_weights = tl.load(topk_weights_ptr + pairs, row_mask, other=0).to(tl.float32)
            shrunk = (shrunk.to(tl.float32) * routing_weights[:, None]).to(x.dtype)
        acc = tl.dot(x, shrunk, acc, input_precision="ieee")
    out_offsets = (expert * rank + offs_r[None, :]) * N + offs_n[:, None]
    tl.store(out_ptr + out_offsets, acc, (offs_r < rank)[None, :] & (offs_n < N)[:, None])


def lora_grad(
    shrunk: Tensor,
    x: Tensor,
    sorted_tokens: SortedTokens,
    dtype: torch.dtype,
    *,
    gather: bool,
    topk_weights: Tensor | None = None,
) -> Tensor:
    """Return `shrunk[rows].T @ x[rows]` for each expert's rows, as [E, R, N]. An expert with no rows gets zeros.

    With `gather`, `x` has a row for each token. `topk_weights` scale the rows.
    """
    num_experts = sorted_tokens.num_experts
    rank = shrunk.shape[1]
    n = x.shape[1]
    out = shrunk.new_empty(num_experts, rank, n, dtype=dtype)
    block_r = 16 if rank <= 16 else 32
    launch(_lora_grad_kernel, cdiv(n, BLOCK_N), cdiv(rank, block_r), num_experts)(
        shrunk_ptr=shrunk,
        x_ptr=x,
        topk_weights_ptr=topk_weights,
        out_ptr=out,
        sorted_ids_ptr=sorted_tokens.sorted_ids,
        expert_offsets_ptr=sorted_tokens.expert_offsets,
        top_k=sorted_tokens.top_k,
        rank=rank,
        N=n,
        GATHER=gather,
        BLOCK_M=STEP_BYTES_PER_COLUMN // x.itemsize,
        BLOCK_N=BLOCK_N,
        BLOCK_R=block_r,
        num_stages=3,
    )
    return out
