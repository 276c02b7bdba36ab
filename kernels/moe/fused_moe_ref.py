"""The MoE op in plain PyTorch: the reference for `fused_moe.py`, and the CPU path."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ..linear_ref import expert_linear
from ..operands import Projection


def fused_moe(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    up: Projection,
    down: Projection,
    activation: Callable[[Tensor], Tensor],
    fp8_activations: bool = False,
    post_expert: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> Tensor:
    """Compute what the kernels' `fused_moe` does, for any activation.

    `post_expert(outputs, expert_ids)` is applied to the experts' outputs before the weighted sum.
    """
    num_experts = up.weight.shape[0]
    top_k = topk_ids.shape[1]
    sorted_experts, sorted_ids = topk_ids.flatten().sort(stable=True)
    counts = torch.bincount(sorted_experts, minlength=num_experts).tolist()[:num_experts]
    sorted_ids = sorted_ids[: sum(counts)]  # Skipped pairs sort last.
    # With no rows at all, one expert still runs, so that the adapters get a gradient of zeros.
    active_experts = [expert for expert, count in enumerate(counts) if count] or [0]
    sizes = [counts[expert] for expert in active_experts]
    tokens_by_expert = (sorted_ids // top_k).split(sizes)
    weights_by_expert = topk_weights.flatten()[sorted_ids, None].split(sizes)
    inputs_by_expert: Iterable[Tensor]
    if x.requires_grad and torch.is_grad_enabled():
        # A gather for each expert would build a gradient of all of x for each.
        inputs_by_expert = x.repeat_interleave(top_k, 0).index_select(0, sorted_ids).split(sizes)
    else:
        inputs_by_expert = (x.index_select(0, tokens) for tokens in tokens_by_expert)

    apply_up = expert_linear(up, fp8_activations)
    apply_down = expert_linear(down, fp8_activations)
    out = x.new_zeros(len(x), down.weight.shape[1], dtype=torch.promote_types(x.dtype, torch.float32))
    # One expert from end to end, so that its rows stay in the processor's cache.
    groups = zip(active_experts, inputs_by_expert, tokens_by_expert, weights_by_expert, strict=True)
    for expert, inputs, tokens, routing_weights in groups:
        outputs = apply_down(activation(apply_up(inputs, expert)), expert)
        if post_expert:
            outputs = post_expert(outputs, torch.full_like(tokens, expert))
        out.index_add_(0, tokens, outputs * routing_weights.to(out.dtype))
    return out.to(x.dtype)
