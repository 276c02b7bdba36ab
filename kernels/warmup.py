"""Compile an op's kernels for every batch size at once and in parallel, so that no later step stalls on the JIT."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
import triton
from torch import Tensor

from .gc_pause import paused_gc
from .launch import compile_only
from .operands import Lora, Projection

# 1, 3 and 5 times each power of 2, up to 81,920: close enough together to meet the configs that a batch can select.
TOKEN_COUNTS = sorted({factor << shift for factor in (1, 3, 5) for shift in range(15)})


def warmup(op: Callable[..., Tensor], x: Tensor, *operands: object) -> None:
    """Compile what `op(x, *operands)` would launch for any number of tokens. Nothing is launched or allocated.

    `x` and the other tensors among the operands are 2D, with a row for each token. If gradients are enabled, the
    backward pass is compiled too.
    """
    grad_enabled = torch.is_grad_enabled()

    def compile_all() -> None:
        compile_only.set(True)
        with (
            torch.accelerator.device_index(x.device.index),
            torch.set_grad_enabled(grad_enabled),
            # Before Python 3.11.8, `ast.parse` fails if a finalizer lets another thread parse (CPython gh-106905).
            paused_gc(),
            ThreadPoolExecutor() as compilers,
            triton.AsyncCompileMode(compilers),
        ):
            for num_tokens in TOKEN_COUNTS:
                y = op(*(_meta_operand(operand, num_tokens) for operand in (x, *operands)))
                if y.requires_grad:
                    y.backward(torch.empty_like(y))

    # A thread of its own is outside the caller's activation checkpoint, which would count these tensors.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(compile_all).result()


def _meta_operand(operand: object, num_tokens: int) -> object:
    """Return the operand on the meta device, for a batch of `num_tokens`."""
    if isinstance(operand, Tensor):
        meta = torch.empty(num_tokens, operand.shape[1], dtype=operand.dtype, device="meta")
        return meta.requires_grad_(operand.requires_grad)
    if isinstance(operand, Projection):
        weight, lora, bias = operand
        return Projection(
            weight=weight.map(_meta_like),
            lora=None if lora is None else Lora(_meta_like(lora.a), _meta_like(lora.b), lora.scale),
            bias=None if bias is None else _meta_like(bias),
        )
    return operand


def _meta_like(tensor: Tensor) -> Tensor:
    meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return meta.requires_grad_(tensor.requires_grad)
