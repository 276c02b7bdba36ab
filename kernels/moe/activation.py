"""The fused activations and their backward pass. `operands.Activation` is the reference."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import launch
from ..operands import Activation
from .permute import SortedTokens


@triton.jit
def activate(gate, up, alpha, limit, ACTIVATION: tl.constexpr):
    """Return the activation, and its derivatives by `gate` and by `up`. An ungated one ignores `up`."""
    if ACTIVATION == "relu2":
        positive = tl.maximum(gate, 0.0)
        value = positive * positive
        d_gate = 2 * positive
        d_up = positive  # Unused.
    elif ACTIVATION == "swiglu":
        sigmoid = tl.sigmoid(gate)
        value = gate * sigmoid * up
        d_gate = up * sigmoid * (1 + gate * (1 - sigmoid))
        d_up = gate * sigmoid
    else:
        clamped_gate = tl.minimum(gate, limit)
        shifted_up = tl.minimum(tl.maximum(up, -limit), limit) + 1
        sigmoid = tl.sigmoid(alpha * clamped_gate)
        d_gate = tl.where(gate <= limit, shifted_up * sigmoid * (1 + alpha * clamped_gate * (1 - sigmoid)), 0.0)
        value = clamped_gate * sigmoid * shifted_up
        d_up = tl.where(tl.abs(up) <= limit, clamped_gate * sigmoid, 0.0)
    return value, d_gate, d_up


@triton.jit
def _activation_backward_kernel(
    grad_hidden_ptr,  # [M, N], not yet times the routing weight. Overwritten with the activation's output.
    preact_ptr,  # [M, 2 * N], or [M, N] if ungated
    grad_preact_ptr,  # Output, shaped as preact
    topk_weights_ptr,  # [T, top_k]
    grad_topk_weights_ptr,  # Output, [T, top_k]
    sorted_ids_ptr,  # [M]
    expert_offsets_ptr,  # [E + 1]
    num_experts,
    N,
    alpha,
    limit,
    ACTIVATION: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Differentiate `routing_weight * activation(preact)` by both, and recompute the activation.

    Grid: (M,). One program handles one sorted row. No PDL.
    """
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(expert_offsets_ptr + num_experts):
        return
    pair = tl.load(sorted_ids_ptr + row)
    routing_weight = tl.load(topk_weights_ptr + pair).to(tl.float32)
    grad_routing_weight = tl.zeros((BLOCK_N,), tl.float32)
    for start in range(0, N, BLOCK_N):
        columns = start + tl.arange(0, BLOCK_N)
        mask = columns < N
        if ACTIVATION == "relu2":
            gate_offsets = row * N + columns
            up_offsets = gate_offsets
        elif ACTIVATION == "swiglu":
            gate_offsets = 2 * row * N + columns
            up_offsets = gate_offsets + N
        else:
            gate_offsets = 2 * (row * N + columns)
            up_offsets = gate_offsets + 1
        gate = tl.load(preact_ptr + gate_offsets, mask, other=0.0).to(tl.float32)
        up = tl.load(preact_ptr + up_offsets, mask, other=0.0).to(tl.float32)
        grad_hidden = tl.load(grad_hidden_ptr + row * N + columns, mask, other=0.0).to(tl.float32)
        hidden, d_gate, d_up = activate(gate, up, alpha, limit, ACTIVATION)
        grad_routing_weight += grad_hidden * hidden
        tl.store(grad_hidden_ptr + row * N + columns, hidden, mask)
        tl.store(grad_preact_ptr + gate_offsets, routing_weight * grad_hidden * d_gate, mask)
        if ACTIVATION != "relu2":
            tl.store(grad_preact_ptr + up_offsets, routing_weight * grad_hidden * d_up, mask)
    tl.store(grad_topk_weights_ptr + pair, tl.sum(grad_routing_weight))


def activation_backward(
    grad_hidden: Tensor,
    preact: Tensor,
    topk_weights: Tensor,
    grad_topk_weights: Tensor,
    sorted_tokens: SortedTokens,
    activation: Activation,
) -> tuple[Tensor, Tensor]:
    """Return the gradient of `preact` and the activation's output, and fill `grad_topk_weights`.

    `grad_hidden` is the gradient at that output, before the routing weights. The output is recomputed into its memory.
    The entries of `grad_topk_weights` for skipped pairs are left as they are.
    """
    m, n = grad_hidden.shape
    grad_preact = torch.empty_like(preact)
    launch(_activation_backward_kernel, m)(
        grad_hidden_ptr=grad_hidden,
        preact_ptr=preact,
        grad_preact_ptr=grad_preact,
        topk_weights_ptr=topk_weights,
        grad_topk_weights_ptr=grad_topk_weights,
        sorted_ids_ptr=sorted_tokens.sorted_ids,
        expert_offsets_ptr=sorted_tokens.expert_offsets,
        num_experts=sorted_tokens.num_experts,
        N=n,
        alpha=activation.alpha,
        limit=activation.limit,
        ACTIVATION=activation.kind,
        BLOCK_N=256,
        num_warps=1,
    )
    return grad_preact, grad_hidden
