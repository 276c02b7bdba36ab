"""The GEMM of routers and of the batch-invariant LM head: 16-bit hidden states in, and logits in any float type out.

It runs on the tensor cores, without an fp32 copy of either operand. Every tile walks K in the same order, so a token's
logits do not depend on the batch. The reference is `linear(x.float(), weight.float(), bias.float()).to(dtype)`.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from .int_math import cdiv
from .launch import gdc_wait_and_launch_dependents, launch, pdl_options
from .operands import DeviceInfo
from .prefetch import CACHE_LINE_BYTES, prefetch_lines

# Up to this many tokens a router's tiles are small and deep, so that there are enough of them.
MAX_TOKENS_FOR_SMALL_TILES = 512
SMALL_TILE = {"BLOCK_M": 16, "BLOCK_N": 16, "BLOCK_K": 128, "num_warps": 2, "num_stages": 5}
# From 64 rows on, Triton 3.6 may overwrite an operand that two MMAs share while one of them is in flight.
LARGE_TILE = {"BLOCK_M": 32, "BLOCK_N": 64, "BLOCK_K": 64, "num_warps": 4, "num_stages": 3}
# A vocabulary fills the GPU at any number of tokens. These two tiles take Hopper's shared memory, and 16-bit weights.
MIN_WIDE_N = 4096
SHORT_WIDE_TILE = {"BLOCK_M": 64, "BLOCK_N": 128, "BLOCK_K": 64, "num_warps": 4, "num_stages": 4}
TALL_WIDE_TILE = {"BLOCK_M": 128, "BLOCK_N": 256, "BLOCK_K": 64, "num_warps": 8, "num_stages": 4}


@triton.jit
def _prefetch_to_l2(ptr, num_values):
    """Start loading contiguous values into L2, without waiting for them."""
    LINES: tl.constexpr = 256
    VALUES_PER_LINE: tl.constexpr = 8 * CACHE_LINE_BYTES // ptr.dtype.element_ty.primitive_bitwidth
    for start in range(0, num_values, LINES * VALUES_PER_LINE):
        offsets = tl.minimum(start + tl.arange(0, LINES) * VALUES_PER_LINE, num_values - 1)
        prefetch_lines(ptr + offsets)


@triton.jit(do_not_specialize=["num_tokens"])
def _logits_kernel(
    x_ptr,  # [T, K], in 16 bits
    weight_ptr,  # [N, K], in x's dtype or in fp32
    bias_ptr,  # [N], or None
    out_ptr,  # [T, N]
    num_tokens,
    N,
    K,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PREFETCH: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Compute `x @ weight.T + bias`. An fp32 weight is split into three 16-bit terms, whose products with x are exact.

    Grid: (token blocks, N blocks). One program computes BLOCK_M tokens by BLOCK_N columns.
    PDL: waits before its first load. With PREFETCH, its part of the weight is on its way to L2 by then.
    """
    dtype: tl.constexpr = x_ptr.dtype.element_ty
    first_column = tl.program_id(1) * BLOCK_N
    weight_ptr += first_column.to(tl.int64) * K
    if PREFETCH:
        _prefetch_to_l2(weight_ptr, tl.minimum(BLOCK_N, N - first_column) * K)
    gdc_wait_and_launch_dependents(USE_PDL)
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    lanes = tl.arange(0, BLOCK_N)[None, :]
    columns = first_column + lanes
    token_mask = (tokens < num_tokens)[:, None]
    column_mask = columns < N
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    middle_acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    low_acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    tl.assume(K > 0)  # If the loop might not run, ptxas makes each MMA wait for the one before.
    for k_start in range(0, K, BLOCK_K):
        offs_k = k_start + tl.arange(0, BLOCK_K)
        x = tl.load(x_ptr + tokens[:, None] * K + offs_k[None, :], token_mask & (offs_k < K)[None, :], other=0.0)
        weight = tl.load(weight_ptr + lanes * K + offs_k[:, None], column_mask & (offs_k < K)[:, None], other=0.0)
        high = weight.to(dtype)
        acc = tl.dot(x, high, acc)
        if weight.dtype == tl.float32:
            rest = weight - high.to(tl.float32)
            middle = rest.to(dtype)
            middle_acc = tl.dot(x, middle, middle_acc)
            low_acc = tl.dot(x, (rest - middle.to(tl.float32)).to(dtype), low_acc)
    if weight_ptr.dtype.element_ty == tl.float32:
        acc += middle_acc + low_acc
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + columns, column_mask, other=0.0).to(tl.float32)
    tl.store(out_ptr + tokens[:, None] * N + columns, acc, token_mask & column_mask)


def _tile(num_tokens: int, weight: Tensor, device_info: DeviceInfo) -> dict[str, int]:
    if len(weight) >= MIN_WIDE_N and weight.itemsize == 2 and device_info.hopper:
        return SHORT_WIDE_TILE if num_tokens <= SHORT_WIDE_TILE["BLOCK_M"] else TALL_WIDE_TILE
    return SMALL_TILE if num_tokens <= MAX_TOKENS_FOR_SMALL_TILES else LARGE_TILE


class _Logits(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, device_info: DeviceInfo
    ) -> Tensor:
        num_tokens, k = x.shape
        n = len(weight)
        out = x.new_empty(num_tokens, n, dtype=dtype)
        tile = _tile(num_tokens, weight, device_info)
        launch(_logits_kernel, cdiv(num_tokens, tile["BLOCK_M"]), cdiv(n, tile["BLOCK_N"]))(
            x_ptr=x,
            weight_ptr=weight,
            bias_ptr=bias,
            out_ptr=out,
            num_tokens=num_tokens,
            N=n,
            K=k,
            PREFETCH=device_info.hopper and tile is SMALL_TILE,
            **tile,
            **pdl_options(device_info.hopper),
        )
        ctx.save_for_backward(weight)
        ctx.dtype = x.dtype
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (weight,) = ctx.saved_tensors
        return grad_output.to(ctx.dtype) @ weight.to(ctx.dtype), None, None, None, None


def logits(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, device_info: DeviceInfo) -> Tensor:
    """Return `x @ weight.T + bias` in `dtype`, for 16-bit `x` [T, K] and a `weight` [N, K] of x's dtype or fp32.

    The gradient reaches only `x`.
    """
    assert x.itemsize == 2 and weight.dtype in (x.dtype, torch.float32)
    return _Logits.apply(x.contiguous(), weight.contiguous(), bias, dtype, device_info)
