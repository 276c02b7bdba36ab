"""When a projection leaves the tiled matmul and its tables: for the split one, or for Hopper's streaming one."""

from functools import cache

import torch

from .operands import Activation, Projection
from .tiles import Chip, Tile, fit

SPLIT_ROWS = 128


def special_tile(
    step: str, rows: int, dtype: torch.dtype, projection: Projection, activation: Activation | None, chip: Chip
) -> Tile | None:
    """`step` is named as in the tables."""
    experts, high, long = projection.weight.data.shape
    width, plain = long if step.endswith("_grad") else high, projection.weight.format == "plain"
    streams, most_split = chip.hopper and dtype == torch.bfloat16 and _streams(projection, activation), SPLIT_ROWS
    if streams and step == "dense" and not plain:
        # Streaming wins early, unless its tiles would be few and deep.
        most_split = 256 if high <= 2048 and long >= 4096 else 64
    if step in ("dense", "dense_a8") and rows <= most_split and dtype.itemsize == 2:
        return _split(chip.shared_memory)
    if not streams:
        return None
    if step in ("up", "down") and not plain and 256 <= rows <= 32 * experts and width % 256 == 0:
        tile = _stream(32, 256, 128, 3)
    elif step.endswith("_grad") or rows > (1024 if step.startswith("dense") else 24 * experts):
        wide = width % 256 == 0 and rows > 96 * experts and not step.startswith("dense")
        tile = _stream(128, 256 if wide else 128, 128, 6) if step.endswith("_a8") else _stream(128, 256, 64, 6)
    elif plain:
        tile = _stream(64 if step.startswith("dense") else 32, 128, 64, 7)
    elif step.startswith("dense") and rows > 192:
        tile = _stream(128, 128, 128, 4)
    else:
        # With few tiles, narrow ones share the weights out more evenly.
        tile = _stream(64 if step.startswith("dense") else 32, 128, 128, 5)
    return None if width % tile.n else tile


@cache
def _split(shared_memory: int) -> Tile:
    return fit(Tile(64, 64, 128, 4, 3, True, "split"), shared_memory, "bf16", 0, 2)


@cache
def _stream(m: int, n: int, k: int, stages: int) -> Tile:
    return Tile(m, n, k, 12, stages, True, "stream")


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
