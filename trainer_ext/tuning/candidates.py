"""Which of a layer's GEMMs are tuned, at which sizes, and with which configs."""

from dataclasses import replace

from ..kernels.gemm.config import (
    DENSE,
    DENSE_GRAD,
    DOWN,
    DOWN_GRAD,
    UP,
    UP_GRAD,
    W8A8_ROLES,
    GemmConfig,
    GemmProblem,
    GemmRole,
    LayerShape,
    fit_to_problem,
)
from ..kernels.gemm.grouped_tiles import DENSE_TILES, MOE_TILES, SPLIT_K_TILES, tile_kind
from ..kernels.gemm.heuristic import heuristic_config, supported_kernels
from ..kernels.gemm.hopper import support as hopper
from ..kernels.gemm.selector import GemmSelector
from ..kernels.operands import DeviceInfo

# Every GEMM is measured with an adapter of this rank.
LORA_RANK = 16
FORWARD_TOKENS = (1, 8, 32, 64, 128, 256, 512, 1024, 2048, 4096, 16384)
BACKWARD_TOKENS = (256, 1024, 4096, 16384)
# W8A8 holds each K step's product in registers beside the accumulator, which leaves room for 64 outputs a thread.
MAX_W8A8_OUTPUTS_PER_WARP = 2048

# The grouped kernel's. The arguments are block_m, block_n, block_k, num_warps and num_stages.
CONFIGS = [
    GemmConfig(16, 64, 128, 4, 3, swap_ab=True),
    GemmConfig(16, 64, 128, 4, 5, swap_ab=True),
    GemmConfig(16, 64, 256, 4, 3, swap_ab=True),
    GemmConfig(16, 128, 128, 4, 3, swap_ab=True),
    GemmConfig(16, 128, 128, 4, 4, swap_ab=True),
    GemmConfig(16, 128, 64, 4, 4, swap_ab=True),
    GemmConfig(16, 256, 64, 4, 3, swap_ab=True),
    GemmConfig(16, 256, 128, 8, 3, swap_ab=True),
    GemmConfig(32, 64, 128, 4, 3, swap_ab=True),
    GemmConfig(32, 128, 64, 4, 4, swap_ab=True),
    GemmConfig(32, 128, 128, 4, 3, swap_ab=True),
    GemmConfig(64, 64, 128, 4, 3, swap_ab=True),
    GemmConfig(64, 128, 64, 4, 4, swap_ab=True),
    GemmConfig(64, 128, 128, 4, 3, swap_ab=True),
    GemmConfig(64, 128, 64, 4, 4),
    GemmConfig(64, 128, 128, 4, 3),
    GemmConfig(64, 256, 64, 4, 3),
    GemmConfig(64, 256, 64, 8, 3, swap_ab=True),
    GemmConfig(128, 128, 64, 4, 3),
    GemmConfig(128, 128, 64, 8, 3),
    GemmConfig(128, 128, 64, 8, 4),
    GemmConfig(128, 256, 64, 8, 3),
    GemmConfig(128, 256, 64, 8, 4),
    GemmConfig(128, 64, 64, 4, 3, swap_ab=True),
    GemmConfig(128, 128, 64, 4, 3, swap_ab=True),
    GemmConfig(128, 128, 64, 8, 3, swap_ab=True),
    GemmConfig(128, 256, 64, 8, 3, swap_ab=True),
]
# Small tiles, with which one matrix can still fill the GPU.
DENSE_ONLY_CONFIGS = [
    GemmConfig(16, 32, 128, 2, 6),
    GemmConfig(16, 32, 256, 2, 4),
    GemmConfig(16, 64, 512, 4, 3, swap_ab=True),
]
# Above this many rows per expert the tensor cores are the limit, and the grouped kernel is far behind the Hopper one.
MAX_ROWS_TO_RIVAL_HOPPER = 32
MAX_DENSE_ROWS_TO_RIVAL_HOPPER = 1024


def roles_to_tune(shape: LayerShape, device_info: DeviceInfo) -> dict[GemmRole, tuple[int, ...]]:
    """Return a layer's GEMMs, and the token counts at which each is measured."""
    forward = [UP, DOWN] if shape.num_experts else [DENSE]
    backward = [UP_GRAD, DOWN_GRAD] if shape.num_experts else [DENSE_GRAD]
    if shape.format == "fp8" and device_info.native_fp8:
        forward += [W8A8_ROLES[role.name] for role in forward]
    return dict.fromkeys(forward, FORWARD_TOKENS) | dict.fromkeys(backward, BACKWARD_TOKENS)


def candidate_configs(problem: GemmProblem, selector: GemmSelector, quick: bool = False) -> list[GemmConfig]:
    """Return the configs to measure, as they would be launched, for every kernel that supports the problem.

    Each kernel's first is the heuristic's. Those of the table in use are included, so that a new table is no slower.
    """
    device_info = selector.device_info
    kernels = supported_kernels(problem, device_info)
    configs = [heuristic_config(kernel, problem, device_info) for kernel in kernels]
    if not quick or selector.table.kind != "nearest":
        configs += selector.measured_configs(problem).values()
    if not quick:
        grouped = CONFIGS + (DENSE_ONLY_CONFIGS if problem.role.dense else [])
        configs += _suited_to_format(_suited_to_rows(grouped, problem), problem.role, selector.shape.format)
    configs += _quick_candidates(problem, device_info)
    if "split_k" in kernels:
        configs += [config for config in SPLIT_K_TILES if min(problem.m / 2, 64) <= config.block_m <= problem.m]
    if "hopper" in kernels:
        configs += _hopper_candidates(problem)
    return list(dict.fromkeys(fit_to_problem(config, problem, device_info.shared_memory) for config in configs))


def _quick_candidates(problem: GemmProblem, device_info: DeviceInfo) -> list[GemmConfig]:
    """Return the grouped kernel's few tiles that are likeliest to beat the heuristic's.

    They are what the heuristic takes at other sizes, and so cost no compilation of their own.
    """
    if problem.dtype.itemsize == 4:
        return []
    max_rows = MAX_DENSE_ROWS_TO_RIVAL_HOPPER if problem.role.dense else MAX_ROWS_TO_RIVAL_HOPPER
    if problem.rows_per_expert > max_rows and "hopper" in supported_kernels(problem, device_info):
        return []
    kind = tile_kind(problem)
    if not problem.role.dense:
        return _suited_to_rows(list(MOE_TILES[kind].values()), problem)
    return _suited_to_rows(DENSE_TILES[kind], problem)


def _suited_to_rows(configs: list[GemmConfig], problem: GemmProblem) -> list[GemmConfig]:
    """Return the configs whose `block_m` is near the rows. A dense layer takes smaller ones, for more programs."""
    rows_per_expert = problem.rows_per_expert
    if problem.role.dense:
        min_block_m = min(rows_per_expert / 16, 64)
        max_block_m = max(16, rows_per_expert / 2)
    else:
        min_block_m = min(rows_per_expert, 128 if problem.operand_format == "bf16" else 64)
        max_block_m = max(16, 4 * rows_per_expert)
    return [config for config in configs if min_block_m <= config.block_m <= max_block_m]


def _hopper_candidates(problem: GemmProblem) -> list[GemmConfig]:
    """Return the Hopper kernel's tiles, less those that would be mostly empty or far more than the GPU needs."""
    rows_per_expert = problem.rows_per_expert
    min_block_m = min(rows_per_expert / (32 if problem.role.dense else 2), 128)
    max_block_m = max(32, 4 * rows_per_expert)
    return [config for config in hopper.configs_for(problem) if min_block_m <= config.block_m <= max_block_m]


def _suited_to_format(configs: list[GemmConfig], role: GemmRole, format: str) -> list[GemmConfig]:
    """Drop or adapt the configs that a weight format cannot run well."""
    if format == "bf16":
        return configs
    if format == "fp32":
        # Without tensor cores, large tiles spill.
        return [
            replace(config, block_n=min(config.block_n, 128), block_k=32, num_stages=2, swap_ab=False)
            for config in configs
            if config.block_m <= 64
        ]
    if role.w8a8:
        configs = [
            replace(config, block_k=128)  # One scale block.
            for config in configs
            if config.block_m * config.block_n <= MAX_W8A8_OUTPUTS_PER_WARP * config.num_warps
        ]
    else:
        # Without swap-AB, a dequantized tile goes back through shared memory, which only many rows repay.
        configs = [
            config
            for config in configs
            if config.swap_ab or (format == "fp8" and config.block_m == 128) or config.block_n == 32
        ]
    if format == "fp8":
        # The launcher would cut a tile down to one scale block along the weight's stored rows.
        configs = [config for config in configs if (config.block_n if role.transposed else config.block_k) <= 128]
    return configs
