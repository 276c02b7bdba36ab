"""RMSNorm and fused add + RMSNorm, without gradients. `torch.rms_norm` is the reference.

They are for decode, where launching with PDL saves half the time.
"""

import triton
import triton.language as tl
from torch import Tensor

from .int_math import next_power_of_2
from .launch import gdc_wait_and_launch_dependents, launch, pdl_options
from .operands import DeviceInfo


@triton.jit
def _rms_norm_kernel(
    x_ptr,  # [T, N]
    residual_ptr,  # [T, N], or None
    sum_ptr,  # Output with a residual, [T, N]
    weight_ptr,  # [N]
    out_ptr,  # [T, N]
    N,
    eps,
    BLOCK_N: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Normalize `x`, or `x + residual`.

    Grid: (T,). One program handles one token, in one block. PDL: waits before its first load.
    """
    columns = tl.arange(0, BLOCK_N)
    offsets = tl.program_id(0).to(tl.int64) * N + columns
    mask = columns < N
    gdc_wait_and_launch_dependents(USE_PDL)
    x = tl.load(x_ptr + offsets, mask, other=0.0).to(tl.float32)
    weight = tl.load(weight_ptr + columns, mask)
    if residual_ptr is not None:
        # The sum is rounded before the norm, as it is in training, where these are two ops.
        rounded_sum = (x + tl.load(residual_ptr + offsets, mask, other=0.0).to(tl.float32)).to(sum_ptr.dtype.element_ty)
        tl.store(sum_ptr + offsets, rounded_sum, mask)
        x = rounded_sum.to(tl.float32)
    tl.store(out_ptr + offsets, x * tl.rsqrt(tl.sum(x * x) / N + eps) * weight.to(tl.float32), mask)


def _launch_rms_norm(
    x: Tensor, residual: Tensor | None, sum_out: Tensor | None, weight: Tensor, eps: float, device_info: DeviceInfo
) -> Tensor:
    n = weight.shape[0]
    out = x.new_empty(x.shape)
    launch(_rms_norm_kernel, x.numel() // n)(
        x_ptr=x.contiguous(),
        residual_ptr=residual,
        sum_ptr=sum_out,
        weight_ptr=weight,
        out_ptr=out,
        N=n,
        eps=eps,
        BLOCK_N=next_power_of_2(n),
        num_warps=8,
        **pdl_options(device_info.hopper),
    )
    return out


def rms_norm(x: Tensor, weight: Tensor, eps: float, device_info: DeviceInfo) -> Tensor:
    """Normalize `x` over its last dimension."""
    return _launch_rms_norm(x, None, None, weight, eps, device_info)


def fused_add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, device_info: DeviceInfo
) -> tuple[Tensor, Tensor]:
    """Return `x + residual` and its norm, as new tensors."""
    sum_out = x.new_empty(x.shape)
    return sum_out, _launch_rms_norm(x, residual.contiguous(), sum_out, weight, eps, device_info)
