"""The fused activations and their gradient. `operands.Activation` is the twin."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch_triton import launch
from .operands import Activation
from .pairs_triton import Pairs


@triton.jit
def activate(gate, up, alpha, limit, KIND: tl.constexpr):
    """The activation, and its derivatives by gate and by up. An ungated one ignores `up`."""
    if KIND == "relu2":
        positive = tl.maximum(gate, 0.0)
        result = positive * positive, 2 * positive, positive
    elif KIND == "swiglu":
        sigmoid = tl.sigmoid(gate)
        result = gate * sigmoid * up, up * sigmoid * (1 + gate * (1 - sigmoid)), gate * sigmoid
    else:
        g, u = tl.minimum(gate, limit), tl.minimum(tl.maximum(up, -limit), limit) + 1
        sigmoid = tl.sigmoid(alpha * g)
        by_gate = tl.where(gate <= limit, u * sigmoid * (1 + alpha * g * (1 - sigmoid)), 0.0)
        result = g * sigmoid * u, by_gate, tl.where(tl.abs(up) <= limit, g * sigmoid, 0.0)
    return result


@triton.jit
def _activation_grad(
    grad, pre, grad_pre, weights, grad_weights, order, offsets, experts, width, alpha, limit,
    KIND: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One program handles one sorted row."""
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(offsets + experts):
        return
    pair = tl.load(order + row)
    weight = tl.load(weights + pair).to(tl.float32)
    inner = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, width, BLOCK):
        column = start + tl.arange(0, BLOCK)
        mask = column < width
        if KIND == "relu2":
            gate_at = row * width + column
            up_at = gate_at
        elif KIND == "swiglu":
            gate_at = 2 * row * width + column
            up_at = gate_at + width
        else:
            gate_at = 2 * (row * width + column)
            up_at = gate_at + 1
        gate = tl.load(pre + gate_at, mask, other=0.0).to(tl.float32)
        up = tl.load(pre + up_at, mask, other=0.0).to(tl.float32)
        incoming = tl.load(grad + row * width + column, mask, other=0.0).to(tl.float32)
        hidden, by_gate, by_up = activate(gate, up, alpha, limit, KIND)
        inner += incoming * hidden
        tl.store(grad + row * width + column, hidden, mask)
        tl.store(grad_pre + gate_at, weight * incoming * by_gate, mask)
        if KIND != "relu2":
            tl.store(grad_pre + up_at, weight * incoming * by_up, mask)
    tl.store(grad_weights + pair, tl.sum(inner))


def activation_grad(
    grad: Tensor, pre: Tensor, weights: Tensor, grad_weights: Tensor, pairs: Pairs, activation: Activation
) -> tuple[Tensor, Tensor]:
    """From the unweighted gradient at the activation's output: the gradient of `pre`, and that output.

    The output is recomputed into `grad`'s own memory. `grad_weights` is filled, except at skipped pairs.
    """
    grad_pre = torch.empty_like(pre)
    launch(_activation_grad, len(grad))(
        grad, pre, grad_pre, weights, grad_weights, pairs.order, pairs.offsets, len(pairs.offsets) - 1,
        grad.shape[1], activation.alpha, activation.limit, KIND=activation.kind, BLOCK=256, num_warps=1,
    )  # fmt: skip
    return grad_pre, grad
