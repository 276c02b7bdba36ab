"""Which kernels can run a GEMM, and the kernel and tile that it gets where no table has measured it.

split_k   a dense forward pass with few rows
hopper    whatever else that kernel supports, on that GPU
grouped   the rest

The row limits below were tuned on an H100, for widths that are multiples of 256.
"""

from ..operands import DeviceInfo
from .config import GemmConfig, GemmProblem, Kernel, fit_to_shared_memory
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
# FP8 experts with bf16 activations take 32 by 256 in this range. Below it, tiles are so few that 128 columns share the
# weights out more evenly among the SMs. They also win wherever 256 would pad N.
MIN_WIDE_TILE_ROWS_FP8 = 256
MAX_WIDE_TILE_ROWS_PER_EXPERT_FP8 = 32
# W8A8 experts take 256 columns only above this. The main loop that suits that width needs a tile of over 64 rows, and
# has no masks.
MAX_NARROW_TILE_ROWS_PER_EXPERT_W8A8 = 96

# The grouped kernel's ranges, in mean rows per expert. Reading weights is the limit in the small ones, and the tensor
# cores above them.
MAX_ROWS_TINY = 8
MAX_ROWS_SMALL = 32
MAX_ROWS_MEDIUM = 96
# Up to this many rows, a dense layer takes small tiles, because its one matrix has to fill the GPU alone.
MAX_DENSE_ROWS_SMALL = 128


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
    if "split_k" in kernels and problem.m <= _max_split_k_rows(problem, "hopper" in kernels):
        return "split_k"
    return "hopper" if "hopper" in kernels else "grouped"


def heuristic_config(kernel: Kernel, problem: GemmProblem, device_info: DeviceInfo) -> GemmConfig:
    """Choose the tile of a kernel that supports the problem, without a table."""
    if kernel == "split_k":
        config = GemmConfig(64, 64, 128, num_warps=4, num_stages=3, swap_ab=True, kernel="split_k")
        return fit_to_shared_memory(config, device_info.shared_memory, "bf16", rank=0, itemsize=2)
    if kernel == "hopper":
        if problem.weight_format.endswith("fp4") and not problem.role.transposed:
            return _hopper_fp4_config(problem)
        return _hopper_dense_config(problem) if problem.role.dense else _hopper_moe_config(problem)
    return _grouped_config(problem)


def _max_split_k_rows(problem: GemmProblem, hopper_supported: bool) -> int:
    if not hopper_supported or problem.operand_format != "fp8":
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
    if problem.rows_per_expert <= MAX_SMALL_TILE_ROWS_PER_EXPERT:
        return hopper_config(32, 256, 128, 4)
    return hopper_config(128, 256, 128, 4)


def _hopper_dense_config(problem: GemmProblem) -> GemmConfig:
    if problem.role.transposed or problem.m > MAX_SMALL_TILE_DENSE_ROWS:
        return hopper_config(128, 128, 128, 6) if problem.role.w8a8 else hopper_config(128, 256, 64, 6)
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
    in_wide_tile_range = MIN_WIDE_TILE_ROWS_FP8 <= m <= MAX_WIDE_TILE_ROWS_PER_EXPERT_FP8 * num_experts
    if w8a16_forward and in_wide_tile_range and n % 256 == 0:
        return hopper_config(32, 256, 128, 3)
    if not role.transposed and m <= MAX_SMALL_TILE_ROWS_PER_EXPERT * num_experts:
        return hopper_config(32, 128, 128, 5) if fp8 else hopper_config(32, 128, 64, 7)
    if not role.w8a8:
        return hopper_config(128, 256, 64, 6)
    if m > MAX_NARROW_TILE_ROWS_PER_EXPERT_W8A8 * num_experts and hopper.supports_unswapped_tile(problem):
        return hopper_config(128, 256, 128, 6)
    return hopper_config(128, 128, 128, 6)


def _grouped_config(problem: GemmProblem) -> GemmConfig:
    """Choose small M and deep K while memory-bound, and large tiles once compute-bound."""
    role = problem.role
    rows_per_expert = problem.rows_per_expert
    format = problem.weight_format
    if problem.dtype.itemsize == 4 and not role.w8a8:
        # fp32 products run without tensor cores, whatever the weights. Large tiles would spill, and the driver sets
        # aside a kernel's spill for every thread that the GPU can hold: gigabytes.
        block_m = 16 if rows_per_expert <= 16 else 64
        return GemmConfig(block_m, 64, 32, num_warps=4, num_stages=2)
    quantized = format != "plain"
    if role.dense and rows_per_expert <= MAX_DENSE_ROWS_SMALL:
        block_m = 16 if problem.weight_shape[1] <= 2048 else 32
        return GemmConfig(block_m, 64, 128, num_warps=4, num_stages=4, swap_ab=True)
    if rows_per_expert <= MAX_ROWS_SMALL:
        block_m = 16 if rows_per_expert <= MAX_ROWS_TINY else 32
        if format == "mxfp4" and block_m == 16:
            return GemmConfig(block_m, 64, 256, num_warps=4, num_stages=3, swap_ab=True)
        if quantized:
            return GemmConfig(block_m, 128, 128, num_warps=4, num_stages=3, swap_ab=True)
        return GemmConfig(block_m, 64, 128, num_warps=4, num_stages=4, swap_ab=True)
    if role.w8a8:
        return GemmConfig(64, 128, 128, num_warps=4, num_stages=3)
    if format == "fp8" and role.transposed:
        return GemmConfig(128, 128, 64, num_warps=8, num_stages=3)
    if rows_per_expert <= MAX_ROWS_MEDIUM:
        return GemmConfig(64, 128, 64, num_warps=4, num_stages=3, swap_ab=quantized)
    if format == "mxfp4":
        return GemmConfig(128, 128, 64, num_warps=4, num_stages=3, swap_ab=True)
    return GemmConfig(128, 256, 64, num_warps=8, num_stages=3, swap_ab=format == "nvfp4")
