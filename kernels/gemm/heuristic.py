"""Which kernels can run a GEMM, and the kernel and tile that it gets where no table has measured it.

split_k   a dense forward pass with few rows
hopper    whatever else that kernel supports, on that GPU
grouped   the rest

The row limits below were tuned on an H100, for widths that are multiples of 256.
"""

from ..int_math import cdiv
from ..operands import DeviceInfo
from .config import GemmConfig, GemmProblem, Kernel, fit_to_shared_memory
from .grouped_tiles import grouped_tile, split_k_tile
from .hopper import support as hopper
from .hopper.support import hopper_config

# No table sends more rows than this to split-K, which writes each of its partial sums in fp32.
MAX_MEASURED_SPLIT_K_ROWS = 512
# Up to this many rows, one matrix has too few tiles to fill the GPU, so K is split too.
MAX_SPLIT_K_ROWS = 128
# For FP8 weights with bf16 activations, the Hopper kernel overtakes split-K sooner...
MAX_SPLIT_K_ROWS_FP8 = 64
# ...or later, if its tiles would be few and long. These bounds are the one shape, an o_proj, on which that was seen.
MAX_SPLIT_K_ROWS_FP8_LONG_K = 256
LONG_K_MAX_N = 2048
LONG_K_MIN_K = 4096
# ...or always, if its tiles are enough to fill the GPU without a split, or nearly so and short.
WIDE_MIN_N = 8192
SHORT_K_MIN_N = 5120
SHORT_K_MAX_K = 768

# The Hopper kernel takes small tiles up to here, where reading the weights is the limit, and 128 rows above.
MAX_SMALL_TILE_ROWS_PER_EXPERT = 24
MAX_SMALL_TILE_DENSE_ROWS = 1024
# A dense FP8 layer moves from 64 rows to 128 before that.
MAX_64_ROW_TILE_DENSE_ROWS_FP8 = 192
# Quantized experts with bf16 activations take 16 rows up to here, with two programs on an SM.
MAX_16_ROW_TILE_ROWS_PER_EXPERT = 8
MAX_64_ROW_TILE_ROWS_PER_EXPERT_FP4 = 48
# Above that, those in FP8 take 32 by 256, unless that would pad N.
MAX_WIDE_TILE_ROWS_PER_EXPERT_FP8 = 32
# W8A8 experts take 256 columns only above this. The main loop that suits that width needs a tile of over 64 rows, and
# has no masks.
MAX_NARROW_TILE_ROWS_PER_EXPERT_W8A8 = 96


def supported_kernels(problem: GemmProblem, device_info: DeviceInfo) -> list[Kernel]:
    """Return the kernels that can run the problem on the device."""
    kernels: list[Kernel] = ["grouped"]
    role = problem.role
    if role.dense and not role.transposed and problem.dtype.itemsize == 2 and problem.m <= MAX_MEASURED_SPLIT_K_ROWS:
        kernels.append("split_k")
    if device_info.hopper and hopper.supports(problem):
        kernels.append("hopper")
    return kernels


def can_run(config: GemmConfig, problem: GemmProblem, device_info: DeviceInfo) -> bool:
    """Return whether a table's config can run the problem, which may differ from the one that it was measured on."""
    if config.kernel not in supported_kernels(problem, device_info):
        return False
    return config.kernel != "hopper" or _tile(config) in map(_tile, hopper.configs_for(problem))


def _tile(config: GemmConfig) -> tuple[int, int, int]:
    return config.block_m, config.block_n, config.block_k


def heuristic_kernel(problem: GemmProblem, device_info: DeviceInfo) -> Kernel:
    """Choose a kernel without a table."""
    kernels = supported_kernels(problem, device_info)
    if "hopper" in kernels:
        return "split_k" if "split_k" in kernels and problem.m <= _max_split_k_rows(problem) else "hopper"
    # The grouped kernel is ahead only once tiles of 64 by 64 fill the GPU.
    has_few_tiles = cdiv(problem.m, 64) * cdiv(problem.weight_shape[1], 64) <= device_info.num_sms
    return "split_k" if "split_k" in kernels and (problem.m <= MAX_SPLIT_K_ROWS or has_few_tiles) else "grouped"


def heuristic_config(kernel: Kernel, problem: GemmProblem, device_info: DeviceInfo) -> GemmConfig:
    """Choose the tile of a kernel that supports the problem, without a table."""
    if kernel == "split_k":
        return fit_to_shared_memory(split_k_tile(problem), device_info.shared_memory, "bf16", rank=0, itemsize=2)
    if kernel == "hopper":
        if problem.weight_format.endswith("fp4") and not problem.role.transposed:
            return _hopper_fp4_config(problem)
        return _hopper_dense_config(problem) if problem.role.dense else _hopper_moe_config(problem)
    return grouped_tile(problem, device_info)


def _max_split_k_rows(problem: GemmProblem) -> int:
    """Return the rows above which the Hopper kernel is ahead."""
    if problem.operand_format != "fp8":
        return MAX_SPLIT_K_ROWS
    _, n, k = problem.weight_shape
    if n >= WIDE_MIN_N or (n >= SHORT_K_MIN_N and k <= SHORT_K_MAX_K):
        return 0
    return MAX_SPLIT_K_ROWS_FP8_LONG_K if n <= LONG_K_MAX_N and k >= LONG_K_MIN_K else MAX_SPLIT_K_ROWS_FP8


def _hopper_fp4_config(problem: GemmProblem) -> GemmConfig:
    """Choose the tile of a forward pass over 4-bit weights."""
    if problem.role.dense:
        return (
            hopper_config(128, 256, 128, 4) if problem.m > MAX_SMALL_TILE_DENSE_ROWS else hopper_config(32, 128, 256, 4)
        )
    if problem.rows_per_expert <= MAX_16_ROW_TILE_ROWS_PER_EXPERT:
        return hopper_config(16, 128, 256, 3)
    if problem.rows_per_expert <= MAX_SMALL_TILE_ROWS_PER_EXPERT:
        return hopper_config(32, 128, 256, 2)
    if problem.rows_per_expert <= MAX_64_ROW_TILE_ROWS_PER_EXPERT_FP4:
        return hopper_config(64, 256, 128, 5)
    return hopper_config(128, 256, 128, 4)


def _hopper_large_config(problem: GemmProblem) -> GemmConfig:
    return hopper_config(128, 256, 128, 3) if hopper.supports_deep_fp8_tile(problem) else hopper_config(128, 256, 64, 6)


def _hopper_dense_config(problem: GemmProblem) -> GemmConfig:
    if problem.role.transposed or problem.m > MAX_SMALL_TILE_DENSE_ROWS:
        return hopper_config(128, 128, 128, 6) if problem.role.w8a8 else _hopper_large_config(problem)
    if problem.weight_format != "fp8":
        return hopper_config(64, 128, 64, 7)
    if problem.m > MAX_64_ROW_TILE_DENSE_ROWS_FP8:
        return hopper_config(128, 128, 128, 4)
    return hopper_config(64, 128, 128, 5)


def _hopper_moe_config(problem: GemmProblem) -> GemmConfig:
    role = problem.role
    m = problem.m
    num_experts, n, _ = problem.weight_shape
    fp8 = problem.weight_format == "fp8"
    w8a16_forward = fp8 and not role.w8a8 and not role.transposed
    if w8a16_forward and m <= MAX_16_ROW_TILE_ROWS_PER_EXPERT * num_experts:
        return hopper_config(16, 128, 128, 3)
    if w8a16_forward and m <= MAX_WIDE_TILE_ROWS_PER_EXPERT_FP8 * num_experts and n % 256 == 0:
        return hopper_config(32, 256, 128, 3)
    if not role.transposed and m <= MAX_SMALL_TILE_ROWS_PER_EXPERT * num_experts:
        return hopper_config(32, 128, 128, 5) if fp8 else hopper_config(32, 128, 128, 4)
    if not role.w8a8:
        return _hopper_large_config(problem)
    if m > MAX_NARROW_TILE_ROWS_PER_EXPERT_W8A8 * num_experts and hopper.supports_unswapped_tile(problem):
        return hopper_config(128, 256, 128, 6)
    return hopper_config(128, 128, 128, 6)
