"""The fused MoE op with LoRA, and its backward pass. `fused_moe_ref.py` is the reference.

The forward pass has two phases:

1. `_FusedMoE.forward`: `moe_permute`, the up GEMM with its activation, and the down projection's LoRA shrink. That is
   all that the backward pass needs.
2. `_finish_forward`: the down GEMM and `moe_sum`, which only the output needs.

An activation checkpoint stops recomputing once it has every saved tensor, so it usually skips the second phase.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..gemm.config import DOWN_GRAD, UP_GRAD
from ..gemm.dispatch import GemmDispatcher
from ..operands import Activation, DeviceInfo, Lora, Projection, needs_grad
from .activation import activation_backward
from .lora_grad import lora_grad
from .permute import SortedTokens, moe_permute, moe_sum
from .projections import begin_projections
from .transpose import swap_outer_dims


class _Constants(NamedTuple):
    """The op's inputs that autograd does not track."""

    topk_ids: Tensor
    padding_mask: Tensor | None
    up: Projection
    down: Projection
    activation: Activation
    gemm: GemmDispatcher
    save_for_backward: bool


class _PendingOutput(NamedTuple):
    """What the first phase hands to the second."""

    finish_down_gemm: Callable[[], None]
    expert_outputs: Tensor  # [T * top_k, hidden], filled by that call.
    sorted_tokens: SortedTokens


def fused_moe(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    up: Projection,
    down: Projection,
    activation: Activation,
    gemm: GemmDispatcher,
    padding_mask: Tensor | None = None,
    before_output: Callable[[], None] | None = None,
) -> Tensor:
    """Sum `topk_weights[:, i] * down(activation(up(x)))` at expert `topk_ids[:, i]` over i, for `x` [T, hidden].

    Ids of E or more are skipped, and so are the tokens that `padding_mask` [T, 1] marks. Gradients reach `x`,
    `topk_weights` and the adapters. There is no host sync. `before_output` is called between the two phases.
    """
    x = x.contiguous()
    topk_ids = topk_ids.contiguous()
    topk_weights = topk_weights.contiguous()
    differentiable = x, topk_weights, *up.lora_tensors(), *down.lora_tensors()
    constants = _Constants(topk_ids, padding_mask, up, down, activation, gemm, needs_grad(*differentiable))
    out, pending = _FusedMoE.apply(constants, *differentiable)
    if before_output:
        before_output()
    _finish_forward(out, pending, topk_ids, topk_weights, gemm.device_info)
    return out


def _finish_forward(
    out: Tensor, pending: _PendingOutput, topk_ids: Tensor, topk_weights: Tensor, device_info: DeviceInfo
) -> None:
    """Run the second phase, which fills `out`."""
    pending.finish_down_gemm()
    moe_sum(pending.expert_outputs, topk_ids, topk_weights, pending.sorted_tokens, out, device_info)


def _has_peft_layout(lora: Lora) -> bool:
    """Return whether B is a view of [N, R, E]."""
    return not lora.b.is_contiguous() and lora.b.permute(2, 1, 0).is_contiguous()


def _with_contiguous_lora(projection: Projection, dtype: torch.dtype) -> Projection:
    """Return `projection.with_contiguous_lora(dtype)`, with a tiled copy of B."""
    lora = projection.lora
    if lora and _has_peft_layout(lora):
        projection = projection._replace(lora=lora._replace(b=swap_outer_dims(lora.b.permute(2, 1, 0), dtype)))
    return projection.with_contiguous_lora(dtype)


def _in_layout_of_b(lora: Lora, grad_b: Tensor) -> Tensor:
    """Return B's contiguous gradient with B's strides, so that autograd need not copy it."""
    return swap_outer_dims(grad_b, grad_b.dtype).permute(2, 1, 0) if _has_peft_layout(lora) else grad_b


def _grad_through_bias(grad_output: Tensor, bias: Tensor, topk_ids: Tensor, pair_rows: Tensor) -> Tensor:
    """Return the part of the routing weights' gradient that comes from the down projection's `bias` [E, hidden]."""
    per_expert = grad_output @ bias.to(grad_output.dtype).T
    per_pair = per_expert.gather(1, topk_ids.long().clamp(max=len(bias) - 1))
    return per_pair.masked_fill_(pair_rows.view_as(topk_ids) < 0, 0)


class _FusedMoE(torch.autograd.Function):
    """Saves `x`, the activation's input and the LoRA shrinks. Backward recomputes the activation.

    Small things stay on `ctx`, because each saved tensor costs an activation checkpoint as much time as a launch.
    """

    @staticmethod
    def forward(
        ctx: Any, constants: _Constants, x: Tensor, topk_weights: Tensor, *lora_tensors: Tensor | None
    ) -> tuple[Tensor, _PendingOutput]:
        """Run the first phase. The output that it returns is not filled yet."""
        topk_ids, padding_mask, up, down, activation, gemm, save_for_backward = constants
        up = _with_contiguous_lora(up, x.dtype)
        down = _with_contiguous_lora(down, x.dtype)
        sorted_tokens = moe_permute(topk_ids, up.weight.shape[0], gemm.device_info, padding_mask)
        up_output, down_output, finish_down_gemm = begin_projections(
            x, sorted_tokens, up, down, activation, gemm, save_for_backward
        )
        if save_for_backward:
            ctx.save_for_backward(x, topk_weights, up_output.preact, up_output.lora_shrunk, down_output.lora_shrunk)
            ctx.constants = constants
            ctx.sorted_tokens = sorted_tokens
        return torch.empty_like(x), _PendingOutput(finish_down_gemm, down_output.out, sorted_tokens)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor, grad_pending: None) -> tuple[Tensor | None, ...]:
        x, topk_weights, preact, up_shrunk, down_shrunk = ctx.saved_tensors
        topk_ids, _, up, down, activation, gemm, _ = ctx.constants
        sorted_tokens = ctx.sorted_tokens
        # The adapters' contiguous copies are made again, which saves keeping them for every layer.
        contiguous_up = _with_contiguous_lora(up.without_bias(), x.dtype)
        contiguous_down = _with_contiguous_lora(down, x.dtype)
        grad_topk_weights = torch.zeros_like(topk_weights)
        grad_output = grad_output.contiguous()

        # A transposed GEMM's LoRA shrink is the gradient at the output of A. Routing weights are applied later.
        grad_hidden, _, grad_shrunk = gemm.run(
            DOWN_GRAD, grad_output, contiguous_down, sorted_tokens, save_for_backward=True
        )
        grad_preact, hidden = activation_backward(
            grad_hidden, preact, topk_weights, grad_topk_weights, sorted_tokens, activation
        )
        if down.bias is not None:
            grad_topk_weights += _grad_through_bias(grad_output, down.bias, topk_ids, sorted_tokens.pair_rows)
        down_grads: tuple[Tensor | None, Tensor | None] = (None, None)
        if down.lora:
            dtype = down.lora.a.dtype
            grad_a = lora_grad(grad_shrunk, hidden, sorted_tokens, dtype, gather=False, topk_weights=topk_weights)
            grad_b = lora_grad(down_shrunk, grad_output, sorted_tokens, dtype, gather=True, topk_weights=topk_weights)
            down_grads = grad_a, _in_layout_of_b(down.lora, grad_b)
        del grad_hidden, hidden  # Lowers the peak memory.

        grad_pairs, _, grad_shrunk = gemm.run(
            UP_GRAD, grad_preact, contiguous_up, sorted_tokens, save_for_backward=True
        )
        up_grads: tuple[Tensor | None, Tensor | None] = (None, None)
        if up.lora:
            dtype = up.lora.a.dtype
            grad_a = lora_grad(grad_shrunk, x, sorted_tokens, dtype, gather=True)
            grad_b = lora_grad(up_shrunk, grad_preact, sorted_tokens, dtype, gather=False)
            up_grads = grad_a, _in_layout_of_b(up.lora, grad_b)
        del grad_preact

        grad_x = torch.empty_like(x)
        moe_sum(grad_pairs, topk_ids, None, sorted_tokens, grad_x, gemm.device_info)
        return None, grad_x, grad_topk_weights, *up_grads, *down_grads
