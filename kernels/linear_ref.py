"""A frozen linear layer with LoRA in plain PyTorch: the reference for `linear.py`, and the CPU path."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .operands import Projection, Weight
from .quant.quant_ref import dequantize, fake_quantize_activations

# Without bf16 instructions, a CPU multiplies more rows than this faster after converting the weight to fp32.
MAX_ROWS_WITHOUT_UPCAST = 4


def _has_native_bf16(x: Tensor, weight: Weight) -> bool:
    """Return whether this is a bf16 product on a CPU with instructions for it."""
    both_bf16 = x.dtype == weight.data.dtype == torch.bfloat16
    return both_bf16 and x.is_cpu and torch.cpu._is_avx512_bf16_supported()


def _multiplies_in_fp32(x: Tensor) -> bool:
    """Return whether `x` has a 16-bit type that its device multiplies slowly, or not into an fp32 result."""
    if x.is_cuda:
        return x.dtype == torch.bfloat16 and not torch.cuda.is_bf16_supported(including_emulation=False)
    return x.is_cpu and x.itemsize == 2


def _dequantize_for(weight: Weight, expert: int, x: Tensor) -> Tensor:
    """Return one matrix, in the dtype in which `x` is multiplied."""
    return dequantize(weight, expert).to(torch.float32 if _multiplies_in_fp32(x) else x.dtype)


def _matmul(x: Tensor, weight: Weight, expert: int, fp8_activations: bool) -> Tensor:
    """Return `x @ weight[expert].T`.

    It stays in fp32 where it was computed so, because rounding before the adapter is added would erase a small one.
    """
    if fp8_activations and weight.format == "fp8":
        return functional.linear(fake_quantize_activations(x), dequantize(weight, expert))
    if x.is_cuda and x.itemsize == 2 and not _multiplies_in_fp32(x):
        return torch.mm(x, _dequantize_for(weight, expert, x).T, out_dtype=torch.float32)
    if weight.format == "plain" and len(x) <= MAX_ROWS_WITHOUT_UPCAST and weight.data.stride(2) == 1:
        return functional.linear(x, weight.data[expert])
    matrix = _dequantize_for(weight, expert, x)
    return functional.linear(x.to(matrix.dtype), matrix)


class _FrozenMatmul(torch.autograd.Function):
    """`_matmul` with a backward pass that dequantizes again, so that no converted matrix is kept."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Weight, expert: int, fp8_activations: bool) -> Tensor:
        ctx.weight = weight
        ctx.expert = expert
        ctx.like = x.new_empty(0)
        return _matmul(x, weight, expert, fp8_activations)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None, None]:
        matrix = _dequantize_for(ctx.weight, ctx.expert, ctx.like)
        return (grad_output.to(matrix.dtype) @ matrix).to(grad_output.dtype), None, None, None


def _index_by_expert(stack: Tensor) -> Tensor | tuple[Tensor, ...]:
    """Prepare a stack for indexing. Autograd would build a gradient of all of it for each index; unbind builds one."""
    return stack.unbind() if stack.requires_grad and torch.is_grad_enabled() else stack


def expert_linear(projection: Projection, fp8_activations: bool = False) -> Callable[[Tensor, int], Tensor]:
    """Return a function of `x` [M, K] and an expert's index, which applies that expert of `projection`."""
    weight, lora, bias = projection
    weight_is_trained = weight.data.requires_grad and torch.is_grad_enabled()
    frozen_matmul = _FrozenMatmul.apply if torch.is_grad_enabled() else _matmul
    matrices = _index_by_expert(weight.data)
    lora_a = _index_by_expert(lora.a) if lora else ()
    lora_b = _index_by_expert(lora.b) if lora else ()

    def apply(x: Tensor, expert: int) -> Tensor:
        native_bf16 = len(x) > MAX_ROWS_WITHOUT_UPCAST and _has_native_bf16(x, weight)
        if native_bf16 and lora and bias is None:
            # addmm sums in fp32 and rounds once, so a small adapter survives.
            delta = (functional.linear(x.float(), lora_a[expert].float()) * lora.scale) @ lora_b[expert].float()
            return delta.to(x.dtype).addmm(x, matrices[expert].T)
        if weight_is_trained or (native_bf16 and not lora):
            y = functional.linear(x, matrices[expert])
        else:
            y = frozen_matmul(x, weight, expert, fp8_activations)
        if bias is not None:
            y = y + bias[expert]
        if lora:
            dtype = torch.promote_types(lora.a.dtype, torch.float32)
            shrunk = functional.linear(x.to(dtype), lora_a[expert].to(dtype))
            y = torch.addmm(y.to(dtype), shrunk, lora_b[expert].to(dtype), alpha=lora.scale)
        return y.to(x.dtype)

    return apply


def linear(x: Tensor, projection: Projection, fp8_activations: bool = False) -> Tensor:
    """Apply a dense projection to `x` [T, K]."""
    return expert_linear(projection, fp8_activations)(x, 0)
