"""Compile a layer's kernels for every batch size when it first runs, side by side, so that no later step stalls."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import triton
from torch import Tensor

from .launch_triton import compile_only
from .operands import Lora, Projection

TOKENS = sorted({size << shift for size in (1, 3, 5) for shift in range(15)})


def _stand_in(tensor: Tensor | None) -> Any:
    if tensor is None:
        return None
    like = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return like.requires_grad_(tensor.requires_grad)


def _without_data(operand: Any, tokens: int) -> Any:
    if isinstance(operand, Tensor):
        like = torch.empty(tokens, operand.shape[1], dtype=operand.dtype, device="meta")
        return like.requires_grad_(operand.requires_grad)
    if isinstance(operand, Projection):
        weight, lora, bias = operand
        weight = weight.map(_stand_in)
        return Projection(weight, lora and Lora(_stand_in(lora.a), _stand_in(lora.b), lora.scale), _stand_in(bias))
    return operand


def rehearse(op: Callable[..., Tensor], *operands: Any) -> None:
    """The tensors among `operands` have a row for each token, and the first is on the device. Nothing is launched."""
    training, index = torch.is_grad_enabled(), operands[0].device.index

    def run() -> None:
        compile_only.set(True)
        with (
            torch.accelerator.device_index(index), torch.set_grad_enabled(training), ThreadPoolExecutor() as pool,
            triton.AsyncCompileMode(pool),
        ):  # fmt: skip
            for tokens in TOKENS:
                if (y := op(*(_without_data(each, tokens) for each in operands))).requires_grad:
                    y.backward(torch.empty_like(y))

    # A thread of its own is outside the caller's activation checkpoint, which would count these tensors.
    with ThreadPoolExecutor(1) as apart:
        apart.submit(run).result()
