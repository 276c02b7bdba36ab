"""QK-norm and rotary position embedding (RoPE) in one kernel, with a backward pass. `rope_ref.py` is the reference."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from .int_math import cdiv, next_power_of_2
from .launch import gdc_wait_and_launch_dependents, launch, pdl_options
from .operands import DeviceInfo
from .rope_ref import QKNorm

BLOCK_HEADS = tl.constexpr(8)


@triton.jit
def _load_halves(ptrs, mask, HALF_DIM: tl.constexpr):
    """Load the first and the second half of each head, in fp32."""
    return tl.load(ptrs, mask, other=0.0).to(tl.float32), tl.load(ptrs + HALF_DIM, mask, other=0.0).to(tl.float32)


@triton.jit
def _rope_heads(
    x_ptr,
    grad_output_ptr,
    out_ptr,
    weight_ptr,
    cos_ptr,
    sin_ptr,
    head_block,
    eps,
    NUM_HEADS: tl.constexpr,
    HALF_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Run the forward or backward pass on one block of this program's query heads or key heads."""
    token = tl.program_id(0).to(tl.int64)
    heads = head_block * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    dims = tl.arange(0, BLOCK_D)[None, :]
    offsets = (token * NUM_HEADS + heads) * 2 * HALF_DIM + dims
    mask = (heads < NUM_HEADS) & (dims < HALF_DIM)
    cos1, cos2 = _load_halves(cos_ptr + token * 2 * HALF_DIM + dims, dims < HALF_DIM, HALF_DIM)
    sin1, sin2 = _load_halves(sin_ptr + token * 2 * HALF_DIM + dims, dims < HALF_DIM, HALF_DIM)
    if x_ptr is not None:
        x1, x2 = _load_halves(x_ptr + offsets, mask, HALF_DIM)
    if weight_ptr is not None:
        weight1, weight2 = _load_halves(weight_ptr + dims, dims < HALF_DIM, HALF_DIM)
        inv_rms = tl.rsqrt(tl.sum(x1 * x1 + x2 * x2, 1, keep_dims=True) / (2 * HALF_DIM) + eps)
        x1 *= inv_rms
        x2 *= inv_rms
    if grad_output_ptr is None:
        if weight_ptr is not None:
            x1 *= weight1
            x2 *= weight2
        y1 = x1 * cos1 - x2 * sin1
        y2 = x2 * cos2 + x1 * sin2
    else:
        grad1, grad2 = _load_halves(grad_output_ptr + offsets, mask, HALF_DIM)
        y1 = grad1 * cos1 + grad2 * sin2
        y2 = grad2 * cos2 - grad1 * sin1
        if weight_ptr is not None:
            # RMSNorm's backward pass removes the gradient's component along the normalized input.
            y1 *= weight1
            y2 *= weight2
            along_x = tl.sum(y1 * x1 + y2 * x2, 1, keep_dims=True) / (2 * HALF_DIM)
            y1 = (y1 - x1 * along_x) * inv_rms
            y2 = (y2 - x2 * along_x) * inv_rms
    tl.store(out_ptr + offsets, y1, mask)
    tl.store(out_ptr + offsets + HALF_DIM, y2, mask)


@triton.jit
def _rope_kernel(
    query_ptr,  # [T, NUM_QUERY_HEADS, head_dim]. Backward needs it and the key only with a norm.
    key_ptr,  # [T, NUM_KEY_HEADS, head_dim]
    grad_query_ptr,  # The gradients of the two outputs. None selects forward.
    grad_key_ptr,
    query_out_ptr,  # The two outputs or, in backward, the gradients of the two inputs.
    key_out_ptr,
    query_weight_ptr,  # The two norms' weights, [head_dim], or None
    key_weight_ptr,
    cos_ptr,  # [T, head_dim]
    sin_ptr,  # [T, head_dim]
    eps,
    NUM_QUERY_HEADS: tl.constexpr,
    NUM_KEY_HEADS: tl.constexpr,
    HALF_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Apply QK-norm and RoPE, or their backward pass.

    Grid: (T, query head blocks + key head blocks). One program handles BLOCK_HEADS heads of one token.
    PDL: waits at the start.
    """
    gdc_wait_and_launch_dependents(USE_PDL)
    block = tl.program_id(1)
    num_query_blocks = tl.cdiv(NUM_QUERY_HEADS, BLOCK_HEADS)
    if block < num_query_blocks:
        _rope_heads(
            x_ptr=query_ptr,
            grad_output_ptr=grad_query_ptr,
            out_ptr=query_out_ptr,
            weight_ptr=query_weight_ptr,
            cos_ptr=cos_ptr,
            sin_ptr=sin_ptr,
            head_block=block,
            eps=eps,
            NUM_HEADS=NUM_QUERY_HEADS,
            HALF_DIM=HALF_DIM,
            BLOCK_D=BLOCK_D,
        )
    else:
        _rope_heads(
            x_ptr=key_ptr,
            grad_output_ptr=grad_key_ptr,
            out_ptr=key_out_ptr,
            weight_ptr=key_weight_ptr,
            cos_ptr=cos_ptr,
            sin_ptr=sin_ptr,
            head_block=block - num_query_blocks,
            eps=eps,
            NUM_HEADS=NUM_KEY_HEADS,
            HALF_DIM=HALF_DIM,
            BLOCK_D=BLOCK_D,
        )


def _launch_rope(
    query_out: Tensor,
    key_out: Tensor,
    cos: Tensor,
    sin: Tensor,
    qk_norm: QKNorm | None,
    device_info: DeviceInfo,
    *,
    query: Tensor | None,
    key: Tensor | None,
    grad_query: Tensor | None = None,
    grad_key: Tensor | None = None,
) -> None:
    num_tokens, num_query_heads, head_dim = query_out.shape
    num_key_heads = key_out.shape[1]
    query_weight, key_weight, eps = qk_norm or (None, None, 0.0)
    head_blocks = cdiv(num_query_heads, BLOCK_HEADS.value) + cdiv(num_key_heads, BLOCK_HEADS.value)
    launch(_rope_kernel, num_tokens, head_blocks)(
        query_ptr=query,
        key_ptr=key,
        grad_query_ptr=grad_query,
        grad_key_ptr=grad_key,
        query_out_ptr=query_out,
        key_out_ptr=key_out,
        query_weight_ptr=query_weight,
        key_weight_ptr=key_weight,
        cos_ptr=cos,
        sin_ptr=sin,
        eps=eps,
        NUM_QUERY_HEADS=num_query_heads,
        NUM_KEY_HEADS=num_key_heads,
        HALF_DIM=head_dim // 2,
        BLOCK_D=next_power_of_2(head_dim // 2),
        num_warps=2,
        **pdl_options(device_info.hopper),
    )


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, qk_norm: QKNorm | None, device_info: DeviceInfo
    ) -> tuple[Tensor, Tensor]:
        ctx.constants = cos, sin, qk_norm, device_info
        if qk_norm is not None:
            ctx.save_for_backward(query, key)
        query_out = torch.empty_like(query)
        key_out = torch.empty_like(key)
        _launch_rope(query_out, key_out, cos, sin, qk_norm, device_info, query=query, key=key)
        return query_out, key_out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_query: Tensor, grad_key: Tensor) -> tuple[Tensor | None, ...]:
        query, key = ctx.saved_tensors or (None, None)
        grad_query = grad_query.contiguous()
        grad_key = grad_key.contiguous()
        grad_inputs = torch.empty_like(grad_query), torch.empty_like(grad_key)
        _launch_rope(*grad_inputs, *ctx.constants, query=query, key=key, grad_query=grad_query, grad_key=grad_key)
        return *grad_inputs, None, None, None, None


def rope(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, qk_norm: QKNorm | None, device_info: DeviceInfo
) -> tuple[Tensor, Tensor]:
    """Apply the optional norm and then RoPE to [T, heads, head_dim]. Gradients reach `query` and `key`."""
    return _Rope.apply(query.contiguous(), key.contiguous(), cos.contiguous(), sin.contiguous(), qk_norm, device_info)
