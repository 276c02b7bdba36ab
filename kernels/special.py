"""When a projection leaves the tiled matmul and its tables: for the split one, or for Hopper's streaming one."""

import torch

from .operands import Activation, Projection
from .tiles import Chip, Tile

SPLIT_ROWS = 128


def special_tile(
    step: str, rows: int, dtype: torch.dtype, projection: Projection, activation: Activation | None, chip: Chip
) -> Tile | None:
    """`step` is named as in the tables."""
    weight = projection.weight
    if step in ("dense", "dense_a8") and rows <= SPLIT_ROWS and dtype.itemsize == 2:
        return Tile(16 if rows <= 16 else 32 if rows <= 32 else 64, 64, 128, 4, 3, True, "split")
    if not (chip.hopper and dtype == torch.bfloat16 and _streams(projection, activation)):
        return None
    tile = _stream_tile(step, rows / len(weight.data), weight.format)
    return tile if tile and weight.data.shape[2 if step.endswith("_grad") else 1] % tile.n == 0 else None


def _streams(projection: Projection, activation: Activation | None) -> bool:
    weight, lora, bias = projection
    (_, high, long), rank = weight.data.shape, lora.a.shape[1] if lora else 0
    blocked = weight.format == "fp8" and weight.block == (128, 128) and weight.scale.is_contiguous()  # type: ignore[union-attr]
    return (
        (blocked or weight.format == "plain")
        and high % (256 if activation or weight.parts == 2 else 128) == long % 128 == rank % 8 == 0
        and rank <= 64
        and bias is None
        and (activation is None or activation.kind == "swiglu")
        and weight.data.is_contiguous()
        and weight.data.data_ptr() % 16 == 0
    )


def _stream_tile(step: str, load: float, format: str) -> Tile | None:
    if format == "plain":
        return Tile(128, 256, 64, 12, 4, True, "stream") if load > 32 else None
    if step.endswith("_a8"):
        return Tile(32 if load <= 16 else 128, 128, 128, 12, 6, True, "stream")
    if step.endswith("_grad") or load > 48:
        return Tile(128, 256, 64, 12, 6, True, "stream")
    return Tile(32 if load <= 16 else 64, 128, 128, 12, 6, True, "stream")
