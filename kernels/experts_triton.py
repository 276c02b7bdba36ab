"""The fused expert op and the dense projection, with autograd. `experts_torch.py` is the twin.

Shapes: T tokens, H hidden width, I expert width, K experts per token.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .activation_triton import activation_grad
from .lora_grad_triton import lora_grad
from .operands import Activation, Lora, Projection
from .pairs_triton import Pairs, sort_pairs, sum_pairs
from .project import STEPS, Product, Step, matmul
from .special import special_tile
from .tiles import Tiles


@dataclass(frozen=True)
class Launcher:
    """Runs the named steps with the tiles of one layer shape on one device, or with `special` ones where they apply."""

    tiles: Tiles
    fp8_activations: bool = False
    special: bool = True

    def __call__(
        self, name: str, x: Tensor, projection: Projection, pairs: Pairs | None,
        activation: Activation | None = None, keep: bool = False,
    ) -> Product:  # fmt: skip
        step = Step(gather=True, activation=activation) if activation else STEPS[name]
        weight, lora, _ = projection
        rounded = self.fp8_activations and weight.format == "fp8" and not step.transposed
        rows = len(x) if pairs is None else len(pairs.order)
        name, chip = name + "_a8" * rounded, self.tiles.chip
        tile = self.special and special_tile(name, rows, x.dtype, projection, activation, chip)
        tile = tile or self.tiles.pick(name, rows, lora.a.shape[1] if lora else 0)
        return matmul(x, projection, pairs, step, tile, chip, keep=keep, fp8_activations=rounded)


def experts(
    x: Tensor, ids: Tensor, weights: Tensor, up: Projection, down: Projection, activation: Activation, run: Launcher
) -> Tensor:
    """Sum over k of `weights[:, k] * down(activation(up(x)))` at expert `ids[:, k]`, from [T, H] to [T, H].

    Ids of E or more are skipped. Gradients reach x, weights and the adapters. Nothing waits for the device.
    """
    x, ids, weights = x.contiguous(), ids.contiguous(), weights.contiguous()
    factors = [factor for side in (up, down) for factor in (side.lora[:2] if side.lora else (None, None))]
    keep = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, weights, *factors))
    y = _Experts.apply(x, weights, *factors, ids, up, down._replace(bias=None), activation, run, keep)
    if down.bias is not None:
        count = len(down.bias)
        shares = x.new_zeros(len(x), count + 1).scatter_add(1, ids.long().clamp(max=count), weights.to(x.dtype))
        y = y + (shares[:, :count] @ down.bias).to(y.dtype)
    return y


def _packed(projection: Projection, dtype: torch.dtype) -> Projection:
    return projection._replace(lora=projection.lora.packed(dtype)) if projection.lora else projection


class _Experts(torch.autograd.Function):
    """Keeps x, the pre-activation and the rank-sized products. The adapters are packed again in backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, *rest: Any) -> Tensor:
        *factors, ids, up, down, activation, run, keep = rest
        pairs = sort_pairs(ids, up.weight.shape[0], run.tiles.chip)
        hidden = run("up", x, _packed(up, x.dtype), pairs, activation, keep)
        result = run("down", hidden.out, _packed(down, x.dtype), pairs, keep=keep)
        if keep:
            ctx.save_for_backward(x, weights, ids, *pairs[:4], hidden.pre, hidden.low, result.low, *factors)
            ctx.frozen = [(side.weight, side.lora.scale if side.lora else 0.0) for side in (up, down)]
            ctx.activation, ctx.run = activation, run
        return sum_pairs(result.out, ids, weights, pairs, run.tiles.chip)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weights, ids, order, offsets, places, taken, pre, up_low, down_low, *factors = ctx.saved_tensors
        pairs, grad = Pairs(order, offsets, places, taken, ids.shape[1]), grad.contiguous()
        up, down = (
            Projection(weight, None if a is None else Lora(a, b, scale).packed(x.dtype))
            for (weight, scale), a, b in zip(ctx.frozen, factors[::2], factors[1::2], strict=True)
        )
        grads: list[Tensor | None] = [None] * 4
        grad_hidden, _, low = ctx.run("down_grad", grad, down, pairs, keep=True)
        grad_pre, grad_weights, hidden = activation_grad(grad_hidden, pre, weights, pairs, ctx.activation)
        if down.lora:
            grads[2] = lora_grad(low, hidden, pairs, factors[2].dtype, gather=False, weights=weights)
            grads[3] = lora_grad(down_low, grad, pairs, factors[3].dtype, gather=True, weights=weights)
        del grad_hidden, hidden
        grad_rows, _, low = ctx.run("up_grad", grad_pre, up, pairs, keep=True)
        if up.lora:
            grads[0] = lora_grad(low, x, pairs, factors[0].dtype, gather=True)
            grads[1] = lora_grad(up_low, grad_pre, pairs, factors[1].dtype, gather=False)
        del grad_pre
        return sum_pairs(grad_rows, ids, None, pairs, ctx.run.tiles.chip), grad_weights, *grads, *[None] * 6


def dense(x: Tensor, projection: Projection, run: Launcher) -> Tensor:
    """A projection with one matrix, from [T, in] to [T, out]. Gradients reach x and the adapter."""
    factors = projection.lora[:2] if projection.lora else (None, None)
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, *factors)):
        return _Dense.apply(x.contiguous(), *factors, projection, run)
    return run("dense", x.contiguous(), _packed(projection, x.dtype), None).out


class _Dense(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, a: Tensor, b: Tensor, projection: Projection, run: Launcher) -> Tensor:
        projection = _packed(projection, x.dtype)
        y, _, low = run("dense", x, projection, None, keep=True)
        ctx.weight, ctx.run, ctx.scale = projection.weight, run, projection.lora and projection.lora.scale
        if projection.lora:
            ctx.save_for_backward(x, low, *projection.lora[:2])
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = grad.contiguous()
        if ctx.scale is None:
            return ctx.run("dense_grad", grad, Projection(ctx.weight), None).out, None, None, None, None
        x, low, a, b = ctx.saved_tensors
        grad_x, _, grad_low = ctx.run(
            "dense_grad", grad, Projection(ctx.weight, Lora(a, b, ctx.scale)), None, keep=True
        )
        return grad_x, (grad_low.T @ x)[None], (low.T @ grad)[None], None, None
