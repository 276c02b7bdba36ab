"""A softmax router after its matmul, in one kernel, and its gradient. The family's own router is the twin."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from .top_k_triton import ranks


@triton.jit
def _route(
    logits, forced, preferred, chosen, weights, grad_weights, grad_logits, experts, forced_stride,
    K: tl.constexpr, NORMALISE: tl.constexpr, BLOCK: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """One program takes one token. Given the weights' gradient, it reads `chosen` and writes the logits' gradient."""
    token, lane, slot = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK), tl.arange(0, BLOCK_K)
    at = token * K + slot
    row = tl.load(logits + token * experts + lane, lane < experts, other=-float("inf")).to(tl.float32)
    shares = tl.exp(row - tl.max(row))
    shares /= tl.sum(shares)
    if grad_weights is None:
        ids = tl.sum(tl.where(ranks(row, experts, K)[None, :] == slot[:, None], lane[None, :], 0), 1)
        if forced is not None:
            tl.store(preferred + at, ids, slot < K)
            given = tl.load(forced + token * forced_stride + slot, slot < K, other=-1).to(tl.int32)
            ids = tl.where(given < 0, ids, given)
        tl.store(chosen + at, ids, slot < K)
    else:
        ids = tl.load(chosen + at, slot < K, other=0).to(tl.int32)
    taken = (ids[:, None] == lane[None, :]) & (slot < K)[:, None]
    values = tl.sum(tl.where(taken, shares[None, :], 0.0), 1)
    if NORMALISE:
        total = tl.sum(values)
        values, shares = values / total, tl.max(taken.to(tl.float32), 0) * shares / total
    if grad_weights is None:
        tl.store(weights + at, values, slot < K)
    else:
        pull = tl.load(grad_weights + at, slot < K, other=0.0).to(tl.float32)
        by_expert = tl.sum(tl.where(taken, pull[:, None], 0.0), 0)
        tl.store(grad_logits + token * experts + lane, shares * (by_expert - tl.sum(pull * values)), lane < experts)


def _launch(logits: Tensor, k: int, normalise: bool, forced: Tensor | None, *tensors: Tensor | None) -> None:
    tokens, experts = logits.shape
    _route[(tokens,)](
        logits, forced, *tensors, experts, 0 if forced is None else forced.stride(0), k, normalise,
        triton.next_power_of_2(experts), triton.next_power_of_2(k), num_warps=1,
    )  # fmt: skip


class _Route(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, k: int, normalise: bool, dtype: torch.dtype, forced: Tensor | None) -> Any:
        weights, chosen = (logits.new_empty(len(logits), k, dtype=each) for each in (dtype, torch.int64))
        preferred = None if forced is None else torch.empty_like(chosen)
        _launch(logits, k, normalise, forced, preferred, chosen, weights, None, None)
        ctx.save_for_backward(logits, chosen)
        ctx.set_materialize_grads(False)
        ctx.normalise = normalise
        return weights, chosen, preferred

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, *_: Any) -> Any:
        logits, chosen = ctx.saved_tensors
        result = torch.empty_like(logits)
        _launch(logits, chosen.shape[1], ctx.normalise, None, None, chosen, None, grad.contiguous(), result)
        return result, None, None, None, None


def route(
    logits: Tensor, k: int, normalise: bool, dtype: torch.dtype, forced: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """For [tokens, experts]: the weights and ids of the chosen experts, and the ids that the router prefers.

    `forced` [tokens, k] has contiguous rows, and is negative where the router decides.
    """
    weights, chosen, preferred = _Route.apply(logits.contiguous(), k, normalise, dtype, forced)
    return weights, chosen, chosen if preferred is None else preferred
