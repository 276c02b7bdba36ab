"""The ops of a decode step that make or take a `PendingSum`. The device must run the kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..kernels.operands import Activation, Projection
from ..kernels.pending_sum import PendingSum
from ..kernels.rms_norm_ref import Norm
from ..kernels.rope_ref import Rotary
from ..log import log_once
from . import ops


def skinny_linear(x: Tensor, projections: Sequence[Projection]) -> PendingSum | None:
    """Project `x` [T, K] by all of these in one launch, side by side. None if the other GEMMs suit them better."""
    from ..kernels.gemm import skinny

    if not skinny.is_skinny(x, projections):
        return None
    if obstacle := skinny.obstacle(projections):
        log_once(f"Decode launches some projections one by one, which is slower, because {obstacle}.")
        return None
    with torch.accelerator.device_index(x.device.index):
        return skinny.skinny_gemm(x.contiguous(), projections, ops.kernel_device_info(x.device))


def router_logits(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """Return `x @ weight.T + bias` in `dtype`, or None if the other GEMMs suit them better."""
    from ..kernels.gemm import skinny

    if not skinny.supports_router(x, weight, ops.kernel_device_info(x.device)):
        return None
    from ..kernels.gemm.hopper.skinny_mma import router_gemm

    with torch.accelerator.device_index(x.device.index):
        return router_gemm(x.contiguous(), weight, bias, dtype)


def finished(output: Tensor | PendingSum) -> Tensor:
    """Return a tensor as it is, and a pending sum as [T, N]."""
    if not isinstance(output, PendingSum):
        return output
    from ..kernels.finish_sum import finish_sum

    device = output.partials.device
    with torch.accelerator.device_index(device.index):
        return finish_sum(output, ops.kernel_device_info(device))


def activate(preact: PendingSum, activation: Activation) -> Tensor:
    """Apply an MLP's activation to its first projection."""
    from ..kernels.moe.act_and_mul import activate_pending

    device = preact.partials.device
    with torch.accelerator.device_index(device.index):
        return activate_pending(preact, activation, ops.kernel_device_info(device))


def rope(
    projected: PendingSum, widths: list[int], head_dim: int, rotary: Rotary, norms: Sequence[Norm | None]
) -> tuple[Tensor, ...]:
    """Return the query, key and value from their merged projection, after their norms and RoPE."""
    from ..kernels.rope import rope_pending

    device = projected.partials.device
    with torch.accelerator.device_index(device.index):
        return rope_pending(projected, widths, head_dim, rotary, norms, ops.kernel_device_info(device))


def moe(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    up: Projection,
    down: Projection,
    activation: Activation,
    fp8_activations: bool,
    batch_invariant: bool,
    padding_mask: Tensor | None,
) -> PendingSum:
    """Apply the routed experts to `x` [T, hidden]. `kernels/moe/decode_moe.py` describes the op."""
    from ..kernels.moe.decode_moe import decode_moe

    with torch.accelerator.device_index(x.device.index):
        operands = x, topk_ids, topk_weights, up, down, activation
        gemm = ops.moe_dispatcher(*operands, fp8_activations, batch_invariant, padding_mask)
        up, down = (each.with_contiguous_lora(x.dtype) for each in (up, down))
        return decode_moe(x, topk_ids, topk_weights, up, down, activation, gemm, padding_mask)
