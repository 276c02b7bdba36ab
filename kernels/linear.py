"""A frozen linear layer with LoRA on the GEMM kernels, with autograd. `linear_ref.py` is the reference."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .gemm.config import DENSE, DENSE_GRAD
from .gemm.dispatch import GemmDispatcher
from .operands import Projection, needs_grad


def linear(x: Tensor, projection: Projection, gemm: GemmDispatcher) -> Tensor:
    """Apply a dense projection, from [T, K] to [T, N]. Gradients reach `x` and the adapter."""
    x = x.contiguous()
    lora_a, lora_b = projection.lora_tensors()
    if needs_grad(x, lora_a, lora_b):
        return _Linear.apply(x, lora_a, lora_b, projection, gemm)
    return gemm.run(DENSE, x, projection.with_contiguous_lora(x.dtype)).out


class _Linear(torch.autograd.Function):
    """`lora_a` and `lora_b` are those of `projection`, passed again so that autograd sees them."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, lora_a: Tensor | None, lora_b: Tensor | None, projection: Projection, gemm: GemmDispatcher
    ) -> Tensor:
        projection = projection.with_contiguous_lora(x.dtype)
        output = gemm.run(DENSE, x, projection, save_for_backward=True)
        ctx.projection = projection.without_bias()
        ctx.gemm = gemm
        if projection.lora:
            ctx.save_for_backward(x, output.lora_shrunk)
        return output.out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        grad_output = grad_output.contiguous()
        saved = ctx.saved_tensors
        # The transposed adapter's shrink is the gradient at the output of A.
        grad_x, _, grad_shrunk = ctx.gemm.run(DENSE_GRAD, grad_output, ctx.projection, save_for_backward=True)
        if not saved:
            return grad_x, None, None, None, None
        x, lora_shrunk = saved
        grad_a = grad_shrunk.T @ x
        grad_b = lora_shrunk.T @ grad_output
        return grad_x, grad_a[None], grad_b[None], None, None
