"""Tile sizes for the matmul kernel: the heuristic, the shared-memory fit, and the pick from a table."""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

logger = logging.getLogger(__name__)

FUSED_RANK = 32
MOST_SPLITS = 8
WEIGHT_BYTES = {"bf16": 2.0, "fp32": 4.0, "fp8": 1.0, "nvfp4": 9 / 16, "mxfp4": 17 / 32, "fp8_a8": 1.0}


@dataclass(frozen=True)
class Tile:
    """`m` rows by `n` columns, `k` deep. `swap` makes the weight the tensor core's first operand.

    `kernel` is tiled, split (the same with the depth divided) or stream (Hopper's). Tables hold only the first.
    """

    m: int
    n: int
    k: int
    warps: int
    stages: int
    swap: bool = False
    kernel: str = "tiled"


@dataclass(frozen=True)
class Chip:
    """What the kernels need to know of a device. `shared_memory` is the bytes that one program may use."""

    name: str
    shared_memory: int
    native_fp8: bool = False
    hopper: bool = False
    processors: int = 132


@dataclass(frozen=True)
class Shape:
    """An expert layer of `experts` by `width`, or with no experts a dense one from `depth` to `width`.

    `format` is a key of WEIGHT_BYTES, where bf16 stands for fp16 too.
    """

    experts: int
    width: int
    depth: int = 0
    format: str = "bf16"


def rank_block(rank: int) -> int:
    return 16 if rank <= 16 else FUSED_RANK


def fuses_lora(tile: Tile, format: str, rank: int) -> bool:
    """Whether x @ a.T is accumulated in the weight's own loop. Otherwise it gets a pass of its own.

    Every column tile repeats it, which only pays while the kernel waits for unquantised weights anyway. From 64
    rows it is also unsafe: Triton 3.6 leaves the product in flight while the next load overwrites its operand.
    """
    return tile.kernel == "tiled" and rank <= FUSED_RANK and tile.m < 64 and format in ("plain", "bf16", "fp32")


def rank_tile(tile: Tile, rank: int, itemsize: int, rows_per_expert: float = 0) -> Tile:
    """For that pass. Few programs run it, so each keeps as much in flight as the smallest shared memory holds."""
    m, n = min(tile.m, 64), 64 if rank > FUSED_RANK else rank_block(rank)
    if tile.kernel == "stream" and tile.m <= 64 and rank <= 16:
        # It runs beside the weights' pass, which makes every load slow.
        return Tile(32, n, 256, 4, 3) if tile.m == 32 and rows_per_expert > 24 else Tile(16, n, 512, 4, 3)
    return Tile(m, n, 1 << (20480 // ((m + n) * itemsize)).bit_length() - 1, 4, 3)


def heuristic(step: str, rows_per_expert: float, shape: Shape) -> Tile:
    """Skinny, deep tiles while reading weights is the limit, and wide ones once tensor cores are."""
    if shape.format == "fp32":
        return Tile(16 if rows_per_expert <= 16 else 64, 64, 32, 4, 2)
    quantised = shape.format != "bf16"
    if not shape.experts and rows_per_expert <= 128:
        # One matrix has to fill the chip alone.
        return Tile(16 if shape.width <= 2048 else 32, 64, 128, 4, 4, True)
    if rows_per_expert <= 32:
        return Tile(16 if rows_per_expert <= 8 else 32, 128 if quantised else 64, 128, 4, 4 - quantised, True)
    if step.endswith("_a8"):
        return Tile(64, 128, 128, 4, 3)
    if shape.format == "fp8" and step.endswith("_grad"):
        return Tile(128, 128, 64, 8, 3)
    if rows_per_expert <= 96:
        return Tile(64, 128, 64, 4, 3, quantised)
    return Tile(128, 256, 64, 8, 3, "fp4" in shape.format)


def stored_as(step: str, shape: Shape) -> str:
    """The shape's format, or fp8_a8 for a step whose activations are FP8 too, which decodes nothing."""
    return "fp8_a8" if step.endswith("_a8") else shape.format


def shared_memory(tile: Tile, format: str, rank: int, itemsize: int) -> int:
    """An upper bound on the kernel's shared memory, which a test checks against the compiler for each target."""
    lora = rank_block(rank) if rank else 0
    weight_bytes = min(WEIGHT_BYTES[format], itemsize)
    stage = (tile.m + lora * fuses_lora(tile, format, rank)) * tile.k * itemsize + tile.n * tile.k * weight_bytes
    decoded = 0
    if format == "fp8_a8":
        stage += 4 * (tile.m + tile.n) - tile.m * tile.k * (itemsize - 1)
    elif weight_bytes < itemsize:
        stage += 4 * (tile.m + tile.n + tile.k)
        decoded = tile.n * tile.k * itemsize + tile.n * tile.k // 2
    epilogue = tile.m * tile.n * itemsize + (tile.m + tile.n) * lora * itemsize
    return int(max(stage * tile.stages + decoded, epilogue)) + 1024


def fit(tile: Tile, limit: int, format: str, rank: int, itemsize: int) -> Tile:
    """Give up pipeline stages, then depth, then width, until the tile fits in `limit` bytes."""
    while shared_memory(tile, format, rank, itemsize) > limit:
        if tile.stages > 3:
            tile = replace(tile, stages=tile.stages - 1)
        elif tile.k > 64:
            tile = replace(tile, k=tile.k // 2)
        elif max(tile.m, tile.n) > 128:
            tile = replace(tile, m=min(tile.m, 128), n=min(tile.n, 128))
        elif tile.stages > 2:
            tile = replace(tile, stages=2)
        elif max(tile.m, tile.n) > 32:
            tile = replace(tile, m=max(16, tile.m // 2), n=max(32, tile.n // 2), warps=4)
        else:
            raise ValueError(f"No tile of the expert kernel fits in {limit} bytes of shared memory")
    return tile


def split_depth(tile: Tile, rows: int, width: int, depth: int, chip: Chip) -> int:
    """How much of the depth one program sums, for about two programs on each multiprocessor."""
    programs = -(-rows // tile.m) * -(-width // tile.n)
    splits = min(MOST_SPLITS, max(1, 2 * chip.processors // programs))
    return -(-depth // (splits * 256)) * 256


def ring_stages(tile: Tile, depth: int, weight_bytes: int, itemsize: int, rank: int, chip: Chip) -> tuple[int, int]:
    """For the Hopper kernel: as many of the tile's stages as fit, and how many tiles' adapters they can span."""
    stage = (tile.n * weight_bytes + tile.m * itemsize) * tile.k + 4 * (tile.m + tile.n) + 32
    for stages in range(tile.stages, 1, -1):
        slots = -(-stages * tile.k // depth)
        if stages * stage + slots * 2 * rank * (tile.m + tile.n) + 64 * tile.n + 256 <= chip.shared_memory:
            break
    return stages, slots


@dataclass(eq=False)
class Tiles:
    """The tiles of one shape on one chip. `measured` maps a step to tiles by mean rows per expert.

    `say_source` is called at the first pick, which never comes for a layer that only the other matmuls run.
    """

    shape: Shape
    chip: Chip
    itemsize: int = 2
    measured: Mapping[str, Mapping[float, Tile]] = field(default_factory=dict)
    say_source: Callable[[], None] | None = None
    _picked: dict[tuple[str, int, int], Tile] = field(default_factory=dict)
    _said_shrunk: bool = False

    def pick(self, step: str, rows: int, rank: int) -> Tile:
        # Three significant bits are finer than any table, and keep the memo small.
        shift = max(0, rows.bit_length() - 3)
        key = step, max(1, rows >> shift << shift), rank
        if key not in self._picked:
            self._picked[key] = self._choose(*key)
        return self._picked[key]

    def _choose(self, step: str, rows: int, rank: int) -> Tile:
        if self.say_source and not self._picked:
            self.say_source()
        load = rows / max(1, self.shape.experts)
        if entries := self.measured.get(step):
            wanted = entries[min(entries, key=lambda measured: abs(math.log(measured / load)))]
        elif self.itemsize == 4 and not step.endswith("_a8"):
            # fp32 products run without tensor cores, whatever the weights. Large tiles would spill, and the driver sets
            # aside a kernel's spill for every thread that the chip can hold: gigabytes.
            wanted = heuristic(step, load, replace(self.shape, format="fp32"))
        else:
            wanted = heuristic(step, load, self.shape)
        tile = fit(wanted, self.chip.shared_memory, stored_as(step, self.shape), rank, self.itemsize)
        if tile != wanted and not self._said_shrunk:
            self._said_shrunk = True
            logger.warning(
                "%s has %d bytes of shared memory, so tiles shrink to fit: %s became %s.",
                self.chip.name, self.chip.shared_memory, wanted, tile,
            )  # fmt: skip
        return tile
