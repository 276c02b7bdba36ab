"""RMSNorm with a backward pass, and fused add + RMSNorm for decode. `rms_norm_ref.py` is the reference."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from .finish_sum import load_pairs, load_token, sum_arguments
from .int_math import next_power_of_2
from .launch import gdc_launch_dependents, gdc_wait, gdc_wait_and_launch_dependents, launch, pdl_options
from .operands import DeviceInfo, needs_grad
from .pending_sum import PendingSum
from .rms_norm_ref import BlockOutput, Norm


@triton.jit
def load_norm_scale(weight_ptr, columns, mask, ZERO_CENTERED: tl.constexpr):
    """Return what a norm multiplies these columns by, in fp32."""
    scale = 1.0
    if weight_ptr is not None:
        scale = tl.load(weight_ptr + columns, mask, other=0.0).to(tl.float32)
        if ZERO_CENTERED:
            scale += 1.0
    return scale


@triton.jit
def _inv_rms(x, N, eps):
    return tl.rsqrt(tl.sum(x * x) / N + eps)


@triton.jit
def _rms_norm_kernel(
    x_ptr,  # [T, NUM_GROUPS, N]
    grad_output_ptr,  # Like x. None selects forward.
    weight_ptr,  # [NUM_GROUPS, N], or None
    out_ptr,  # The output or, in backward, the gradient of x.
    N,
    eps,
    NUM_GROUPS: tl.constexpr,
    ZERO_CENTERED: tl.constexpr,
    BLOCK_N: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Apply RMSNorm, or its backward pass.

    Grid: (T * NUM_GROUPS,). One program handles one group of one token, in one block. PDL: waits before its first load.
    """
    row = tl.program_id(0)
    columns = tl.arange(0, BLOCK_N)
    offsets = row.to(tl.int64) * N + columns
    mask = columns < N
    gdc_wait_and_launch_dependents(USE_PDL)
    x = tl.load(x_ptr + offsets, mask, other=0.0).to(tl.float32)
    scale = load_norm_scale(weight_ptr, row % NUM_GROUPS * N + columns, mask, ZERO_CENTERED)
    if grad_output_ptr is None:
        out = x * _inv_rms(x, N, eps) * scale
    else:
        # The gradient loses its component along the normalized input.
        grad = tl.load(grad_output_ptr + offsets, mask, other=0.0).to(tl.float32) * scale
        inv_rms = _inv_rms(x, N, eps)
        x *= inv_rms
        out = (grad - x * (tl.sum(grad * x) / N)) * inv_rms
    tl.store(out_ptr + offsets, out, mask)


@triton.jit
def _round(x, dtype: tl.constexpr):
    return x.to(dtype).to(tl.float32)


@triton.jit
def _add_rms_norm_kernel(
    residual_ptr,  # [T, N]
    partials_ptr,  # This and the next five are the block's output, as `finish_sum.py` takes it.
    topk_ids_ptr,
    topk_weights_ptr,
    pair_rows_ptr,
    num_experts,
    split_stride,
    branch_weight_ptr,  # [N]. This and the next four are the other parts of a `BlockOutput`, and may be None.
    other_branch_ptr,  # [T, N]
    post_weight_ptr,  # [N]
    sum_scale_ptr,  # [1]
    multiplier,
    weight_ptr,  # [N], or None
    sum_ptr,  # Output, [T, N]
    out_ptr,  # Output, [T, N]
    N,
    branch_eps,
    post_eps,
    eps,
    NUM_SPLITS: tl.constexpr,
    TOP_K: tl.constexpr,
    ZERO_CENTERED: tl.constexpr,
    BLOCK_N: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Add a block's output to the residual, and normalize the sum.

    Each step is rounded, as it is in training, where these are separate ops.
    Grid: (T,). One program handles one token, in one block.
    PDL: loads the norms' weights and the routing, and then waits. The experts' first GEMM has waited for the routing.
    """
    dtype: tl.constexpr = sum_ptr.dtype.element_ty
    gdc_launch_dependents(USE_PDL)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK_N)
    offsets = token * N + columns
    mask = columns < N
    scale = load_norm_scale(weight_ptr, columns, mask, ZERO_CENTERED)
    branch_scale = load_norm_scale(branch_weight_ptr, columns, mask, False)
    post_scale = load_norm_scale(post_weight_ptr, columns, mask, False)
    pairs = load_pairs(topk_ids_ptr, topk_weights_ptr, pair_rows_ptr, num_experts, token, TOP_K)
    gdc_wait(USE_PDL)
    residual = tl.load(residual_ptr + offsets, mask, other=0.0).to(tl.float32)
    x = load_token(partials_ptr, pairs, token, columns, N, split_stride, NUM_SPLITS, dtype)
    if branch_weight_ptr is not None:
        x = _round(x * _inv_rms(x, N, branch_eps) * branch_scale, dtype)
    if other_branch_ptr is not None:
        x = _round(x + tl.load(other_branch_ptr + offsets, mask, other=0.0).to(tl.float32), dtype)
    if post_weight_ptr is not None:
        x = _round(x * _inv_rms(x, N, post_eps) * post_scale, dtype)
    if multiplier is not None:
        x = _round(x * multiplier, dtype)
    x = _round(x + residual, dtype)
    if sum_scale_ptr is not None:
        x = _round(x * tl.load(sum_scale_ptr).to(tl.float32), dtype)
    tl.store(sum_ptr + offsets, x, mask)
    tl.store(out_ptr + offsets, x * _inv_rms(x, N, eps) * scale, mask)


def _row_options(n: int, device_info: DeviceInfo) -> dict[str, Any]:
    """Return what both kernels share, so that they sum a row in the same order."""
    block_n = next_power_of_2(n)
    return {"N": n, "BLOCK_N": block_n, "num_warps": min(8, max(1, block_n // 256)), **pdl_options(device_info.hopper)}


def _launch_rms_norm(x: Tensor, grad_output: Tensor | None, norm: Norm, device_info: DeviceInfo) -> Tensor:
    n = norm.group_size or x.shape[-1]
    out = x.new_empty(x.shape)
    launch(_rms_norm_kernel, x.numel() // n)(
        x_ptr=x,
        grad_output_ptr=grad_output,
        weight_ptr=norm.weight,
        out_ptr=out,
        eps=norm.eps,
        NUM_GROUPS=x.shape[-1] // n,
        ZERO_CENTERED=norm.zero_centered,
        **_row_options(n, device_info),
    )
    return out


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, norm: Norm, device_info: DeviceInfo) -> Tensor:
        ctx.save_for_backward(x)
        ctx.constants = norm, device_info
        return _launch_rms_norm(x, None, norm, device_info)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return _launch_rms_norm(ctx.saved_tensors[0], grad_output.contiguous(), *ctx.constants), None, None


def rms_norm(x: Tensor, norm: Norm, device_info: DeviceInfo) -> Tensor:
    """Normalize `x` over its last dimension. The gradient reaches `x`, and not the weight."""
    x = x.contiguous()
    return _RMSNorm.apply(x, norm, device_info) if needs_grad(x) else _launch_rms_norm(x, None, norm, device_info)


def fused_add_rms_norm(
    residual: Tensor, output: BlockOutput, norm: Norm, device_info: DeviceInfo
) -> tuple[Tensor, Tensor]:
    """Return the new residual and its `norm`, which has no groups, as new tensors and without gradients."""
    n = residual.shape[-1]
    branch_norm = output.branch_norm or Norm(None, 0.0)
    post_norm = output.post_norm or Norm(None, 0.0)
    x = output.x if isinstance(output.x, PendingSum) else PendingSum(output.x.contiguous()[None], output.x.dtype)
    total = residual.new_empty(residual.shape)
    out = residual.new_empty(residual.shape)
    options = _row_options(n, device_info)
    if device_info.hopper and len(x.partials) > 1 and not x.routing:
        options["num_warps"] *= 2  # For a skinny GEMM's many loads. Batch invariance has no such sum.
    launch(_add_rms_norm_kernel, residual.numel() // n)(
        residual_ptr=residual.contiguous(),
        **sum_arguments(x),
        branch_weight_ptr=branch_norm.weight,
        other_branch_ptr=None if output.other_branch is None else output.other_branch.contiguous(),
        post_weight_ptr=post_norm.weight,
        sum_scale_ptr=output.scale,
        multiplier=None if output.multiplier is None else float(output.multiplier),
        weight_ptr=norm.weight,
        sum_ptr=total,
        out_ptr=out,
        branch_eps=branch_norm.eps,
        post_eps=post_norm.eps,
        eps=norm.eps,
        ZERO_CENTERED=norm.zero_centered,
        **options,
        # Left to itself, ptxas saves registers by loading one row after another.
        **({"maxnreg": 128} if device_info.hopper and x.routing else {}),
    )
    return total, out
