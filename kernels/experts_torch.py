"""The expert op in plain PyTorch: the kernels' reference, and the CPU path."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from .codes import decode, round_activations
from .operands import Projection, Weight

# Without bf16 instructions, a CPU multiplies more rows than this faster after converting to fp32.
FEW_ROWS = 4


def _native_bf16(x: Tensor, weight: Weight) -> bool:
    both = x.dtype == weight.data.dtype == torch.bfloat16
    return both and x.is_cpu and torch.cpu._is_avx512_bf16_supported()


def _matrix(weight: Weight, expert: int, rows: Tensor) -> Tensor:
    return decode(weight, expert).to(torch.float32 if rows.is_cpu and rows.itemsize == 2 else rows.dtype)


def _product(x: Tensor, weight: Weight, expert: int, fp8_activations: bool) -> Tensor:
    """Left in fp32 where it was computed so: rounding before the adapter is added would erase a small one."""
    if fp8_activations and weight.format == "fp8":
        return linear(round_activations(x), decode(weight, expert))
    if x.is_cuda and x.itemsize == 2:
        return torch.mm(x, _matrix(weight, expert, x).T, out_dtype=torch.float32)
    if weight.format == "plain" and len(x) <= FEW_ROWS and weight.data.stride(2) == 1:
        return linear(x, weight.data[expert])
    matrix = _matrix(weight, expert, x)
    return linear(x.to(matrix.dtype), matrix)


class _FrozenProduct(torch.autograd.Function):
    """Keeps the weight as stored, not the converted matrix."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Weight, expert: int, fp8_activations: bool) -> Tensor:
        ctx.weight, ctx.expert, ctx.dtype = weight, expert, x.dtype
        return _product(x, weight, expert, fp8_activations)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        matrix = _matrix(ctx.weight, ctx.expert, grad.new_empty(0, dtype=ctx.dtype))
        return (grad.to(matrix.dtype) @ matrix).to(grad.dtype), None, None, None


def projector(projection: Projection, fp8_activations: bool = False) -> Callable[[Tensor, int], Tensor]:
    """A function that applies one expert of `projection` to rows."""
    weight, lora, bias = projection
    trained = weight.data.requires_grad and torch.is_grad_enabled()
    product = _FrozenProduct.apply if torch.is_grad_enabled() else _product

    def by_expert(stack: Tensor) -> Any:
        # Indexing would build a gradient of the whole stack for every expert. unbind builds one.
        return stack.unbind() if stack.requires_grad and torch.is_grad_enabled() else stack

    matrices = by_expert(weight.data)
    a, b = (by_expert(lora.a), by_expert(lora.b)) if lora else ((), ())

    def project(x: Tensor, expert: int) -> Tensor:
        native = len(x) > FEW_ROWS and _native_bf16(x, weight)
        if native and lora and bias is None:
            # addmm sums in fp32 and rounds once, so a small adapter survives.
            change = (linear(x.float(), a[expert].float()) * lora.scale) @ b[expert].float()
            return change.to(x.dtype).addmm(x, matrices[expert].T)
        plain = trained or (native and not lora)
        y = linear(x, matrices[expert]) if plain else product(x, weight, expert, fp8_activations)
        if bias is not None:
            y = y + bias[expert]
        if lora:
            dtype = torch.promote_types(lora.a.dtype, torch.float32)
            low = linear(x.to(dtype), a[expert].to(dtype))
            y = torch.addmm(y.to(dtype), low, b[expert].to(dtype), alpha=lora.scale)
        return y.to(x.dtype)

    return project


def experts(
    x: Tensor, ids: Tensor, weights: Tensor, up: Projection, down: Projection, activation: Callable[[Tensor], Tensor],
    fp8_activations: bool = False, finish: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> Tensor:  # fmt: skip
    """As `experts_triton.experts`, for any activation. `finish(rows, their_experts)` runs before the weighted sum."""
    count, top_k = up.weight.shape[0], ids.shape[1]
    chosen, order = ids.flatten().sort(stable=True)
    counts = torch.bincount(chosen, minlength=count).tolist()[:count]
    # With no rows at all, one expert still runs, so that the adapters get a gradient of zeros.
    busy = [expert for expert, size in enumerate(counts) if size] or [0]
    sizes, order = [counts[expert] for expert in busy], order[: sum(counts)]
    tokens, shares = (order // top_k).split(sizes), weights.flatten()[order, None].split(sizes)
    inputs: Iterable[Tensor] = (x.index_select(0, own) for own in tokens)
    if x.requires_grad and torch.is_grad_enabled():
        # A gather for each expert would build a gradient of all of x for each.
        inputs = x.repeat_interleave(top_k, 0).index_select(0, order).split(sizes)
    first, second = projector(up, fp8_activations), projector(down, fp8_activations)
    total = x.new_zeros(len(x), down.weight.shape[1], dtype=torch.promote_types(x.dtype, torch.float32))
    # One expert from end to end, so that its rows stay in the processor's cache.
    for expert, rows, own, share in zip(busy, inputs, tokens, shares, strict=True):
        rows = second(activation(first(rows, expert)), expert)
        if finish:
            rows = finish(rows, torch.full_like(own, expert))
        total.index_add_(0, own, rows * share.to(total.dtype))
    return total.to(x.dtype)
