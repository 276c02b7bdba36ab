"""One projection as kernel launches: the adapter's narrow pass, and the matmul that suits the tile."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .codes_triton import round_to_fp8
from .matmul_triton import tiled
from .operands import NO_ACTIVATION, Activation, Lora, Projection, Weight
from .pairs_triton import Pairs
from .plans import Later
from .splits_triton import sum_splits
from .tiles import Chip, Tile, fuses_lora, rank_tile, split_depth


@dataclass(frozen=True)
class Step:
    """How one matmul reads.

    Rows are sorted by expert, and `gather` reads them by token instead. `transposed` multiplies by the weight's other
    side, for an input gradient.
    """

    gather: bool = False
    transposed: bool = False
    activation: Activation | None = None


STEPS = {
    "up": Step(gather=True, activation=Activation()),
    "down": Step(),
    "down_grad": Step(gather=True, transposed=True),
    "up_grad": Step(transposed=True),
    "dense": Step(),
    "dense_grad": Step(transposed=True),
}


class Product(NamedTuple):
    """`pre` is the activation's input and `low` is `scale * x @ a.T`. They are kept for backward on request."""

    out: Tensor
    pre: Tensor | None
    low: Tensor | None


def matmul(
    x: Tensor, projection: Projection, pairs: Pairs | None, step: Step, tile: Tile, chip: Chip,
    *, keep: bool = False, fp8_activations: bool = False, later: Later | None = None,
) -> Product:  # fmt: skip
    """Apply a projection to contiguous `x`. Its adapter must be packed. With no `pairs`, there is one expert.

    If `low` can be had without the rest, the call that fills `out` is left in `later`.
    """
    weight, lora, bias = projection
    _, width, depth = weight.shape
    if step.transposed:
        width, bias, lora = depth, None, lora and lora.transposed()
    rows, activation = (x if pairs is None else pairs.order).shape[0], step.activation or NO_ACTIVATION
    out = x.new_empty(rows, width // 2 if step.activation and activation.gated else width)
    rounded = round_to_fp8(x, chip, early=step.gather) if fp8_activations else None
    if tile.kernel == "split":
        return _split(x, rounded, weight, lora, bias, out, tile, chip, keep)

    pre, low = x.new_empty(rows, width) if keep and step.activation else None, None
    a, b, lora_scale = lora or (None, None, None)
    if a is not None:
        rank = a.shape[1]
        fused = fuses_lora(tile, weight.format, rank)
        low = x.new_empty(rows, rank) if keep or not fused else None
        if not fused:
            narrow = rank_tile(tile, rank, x.itemsize, rows / len(weight.data))
            tiled(x, Weight(a), low, pairs, narrow, chip, gather=step.gather, out_scale=lora_scale)
            a = None
    if tile.kernel == "stream":
        from .stream_triton import stream

        x, x_scales = rounded or (x, None)
        rest = partial(stream, x, x_scales, weight, b, low, pre, out, pairs, tile, chip, step.gather, step.transposed)
    else:
        rest = partial(
            tiled, x, weight, out, pairs, tile, chip, gather=step.gather, transposed=step.transposed,
            activation=activation, rounded=rounded, bias=bias, a=a, b=b, low=low, lora_scale=lora_scale, pre=pre,
            early=a is None and b is not None,
        )  # fmt: skip
    if later is None or a is not None:
        rest()
    else:
        later.append(rest)
    return Product(out, pre, low)


def _split(
    x: Tensor, rounded: tuple[Tensor, Tensor] | None, weight: Weight, lora: Lora | None, bias: Tensor | None,
    out: Tensor, tile: Tile, chip: Chip, keep: bool,
) -> Product:  # fmt: skip
    """Few rows times one matrix cannot fill the chip, so programs also divide the depth."""
    span = split_depth(tile, out.shape[0], out.shape[1], x.shape[1], chip)
    splits, narrow, low = -(-x.shape[1] // span), None, None
    parts = x.new_empty(splits, *out.shape, dtype=torch.float32)
    tiled(x, weight, parts, None, tile, chip, rounded=rounded, span=span)
    if lora:
        rank = lora.a.shape[1]
        narrow, low = parts.new_empty(splits, len(x), rank), x.new_empty(len(x), rank) if keep else None
        small = rank_tile(Tile(16, tile.n, tile.k, 4, 3), rank, x.itemsize)
        tiled(x, Weight(lora.a), narrow, None, small, chip, span=span, out_scale=lora.scale, early=True)
    sum_splits(parts, narrow, lora and lora.b, bias, low, out, chip)
    return Product(out, None, low)
