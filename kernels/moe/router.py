"""A router's work after its GEMM: top-k alone, or softmax and top-k in one kernel with a backward pass.

The references are `torch.topk`, which takes two kernels and several times as long on such short rows, and the model's
own router.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..int_math import next_power_of_2
from ..launch import launch


@triton.jit
def _topk_positions(scores, num_experts, TOP_K: tl.constexpr):
    """Return each score's position among the TOP_K largest, or TOP_K for the rest. Of equal scores the first wins."""
    BLOCK_E: tl.constexpr = scores.shape[0]
    REMOVED: tl.constexpr = -(2**31)
    experts = tl.arange(0, BLOCK_E)
    # Compare integers that are in the order of the floats, so that even NaN leaves TOP_K distinct ids. Flipping the
    # magnitude bits of negative floats gives that order.
    bits = scores.to(tl.float32).to(tl.int32, bitcast=True)
    sort_keys = tl.where(experts < num_experts, tl.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), REMOVED + 1), REMOVED)
    positions = tl.full((BLOCK_E,), TOP_K, tl.int32)
    for position in tl.static_range(TOP_K):
        is_largest = experts == tl.min(tl.where(sort_keys == tl.max(sort_keys), experts, BLOCK_E))
        sort_keys = tl.where(is_largest, REMOVED, sort_keys)
        positions = tl.where(is_largest, position, positions)
    return positions


@triton.jit
def _topk_kernel(
    scores_ptr,  # [T, E]
    values_ptr,  # Output, [T, TOP_K]
    ids_ptr,  # Output, [T, TOP_K]
    num_experts,
    TOP_K: tl.constexpr,
    BLOCK_E: tl.constexpr,
):
    """Find the largest scores.

    Grid: (T,). One program handles one token. No PDL.
    """
    token = tl.program_id(0).to(tl.int64)
    experts = tl.arange(0, BLOCK_E)
    scores = tl.load(scores_ptr + token * num_experts + experts, experts < num_experts, other=0.0)
    positions = _topk_positions(scores, num_experts, TOP_K)
    tl.store(values_ptr + token * TOP_K + positions, scores, positions < TOP_K)
    tl.store(ids_ptr + token * TOP_K + positions, experts, positions < TOP_K)


def topk(scores: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    """Return the `top_k` largest of each row of `scores` [T, E], largest first, and their indices."""
    num_tokens, num_experts = scores.shape
    values = scores.new_empty(num_tokens, top_k)
    ids = scores.new_empty(num_tokens, top_k, dtype=torch.int64)
    launch(_topk_kernel, num_tokens)(
        scores_ptr=scores.contiguous(),
        values_ptr=values,
        ids_ptr=ids,
        num_experts=num_experts,
        TOP_K=top_k,
        BLOCK_E=next_power_of_2(num_experts),
        num_warps=1,
    )
    return values, ids


@triton.jit
def _topk_softmax_kernel(
    logits_ptr,  # [T, E]
    forced_ids_ptr,  # [T, TOP_K] for routing replay, or None. Negative where the router decides.
    preferred_ids_ptr,  # Output with forced ids, [T, TOP_K]: the router's own choice.
    topk_ids_ptr,  # [T, TOP_K]: an output in forward, and an input in backward.
    topk_weights_ptr,  # Output in forward, [T, TOP_K]
    grad_topk_weights_ptr,  # Input in backward, [T, TOP_K]. None selects forward.
    grad_logits_ptr,  # Output in backward, [T, E]
    num_experts,
    stride_forced_ids,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_TOP_K: tl.constexpr,
):
    """Compute the routing weights and ids, or the logits' gradient, for which it computes the weights again.

    Grid: (T,). One program handles one token. No PDL.
    """
    FORWARD: tl.constexpr = grad_topk_weights_ptr is None
    token = tl.program_id(0).to(tl.int64)
    experts = tl.arange(0, BLOCK_E)
    choices = tl.arange(0, BLOCK_TOP_K)
    pairs = token * TOP_K + choices
    logits = tl.load(logits_ptr + token * num_experts + experts, experts < num_experts, other=-float("inf"))
    logits = logits.to(tl.float32)
    probs = tl.exp(logits - tl.max(logits))
    probs /= tl.sum(probs)
    if FORWARD:
        positions = _topk_positions(logits, num_experts, TOP_K)
        ids = tl.sum(tl.where(positions[None, :] == choices[:, None], experts[None, :], 0), 1)
        if forced_ids_ptr is not None:
            tl.store(preferred_ids_ptr + pairs, ids, choices < TOP_K)
            forced_ids = tl.load(forced_ids_ptr + token * stride_forced_ids + choices, choices < TOP_K, other=-1)
            forced_ids = forced_ids.to(tl.int32)
            ids = tl.where(forced_ids < 0, ids, forced_ids)
        tl.store(topk_ids_ptr + pairs, ids, choices < TOP_K)
    else:
        ids = tl.load(topk_ids_ptr + pairs, choices < TOP_K, other=0).to(tl.int32)
    one_hot = (ids[:, None] == experts[None, :]) & (choices < TOP_K)[:, None]
    weights = tl.sum(tl.where(one_hot, probs[None, :], 0.0), 1)
    if RENORMALIZE:
        # This is a softmax over the chosen experts alone, so with these `probs` the gradient below holds for it too.
        weight_sum = tl.sum(weights)
        weights = weights / weight_sum
        probs = tl.max(one_hot.to(tl.float32), 0) * probs / weight_sum
    if FORWARD:
        tl.store(topk_weights_ptr + pairs, weights, choices < TOP_K)
    else:
        grad_weights = tl.load(grad_topk_weights_ptr + pairs, choices < TOP_K, other=0.0).to(tl.float32)
        grad_probs = tl.sum(tl.where(one_hot, grad_weights[:, None], 0.0), 0)
        grad_logits_ptrs = grad_logits_ptr + token * num_experts + experts
        tl.store(grad_logits_ptrs, probs * (grad_probs - tl.sum(grad_weights * weights)), experts < num_experts)


def _launch_topk_softmax(
    logits: Tensor,
    topk_ids: Tensor,
    renormalize: bool,
    *,
    topk_weights: Tensor | None = None,
    forced_ids: Tensor | None = None,
    preferred_ids: Tensor | None = None,
    grad_topk_weights: Tensor | None = None,
    grad_logits: Tensor | None = None,
) -> None:
    num_tokens, num_experts = logits.shape
    top_k = topk_ids.shape[1]
    launch(_topk_softmax_kernel, num_tokens)(
        logits_ptr=logits,
        forced_ids_ptr=forced_ids,
        preferred_ids_ptr=preferred_ids,
        topk_ids_ptr=topk_ids,
        topk_weights_ptr=topk_weights,
        grad_topk_weights_ptr=grad_topk_weights,
        grad_logits_ptr=grad_logits,
        num_experts=num_experts,
        stride_forced_ids=0 if forced_ids is None else forced_ids.stride(0),
        TOP_K=top_k,
        RENORMALIZE=renormalize,
        BLOCK_E=next_power_of_2(num_experts),
        BLOCK_TOP_K=next_power_of_2(top_k),
        num_warps=1,
    )


class _TopKSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, top_k: int, renormalize: bool, dtype: torch.dtype, forced_ids: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        topk_weights = logits.new_empty(len(logits), top_k, dtype=dtype)
        topk_ids = logits.new_empty(len(logits), top_k, dtype=torch.int64)
        preferred_ids = None if forced_ids is None else torch.empty_like(topk_ids)
        _launch_topk_softmax(
            logits, topk_ids, renormalize, topk_weights=topk_weights, forced_ids=forced_ids, preferred_ids=preferred_ids
        )
        ctx.save_for_backward(logits, topk_ids)
        ctx.set_materialize_grads(False)
        ctx.renormalize = renormalize
        return topk_weights, topk_ids, preferred_ids

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_topk_weights: Tensor, *_: None) -> tuple[Tensor | None, ...]:
        logits, topk_ids = ctx.saved_tensors
        grad_logits = torch.empty_like(logits)
        _launch_topk_softmax(
            logits, topk_ids, ctx.renormalize, grad_topk_weights=grad_topk_weights.contiguous(), grad_logits=grad_logits
        )
        return grad_logits, None, None, None, None


def topk_softmax(
    logits: Tensor, top_k: int, renormalize: bool, dtype: torch.dtype, forced_ids: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Route `logits` [T, E]. Return the chosen experts' weights in `dtype`, their ids, and the router's own choice.

    `forced_ids` [T, top_k] replays a routing. Its rows are contiguous, and it is negative where the router decides.
    """
    topk_weights, topk_ids, preferred_ids = _TopKSoftmax.apply(
        logits.contiguous(), top_k, renormalize, dtype, forced_ids
    )
    return topk_weights, topk_ids, topk_ids if preferred_ids is None else preferred_ids
