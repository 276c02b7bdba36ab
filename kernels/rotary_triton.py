"""The norm and rotary embedding of queries and keys in one kernel, and their gradient. `rotary.py` is the twin."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from .launch_triton import follow, overlapped
from .rotary import Norms
from .tiles import Chip

BLOCK_HEADS = tl.constexpr(8)


@triton.jit
def _halves(at, mask, HALF: tl.constexpr):
    return tl.load(at, mask, other=0.0).to(tl.float32), tl.load(at + HALF, mask, other=0.0).to(tl.float32)


@triton.jit
def _rotate_heads(x, grad, out, weight, cos, sin, block, epsilon, HEADS: tl.constexpr, HALF: tl.constexpr,
                  BLOCK: tl.constexpr):  # fmt: skip
    token, head = tl.program_id(0).to(tl.int64), block * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    at, mask = (token * HEADS + head) * 2 * HALF + column, (head < HEADS) & (column < HALF)
    cos1, cos2 = _halves(cos + token * 2 * HALF + column, column < HALF, HALF)
    sin1, sin2 = _halves(sin + token * 2 * HALF + column, column < HALF, HALF)
    if x is not None:
        x1, x2 = _halves(x + at, mask, HALF)
    if weight is not None:
        weight1, weight2 = _halves(weight + column, column < HALF, HALF)
        inverse = tl.rsqrt(tl.sum(x1 * x1 + x2 * x2, 1, keep_dims=True) / (2 * HALF) + epsilon)
        x1, x2 = x1 * inverse, x2 * inverse
    if grad is None:
        if weight is not None:
            x1, x2 = x1 * weight1, x2 * weight2
        y1, y2 = x1 * cos1 - x2 * sin1, x2 * cos2 + x1 * sin2
    else:
        grad1, grad2 = _halves(grad + at, mask, HALF)
        y1, y2 = grad1 * cos1 + grad2 * sin2, grad2 * cos2 - grad1 * sin1
        if weight is not None:
            y1, y2 = y1 * weight1, y2 * weight2
            along = tl.sum(y1 * x1 + y2 * x2, 1, keep_dims=True) / (2 * HALF)
            y1, y2 = (y1 - x1 * along) * inverse, (y2 - x2 * along) * inverse
    tl.store(out + at, y1, mask)
    tl.store(out + at + HALF, y2, mask)


@triton.jit
def _rotate(
    query, key, query_grad, key_grad, query_out, key_out, query_weight, key_weight, cos, sin, epsilon,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """One program takes BLOCK_HEADS heads of one token. Given the outputs' gradients, it writes the inputs'."""
    follow(OVERLAP)
    block, first_key = tl.program_id(1), tl.cdiv(QUERIES, BLOCK_HEADS)
    if block < first_key:
        _rotate_heads(query, query_grad, query_out, query_weight, cos, sin, block, epsilon, QUERIES, HALF, BLOCK)
    else:
        _rotate_heads(key, key_grad, key_out, key_weight, cos, sin, block - first_key, epsilon, KEYS, HALF, BLOCK)


def _launch(
    inputs: Any, grads: Any, cos: Tensor, sin: Tensor, norms: Norms | None, chip: Chip
) -> tuple[Tensor, Tensor]:
    query, key = (torch.empty_like(each) for each in grads or inputs)
    (tokens, queries, width), keys = query.shape, key.shape[1]
    _rotate[tokens, -(-queries // BLOCK_HEADS.value) - (-keys // BLOCK_HEADS.value)](
        *(inputs or (None, None)), *(grads or (None, None)), query, key, *(norms[:2] if norms else (None, None)), cos,
        sin, norms.epsilon if norms else 0.0, queries, keys, width // 2, triton.next_power_of_2(width // 2),
        num_warps=2, **overlapped(chip.hopper),
    )  # fmt: skip
    return query, key


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, norms: Norms | None, chip: Chip) -> Any:
        ctx.rest = cos, sin, norms, chip
        ctx.save_for_backward(*((query, key) if norms else ()))
        return _launch((query, key), None, *ctx.rest)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return *_launch(ctx.saved_tensors, [grad.contiguous() for grad in grads], *ctx.rest), None, None, None, None


def rotate(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, norms: Norms | None, chip: Chip
) -> tuple[Tensor, Tensor]:
    return _Rotate.apply(query.contiguous(), key.contiguous(), cos.contiguous(), sin.contiguous(), norms, chip)
