"""The tiles of the grouped and split-K kernels where no table has measured them.

They were the fastest, or nearly so, on an H100 held to 99 KiB of shared memory, which most cards without tables have.
"""

import math
from dataclasses import replace

from ..int_math import cdiv
from ..operands import DeviceInfo
from .config import GemmConfig, GemmProblem, fit_to_problem

# A dense layer takes the largest tile that still gives this share of the SMs a program.
MIN_SM_SHARE = 0.75
# Up to this K, the deep steps of 4-bit experts with few rows would be too few to fill their pipeline.
MAX_SHORT_K = 1024


def swapped(block_m: int, block_n: int, block_k: int, num_warps: int, num_stages: int) -> GemmConfig:
    """Return a tile whose first MMA operand is the weight."""
    return GemmConfig(block_m, block_n, block_k, num_warps, num_stages, swap_ab=True)


LARGE_BF16_TILE = GemmConfig(128, 128, 64, 8, 3)
# It takes that one's place where shared memory allows.
WIDE_BF16_TILE = GemmConfig(128, 256, 64, 8, 3)
DEEP_FP4_TILE = swapped(16, 64, 256, 4, 3)
SHORT_FP4_TILE = swapped(16, 128, 128, 4, 3)

# By `tile_kind`, and then by the most mean rows per expert that a tile is for. Few rows wait for the weights, so they
# take deep steps. The limits leave room for experts with more rows than the mean, whose weights a second tile rereads.
MOE_TILES: dict[str, dict[float, GemmConfig]] = {
    "bf16": {
        10: swapped(16, 64, 128, 4, 3),
        24: swapped(32, 128, 64, 4, 3),
        96: GemmConfig(64, 128, 64, 4, 3),
        math.inf: LARGE_BF16_TILE,
    },
    "fp8": {
        10: swapped(16, 64, 128, 4, 3),
        24: swapped(32, 64, 128, 4, 3),
        64: swapped(64, 128, 64, 4, 3),
        math.inf: GemmConfig(128, 128, 64, 4, 3),
    },
    "fp8_grad": {10: swapped(16, 128, 128, 4, 3), math.inf: GemmConfig(128, 128, 64, 4, 3)},
    "fp8_a8": {10: swapped(16, 128, 128, 4, 3), 32: swapped(32, 128, 128, 4, 3), math.inf: swapped(64, 128, 128, 4, 3)},
    "fp4": {
        10: DEEP_FP4_TILE,
        24: swapped(32, 128, 128, 4, 3),
        256: swapped(64, 256, 64, 8, 3),
        math.inf: swapped(128, 128, 64, 4, 3),
    },
    "fp4_grad": {24: swapped(32, 128, 64, 4, 4), 48: swapped(64, 128, 64, 4, 3), math.inf: swapped(128, 128, 64, 4, 3)},
}
_SMALL_DENSE_TILES = [swapped(64, 64, 128, 4, 3), swapped(32, 64, 128, 4, 3), swapped(16, 64, 128, 4, 4)]
# By `tile_kind`, largest first.
DENSE_TILES = {
    "bf16": [LARGE_BF16_TILE, GemmConfig(64, 128, 64, 4, 4), *_SMALL_DENSE_TILES],
    "fp8": [swapped(128, 64, 64, 4, 3), *_SMALL_DENSE_TILES],
    "fp8_grad": [GemmConfig(128, 128, 64, 8, 3), _SMALL_DENSE_TILES[0]],
    "fp8_a8": [swapped(64, 128, 128, 4, 3), *_SMALL_DENSE_TILES],
    "fp4": [swapped(128, 128, 64, 4, 3), *_SMALL_DENSE_TILES],
    "fp4_grad": [swapped(128, 128, 64, 4, 3), _SMALL_DENSE_TILES[0]],
}
# Smallest first.
SPLIT_K_TILES = [replace(tile, kernel="split_k") for tile in reversed(_SMALL_DENSE_TILES)]


def tile_kind(problem: GemmProblem) -> str:
    """Return which of the main loops a 16-bit problem runs."""
    format = problem.operand_format
    kind = "fp4" if format.endswith("fp4") else format
    return f"{kind}_grad" if problem.role.transposed and kind != "bf16" else kind


def grouped_tile(problem: GemmProblem, device_info: DeviceInfo) -> GemmConfig:
    """Choose small M and deep K while memory-bound, and large tiles once compute-bound."""
    rows_per_expert = problem.rows_per_expert
    if problem.dtype.itemsize == 4 and not problem.role.w8a8:
        # fp32 products run without tensor cores, whatever the weights. Large tiles would spill, and the driver sets
        # aside a kernel's spill for every thread that the GPU can hold: gigabytes.
        block_m = 16 if rows_per_expert <= 16 else 64
        return GemmConfig(block_m, 64, 32, num_warps=4, num_stages=2)
    kind = tile_kind(problem)
    if problem.role.dense:
        tiles = DENSE_TILES[kind]
        tile = next((tile for tile in tiles if _fills_gpu(tile, problem, device_info)), tiles[-1])
    else:
        tile = next(tile for max_rows, tile in MOE_TILES[kind].items() if rows_per_expert <= max_rows)
    if tile == DEEP_FP4_TILE and problem.weight_shape[2] <= MAX_SHORT_K:
        return SHORT_FP4_TILE
    if kind == "bf16" and tile == LARGE_BF16_TILE and _fills_gpu(WIDE_BF16_TILE, problem, device_info):
        fits = fit_to_problem(WIDE_BF16_TILE, problem, device_info.shared_memory) == WIDE_BF16_TILE
        return WIDE_BF16_TILE if fits else tile
    return tile


def split_k_tile(problem: GemmProblem) -> GemmConfig:
    """Choose the split-K kernel's first tile that holds all the rows, or else its largest."""
    return next((tile for tile in SPLIT_K_TILES if problem.m <= tile.block_m), SPLIT_K_TILES[-1])


def _fills_gpu(tile: GemmConfig, problem: GemmProblem, device_info: DeviceInfo) -> bool:
    num_experts, rows, columns = problem.weight_shape
    m = int(problem.rows_per_expert)
    num_programs = (
        num_experts * cdiv(m, tile.block_m) * cdiv(columns if problem.role.transposed else rows, tile.block_n)
    )
    return 2 * m > tile.block_m and num_programs >= MIN_SM_SHARE * device_info.num_sms
