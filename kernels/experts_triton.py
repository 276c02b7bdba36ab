"""The fused expert op and the dense projection, with autograd. `experts_torch.py` is the twin.

Shapes: T tokens, H hidden width, I expert width, K experts per token.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .activation_triton import activation_grad
from .lora_grad_triton import lora_grad
from .operands import Activation, Projection
from .pairs_triton import Pairs, sort_pairs, sum_pairs
from .plans import Later, planned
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
        activation: Activation | None = None, keep: bool = False, later: Later | None = None,
    ) -> Product:  # fmt: skip
        step = Step(gather=True, activation=activation) if activation else STEPS[name]
        weight, lora, _ = projection
        rounded = self.fp8_activations and weight.format == "fp8" and not step.transposed
        rows = (x if pairs is None else pairs.order).shape[0]
        name, chip = name + "_a8" * rounded, self.tiles.chip
        tile = self.special and special_tile(name, rows, x.dtype, projection, activation, chip)
        tile = tile or self.tiles.pick(name, rows, lora.a.shape[1] if lora else 0)
        return matmul(x, projection, pairs, step, tile, chip, keep=keep, fp8_activations=rounded, later=later)


def experts(
    x: Tensor, ids: Tensor, weights: Tensor, up: Projection, down: Projection, activation: Activation, run: Launcher,
    before_output: Callable[[], None] | None = None,
) -> Tensor:  # fmt: skip
    """Sum over k of `weights[:, k] * down(activation(up(x)))` at expert `ids[:, k]`, from [T, H] to [T, H].

    Ids of E or more are skipped. Gradients reach x, weights and the adapters. Nothing waits for the device.
    """
    x, ids, weights = x.contiguous(), ids.contiguous(), weights.contiguous()
    factors = [factor for side in (up, down) for factor in (side.lora[:2] if side.lora else (None, None))]
    keep = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, weights, *factors))
    later: Later = []
    y = _Experts.apply(x, weights, *factors, ids, up, down._replace(bias=None), activation, run, keep, later)
    # Backward needs nothing from these, so a checkpoint's recomputation has usually stopped by now.
    if before_output:
        before_output()
    for fill in later:
        fill()
    if down.bias is not None:
        count = len(down.bias)
        shares = x.new_zeros(len(x), count + 1).scatter_add(1, ids.long().clamp(max=count), weights.to(x.dtype))
        y = y + (shares[:, :count] @ down.bias).to(y.dtype)
    return y


def _packed(projection: Projection, dtype: torch.dtype) -> Projection:
    return projection._replace(lora=projection.lora.packed(dtype)) if projection.lora else projection


class _Experts(torch.autograd.Function):
    """Keeps x, the pre-activation and the rank-sized products. The adapters are packed again in backward.

    The output is filled by the calls left in `later`. What is small stays on `ctx`: each saved tensor costs a
    checkpoint as much time as a launch.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, *rest: Any) -> Tensor:
        ids, up, down, activation, run, keep, later = rest[4:]
        sides = _packed(up, x.dtype), _packed(down, x.dtype)
        y, pre, up_low, down_low, *sorting = planned(
            _forward, x, ids, weights, *sides, activation, run, keep, later=later
        )
        if keep:
            ctx.save_for_backward(x, weights, pre, up_low, down_low)
            pairs = Pairs._make([*sorting, ids.shape[1]])
            ctx.ids, ctx.pairs, ctx.sides, ctx.activation, ctx.run = ids, pairs, (up, down), activation, run
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weights, *kept = ctx.saved_tensors
        sides = [_packed(side._replace(bias=None), x.dtype) for side in ctx.sides]
        dtypes = tuple(side.lora and side.lora.a.dtype for side in ctx.sides)
        grad_weights = torch.zeros_like(weights)
        grad_x, *grads = planned(
            _backward, grad.contiguous(), grad_weights, x, ctx.ids, weights, *kept, ctx.pairs, *sides, dtypes,
            ctx.activation, ctx.run,
        )  # fmt: skip
        return grad_x, grad_weights, *grads, *[None] * 7


def _forward(
    x: Tensor, ids: Tensor, weights: Tensor, up: Projection, down: Projection, activation: Activation, run: Launcher,
    keep: bool, later: Later,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    pairs = sort_pairs(ids, up.weight.shape[0], run.tiles.chip)
    hidden = run("up", x, up, pairs, activation, keep)
    result = run("down", hidden.out, down, pairs, keep=keep, later=later)
    y = torch.empty_like(x)
    later.append(partial(sum_pairs, result.out, ids, weights, pairs, y, run.tiles.chip))
    return y, hidden.pre, hidden.low, result.low, *pairs[:4]


def _backward(
    grad: Tensor, grad_weights: Tensor, x: Tensor, ids: Tensor, weights: Tensor, pre: Tensor, up_low: Any,
    down_low: Any, pairs: Pairs, up: Projection, down: Projection, dtypes: tuple[torch.dtype, torch.dtype],
    activation: Activation, run: Launcher, later: Later,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    """The gradients of x and of the four factors. `grad_weights` comes as zeros, and is filled."""
    grads: list[Tensor | None] = [None] * 4
    low: Any
    grad_hidden, _, low = run("down_grad", grad, down, pairs, keep=True)
    grad_pre, hidden = activation_grad(grad_hidden, pre, weights, grad_weights, pairs, activation)
    if down.lora:
        grads[2] = lora_grad(low, hidden, pairs, dtypes[1], gather=False, weights=weights)
        grads[3] = lora_grad(down_low, grad, pairs, dtypes[1], gather=True, weights=weights)
    del grad_hidden, hidden
    grad_rows, _, low = run("up_grad", grad_pre, up, pairs, keep=True)
    if up.lora:
        grads[0] = lora_grad(low, x, pairs, dtypes[0], gather=True)
        grads[1] = lora_grad(up_low, grad_pre, pairs, dtypes[0], gather=False)
    del grad_pre
    return sum_pairs(grad_rows, ids, None, pairs, torch.empty_like(x), run.tiles.chip), *grads


def dense(x: Tensor, projection: Projection, run: Launcher) -> Tensor:
    """A projection with one matrix, from [T, in] to [T, out]. Gradients reach x and the adapter."""
    factors = projection.lora[:2] if projection.lora else (None, None)
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, *factors)):
        return _Dense.apply(x.contiguous(), *factors, projection, run)
    return planned(_project, x.contiguous(), _packed(projection, x.dtype), run, "dense", False)[0]


def _project(x: Tensor, projection: Projection, run: Launcher, name: str, keep: bool, _: Later) -> Product:
    return run(name, x, projection, None, keep=keep)


class _Dense(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, a: Tensor, b: Tensor, projection: Projection, run: Launcher) -> Tensor:
        projection = _packed(projection, x.dtype)
        y, _, low = planned(_project, x, projection, run, "dense", True)
        ctx.projection, ctx.run = projection._replace(bias=None), run
        if projection.lora:
            ctx.save_for_backward(x, low)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad, saved = grad.contiguous(), ctx.saved_tensors
        grad_x, _, grad_low = planned(_project, grad, ctx.projection, ctx.run, "dense_grad", True)
        if not saved:
            return grad_x, None, None, None, None
        x, low = saved
        return grad_x, (grad_low.T @ x)[None], (low.T @ grad)[None], None, None
