"""The ops of routers. Except for `topk`, the device must run the kernels: their reference is the model's router."""

import torch
from torch import Tensor

from ..kernels.operands import RouterOutput, RoutingRule, needs_grad
from . import ops

# With so few tokens, our kernel has too few programs to hide the work of splitting an fp32 weight.
MAX_TOKENS_FOR_TORCH_FP32 = 64


def topk(scores: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    """Return `scores.topk(top_k)` for [T, E], without gradients."""
    if not ops.uses_triton(scores.device):
        return scores.detach().topk(top_k)
    from ..kernels.moe import router

    with torch.accelerator.device_index(scores.device.index):
        return router.topk(scores, top_k)


def logits(x: Tensor, weight: Tensor, bias: Tensor | None, batch_invariant: bool) -> Tensor:
    """Return `linear(x, weight, bias)`."""
    if not batch_invariant:
        return torch.nn.functional.linear(x, weight, bias)
    return ops.logits(x, weight, bias, x.dtype)


def fp32_logits(x: Tensor, weight: Tensor, batch_invariant: bool) -> Tensor:
    """Return `x @ weight.T` in fp32. Autocast does not lower that, so that rollouts and the update agree."""
    splits_weight = batch_invariant or len(x) > MAX_TOKENS_FOR_TORCH_FP32
    suits_kernel = weight.dtype == x.dtype or (weight.dtype == torch.float32 and splits_weight)
    if needs_grad(weight) or x.itemsize != 2 or not suits_kernel:
        with torch.autocast(x.device.type, enabled=False):
            return torch.nn.functional.linear(x.float(), weight.float())
    return ops.logits(x, weight, None, torch.float32)


def route(
    logits: Tensor,
    rule: RoutingRule,
    dtype: torch.dtype,
    forced_ids: Tensor | None,
    choice_bias: Tensor | None = None,
    expert_scale: Tensor | None = None,
) -> RouterOutput:
    """Choose each token's experts from `logits` [T, E], and weight them. `kernels/moe/router.py` describes the op."""
    from ..kernels.moe import router

    with torch.accelerator.device_index(logits.device.index):
        return router.route(
            logits, rule, dtype, forced_ids, choice_bias, expert_scale, ops.kernel_device_info(logits.device)
        )
