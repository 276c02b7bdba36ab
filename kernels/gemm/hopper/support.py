"""What the Hopper GEMM can run, and with which tiles. This needs no Triton, so that `doctor` can ask anywhere."""

from collections.abc import Sequence

import torch

from ...operands import Activation, Weight
from ...quant.quant_ref import SCALE_BLOCKS
from ..config import GemmConfig, GemmProblem

# N and K are multiples of this, so that the masks of a ragged tile never split a copy of 16 bytes.
SIZE_MULTIPLE = 32
# Gate and up are each a multiple of this, the K step of an input gradient, so that no step spans the scales of both.
PART_MULTIPLE = 64
# A 4-bit weight's stored rows are multiples of this long, so that its scales are copied in whole words.
FP4_COLUMN_MULTIPLE = 64
# Up to this rank, the LoRA expand is one block with shared memory of its own. Larger ranks pass through the stages.
MAX_SLOT_RANK = 64
TMA_ALIGNMENT = 16
SCALE_ALIGNMENT = 4
# Layers of up to this many experts share a compiled kernel.
MIN_BLOCK_E = 128
# Three warpgroups.
NUM_WARPS = 12
# The kernels in this package have a main loop for each.
FORMATS = ("plain", "fp8", "nvfp4", "mxfp4")


def hopper_config(block_m: int, block_n: int, block_k: int, max_stages: int) -> GemmConfig:
    """Return a config of this kernel, which runs with as many of the stages as fit."""
    return GemmConfig(block_m, block_n, block_k, NUM_WARPS, max_stages, swap_ab=True, kernel="hopper")


def has_hopper_layout(weight: Weight) -> bool:
    """Return whether TMA can read the weight, and its scales are contiguous and of the format's usual blocks."""
    data = weight.data
    scale = weight.scale
    if not data.is_contiguous() or data.data_ptr() % TMA_ALIGNMENT != 0:
        return False
    if scale is None:
        return True
    if weight.global_scale is not None and not weight.global_scale.is_contiguous():
        return False
    usual_blocks = weight.block == SCALE_BLOCKS[weight.format]
    return usual_blocks and scale.is_contiguous() and scale.data_ptr() % SCALE_ALIGNMENT == 0


def supports(problem: GemmProblem) -> bool:
    """Return whether the kernel can run the problem, on a GPU that has it."""
    return (
        problem.dtype == torch.bfloat16
        and problem.weight_format in FORMATS
        and problem.hopper_layout
        and has_aligned_sizes(problem.weight_shape, problem.weight_format, problem.parts, problem.activation)
    )


def has_aligned_sizes(weight_shape: Sequence[int], format: str, parts: int, activation: Activation | None) -> bool:
    _, rows, columns = weight_shape
    has_two_parts = parts == 2 or (activation is not None and activation.parts == 2)
    row_multiple = 2 * PART_MULTIPLE if has_two_parts else SIZE_MULTIPLE
    column_multiple = FP4_COLUMN_MULTIPLE if format.endswith("fp4") else SIZE_MULTIPLE
    return rows % row_multiple == 0 and columns % column_multiple == 0


def is_ragged(weight_shape: Sequence[int], parts: int, transposed: bool, block_n: int) -> bool:
    """Return whether N, K or a part of the weight ends within a tile or a scale block, which takes masks."""
    _, rows, columns = weight_shape
    scale_rows, scale_columns = SCALE_BLOCKS["fp8"]
    n = columns if transposed else rows
    whole_blocks = rows % (parts * scale_rows) == 0 and columns % scale_columns == 0
    return not whole_blocks or n % block_n != 0


def supports_unswapped_tile(problem: GemmProblem) -> bool:
    """Return whether W8A8 can take 128 by 256, whose main loop has no masks and the plainest epilogue."""
    interleaved = problem.activation is not None and problem.activation.layout == "interleaved"
    ragged = is_ragged(problem.weight_shape, problem.parts, False, 256)
    return not (ragged or interleaved or problem.bias or problem.rank > MAX_SLOT_RANK)


def supports_deep_fp8_tile(problem: GemmProblem) -> bool:
    """Return whether FP8 weights and bf16 activations can take 128 by 256 in whole scale blocks, in three stages."""
    spans_parts = problem.role.transposed and problem.weight_shape[1] % (problem.parts * 128) != 0
    return problem.operand_format == "fp8" and problem.rank <= 16 and not spans_parts


def programs_per_sm(config: GemmConfig) -> int:
    """Return how many programs share an SM. With few rows, one has too few warps to hide dequantizing's latencies."""
    return 2 if config.block_m <= 32 and config.block_n == 128 and config.num_stages <= 3 else 1


def leaves_room_for_shrink(config: GemmConfig) -> bool:
    """Return whether a program of `lora_shrink.SMALL_SHRINK` fits on an SM beside those of this config."""
    return config.kernel == "hopper" and config.block_m <= (16 if programs_per_sm(config) == 2 else 32)


def reorders_k(config: GemmConfig) -> bool:
    """Return whether the tile sums K in another order than the rest: see `fp4_decode.py`."""
    return config.block_k == 256


def configs_for(problem: GemmProblem) -> list[GemmConfig]:
    """Return the tiles for a problem that the kernel supports. Its register budgets and layouts allow only these."""
    large = [hopper_config(128, 256, 64, 6)]
    if supports_deep_fp8_tile(problem):
        large.append(hopper_config(128, 256, 128, 3))
    if problem.role.transposed:
        return large
    if problem.weight_format.endswith("fp4"):
        return [
            hopper_config(16, 128, 256, 3),
            hopper_config(32, 128, 256, 4 if problem.role.dense else 2),
            hopper_config(32, 128, 128, 3),
            hopper_config(32, 256, 128, 4),
            hopper_config(64, 256, 128, 5),
            hopper_config(128, 256, 128, 4),
        ]
    if problem.weight_format == "plain":
        return [hopper_config(32, 128, 128, 4), hopper_config(32, 128, 64, 7), hopper_config(64, 128, 64, 7), *large]
    configs = [hopper_config(32, 128, 128, 5), hopper_config(64, 128, 128, 5)]
    if problem.role.w8a8:
        configs.append(hopper_config(128, 128, 128, 6))
        if supports_unswapped_tile(problem):
            configs.append(hopper_config(128, 256, 128, 6))
    else:
        configs += [hopper_config(16, 128, 128, 3), hopper_config(128, 128, 128, 4), *large]
        if problem.weight_shape[1] % 256 == 0:
            configs.append(hopper_config(32, 256, 128, 3))
    return configs
