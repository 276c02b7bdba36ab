"""The skinny GEMM, for decode: one launch projects a few rows by several weights, with their adapters and biases.

K is split to fill the GPU, and the result is each split's partial sum, which the next kernel adds as it loads them.
LoRA is linear, so a program expands the shrink of its own split, and needs nothing from another.

There are three kernels, and the sizes alone choose among them.

skinny_mma       Hopper: up to 8 rows, the experts of the fewest tokens, and routers
skinny_wgmma     Hopper: more rows
skinny_portable  the rest
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..operands import DeviceInfo, Projection, Weight
from ..pending_sum import PendingSum
from .hopper.support import FORMATS, has_aligned_sizes, has_hopper_layout
from .skinny_common import scale_block
from .skinny_limits import MAX_EXPERT_TOKENS, MAX_RANK, MAX_REGISTER_ROWS, MAX_ROWS
from .skinny_portable import portable_gemm

MAX_TOP_K = 32
K_MULTIPLE = 32
# Up to here, a router's program holds 16 whole rows of the weight in its registers.
MAX_ROUTER_K = 4096


def _layout_obstacle(projection: Projection) -> str | None:
    tensors = [*projection.weight.tensors().values(), *projection.lora_tensors(), projection.bias]
    if not all(each is None or each.is_contiguous() for each in tensors):
        return "their weights are not contiguous"
    if projection.lora_rank > MAX_RANK:
        return f"their LoRA rank is over {MAX_RANK}"
    return None


def obstacle(projections: Sequence[Projection]) -> str | None:
    """Return why one launch cannot run these dense projections, or None."""
    kinds = {(weight.format, scale_block(weight), weight.parts, bias is None) for weight, _, bias in projections}
    if len(kinds) > 1:
        return "they differ in their weight format or in having a bias"
    return next(filter(None, map(_layout_obstacle, projections)), None)


def _suits_hopper(x: Tensor, projections: Sequence[Projection], device_info: DeviceInfo) -> bool:
    has_formats = all(each.weight.format in FORMATS for each in projections)
    return device_info.hopper and x.dtype == torch.bfloat16 and has_formats


def _suits_register_kernel(x: Tensor, projections: Sequence[Projection], device_info: DeviceInfo) -> bool:
    """Return whether `skinny_mma` can run them. Each of a warp's slices and tiles must have one scale a row."""

    def suits(weight: Weight) -> bool:
        _, n, k = weight.shape
        has_whole_slices = weight.format != "fp8" or scale_block(weight)[1] % 64 == 0
        return k % K_MULTIPLE == 0 and has_whole_slices and (weight.parts == 1 or n % (weight.parts * 64) == 0)

    return _suits_hopper(x, projections, device_info) and all(suits(each.weight) for each in projections)


def is_skinny(x: Tensor, projections: Sequence[Projection]) -> bool:
    """Return whether this GEMM is the quickest for dense projections of `x` [M, K]."""
    has_dtype = all(lora is None or lora.a.dtype == x.dtype for _, lora, _ in projections)
    return has_dtype and len(x) <= MAX_ROWS


def _suits_wgmma_kernel(x: Tensor, projections: Sequence[Projection], device_info: DeviceInfo) -> bool:
    def suits(weight: Weight) -> bool:
        return has_hopper_layout(weight) and has_aligned_sizes(weight.shape, weight.format, weight.parts, None)

    return _suits_hopper(x, projections, device_info) and all(suits(each.weight) for each in projections)


def skinny_gemm(x: Tensor, projections: Sequence[Projection], device_info: DeviceInfo) -> PendingSum:
    """Return the projections of contiguous `x` [M, K], side by side. No kernel in flight may write their operands."""
    if len(x) <= MAX_REGISTER_ROWS and _suits_register_kernel(x, projections, device_info):
        from .hopper.skinny_mma import register_gemm

        return PendingSum(register_gemm(x, projections), x.dtype)
    if _suits_wgmma_kernel(x, projections, device_info):
        from .hopper.skinny_wgmma import wgmma_gemm

        return PendingSum(wgmma_gemm(x, projections, device_info), x.dtype)
    return PendingSum(portable_gemm(x, projections, device_info), x.dtype)


def supports_router(x: Tensor, weight: Tensor, device_info: DeviceInfo) -> bool:
    """Return whether `skinny_mma.router_gemm` can compute these logits."""
    is_small = len(x) <= MAX_ROWS and x.shape[1] <= MAX_ROUTER_K
    has_layout = weight.dtype == x.dtype and weight.is_contiguous()
    return is_small and has_layout and _suits_register_kernel(x, [Projection(Weight(weight[None]))], device_info)


def supports_experts(x: Tensor, topk_ids: Tensor, projections: Sequence[Projection], device_info: DeviceInfo) -> bool:
    """Return whether `skinny_expert_gemm` can run these projections, and is quicker than sorting the tokens."""
    is_small = len(x) <= MAX_EXPERT_TOKENS and topk_ids.shape[1] <= MAX_TOP_K
    has_layout = not any(map(_layout_obstacle, projections))
    return is_small and has_layout and _suits_register_kernel(x, projections, device_info)


def skinny_expert_gemm(x: Tensor, topk_ids: Tensor, projection: Projection, gather: bool) -> PendingSum:
    """Return a row for each token-expert pair. So has `x`, or with `gather` a row for each token.

    Without `gather`, the ids are read before the PDL wait, so this must come after a launch with it.
    """
    from .hopper.skinny_mma import register_gemm

    return PendingSum(register_gemm(x, [projection], topk_ids, gather), x.dtype)
