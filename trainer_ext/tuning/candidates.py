"""Which steps are tuned, at which sizes, and with which tiles."""

from ..kernels.tiles import Chip, Shape, Tile, fit, heuristic, stored_as

RANK = 16
FORWARD_TOKENS = (1, 8, 32, 64, 128, 256, 512, 1024, 2048, 4096, 16384)
BACKWARD_TOKENS = (256, 1024, 4096, 16384)

SKINNY = [(64, 128, 4, 3), (64, 128, 4, 5), (64, 256, 4, 3), (128, 128, 4, 3), (128, 128, 4, 4), (128, 64, 4, 4),
          (256, 64, 4, 3), (256, 128, 8, 3)]  # fmt: skip
MIDDLE = [(64, 128, 4, 3), (128, 64, 4, 4), (128, 128, 4, 3)]
POOL = [
    *(Tile(16, *sides, True) for sides in SKINNY),
    *(Tile(m, *sides, True) for m in (32, 64) for sides in MIDDLE),
    Tile(64, 128, 64, 4, 4), Tile(64, 128, 128, 4, 3), Tile(64, 256, 64, 4, 3), Tile(64, 256, 64, 8, 3, True),
    Tile(128, 128, 64, 4, 3), Tile(128, 128, 64, 8, 3), Tile(128, 128, 64, 8, 4), Tile(128, 256, 64, 8, 3),
    Tile(128, 256, 64, 8, 4), Tile(128, 128, 64, 4, 3, True), Tile(128, 256, 64, 8, 3, True),
]  # fmt: skip
NARROW = [Tile(16, 32, 128, 2, 6), Tile(16, 32, 256, 2, 4), Tile(16, 64, 512, 4, 3, True)]


def steps(shape: Shape, chip: Chip) -> dict[str, tuple[int, ...]]:
    """Each step's name in a table, and the token counts at which it is measured."""
    forward = ["up", "down"] if shape.experts else ["dense"]
    rounded = [f"{step}_a8" for step in forward if shape.format == "fp8" and chip.native_fp8]
    return {**dict.fromkeys(forward + rounded, FORWARD_TOKENS), **{f"{s}_grad": BACKWARD_TOKENS for s in forward}}


def candidates(step: str, load: float, shape: Shape, chip: Chip, itemsize: int) -> list[Tile]:
    """For `load` rows per expert. The first is the heuristic's."""
    if shape.experts:
        fitting = [
            tile for tile in POOL if min(load, 128 if shape.format == "bf16" else 64) <= tile.m <= max(16, 4 * load)
        ]
    else:
        fitting = [tile for tile in POOL + NARROW if min(load / 16, 64) <= tile.m <= max(16, load / 2)]
    if shape.format == "fp32":
        fitting = [Tile(tile.m, min(tile.n, 128), 32, tile.warps, 2) for tile in fitting if tile.m <= 64]
    elif step.endswith("_a8"):
        # Each scale needs a product of its own, 128 deep, in registers beside the sum.
        fitting = [Tile(t.m, t.n, 128, t.warps, t.stages, t.swap) for t in fitting if t.m * t.n <= 2048 * t.warps]
    elif shape.format != "bf16":
        # Unswapped, a decoded tile goes back through shared memory, which only many rows repay.
        fitting = [tile for tile in fitting if tile.swap or (tile.m, shape.format) == (128, "fp8") or tile.n == 32]
    if shape.format == "fp8":
        fitting = [tile for tile in fitting if (tile.n if step.endswith("_grad") else tile.k) <= 128]
    tiles = [heuristic(step, load, shape), *fitting]
    return list(dict.fromkeys(fit(tile, chip.shared_memory, stored_as(step, shape), RANK, itemsize) for tile in tiles))
