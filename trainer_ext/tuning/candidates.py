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
    GemmRole,
    LayerShape,
    fit_to_shared_memory,
    heuristic_config,
    operand_format,
)
from ..kernels.operands import DeviceInfo

# Every GEMM is measured with an adapter of this rank.
LORA_RANK = 16
FORWARD_TOKENS = (1, 8, 32, 64, 128, 256, 512, 1024, 2048, 4096, 16384)
BACKWARD_TOKENS = (256, 1024, 4096, 16384)
# W8A8 holds each K step's product in registers beside the accumulator, which leaves room for 64 outputs a thread.
MAX_W8A8_OUTPUTS_PER_WARP = 2048

# The arguments are block_m, block_n, block_k, num_warps and num_stages.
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
    GemmConfig(128, 128, 64, 4, 3, swap_ab=True),
    GemmConfig(128, 256, 64, 8, 3, swap_ab=True),
]
# Small tiles, with which one matrix can still fill the GPU.
DENSE_ONLY_CONFIGS = [
    GemmConfig(16, 32, 128, 2, 6),
    GemmConfig(16, 32, 256, 2, 4),
    GemmConfig(16, 64, 512, 4, 3, swap_ab=True),
]


def roles_to_tune(shape: LayerShape, device_info: DeviceInfo) -> dict[GemmRole, tuple[int, ...]]:
    """Return a layer's GEMMs, and the token counts at which each is measured."""
    forward = [UP, DOWN] if shape.num_experts else [DENSE]
    backward = [UP_GRAD, DOWN_GRAD] if shape.num_experts else [DENSE_GRAD]
    if shape.format == "fp8" and device_info.native_fp8:
        forward += [W8A8_ROLES[role.name] for role in forward]
    return dict.fromkeys(forward, FORWARD_TOKENS) | dict.fromkeys(backward, BACKWARD_TOKENS)


def candidate_configs(
    role: GemmRole, rows_per_expert: float, shape: LayerShape, device_info: DeviceInfo, itemsize: int
) -> list[GemmConfig]:
    """Return the configs to measure, fitted to the device. The first is the heuristic's."""
    configs = _suited_to_format(_suited_to_rows(rows_per_expert, shape), role, shape.format)
    format = operand_format(role, shape)
    fitted = (
        fit_to_shared_memory(config, device_info.shared_memory, format, LORA_RANK, itemsize)
        for config in (heuristic_config(role, rows_per_expert, shape), *configs)
    )
    return list(dict.fromkeys(fitted))


def _suited_to_rows(rows_per_expert: float, shape: LayerShape) -> list[GemmConfig]:
    """Return the configs whose `block_m` is near the rows. A dense layer takes smaller ones, for more programs."""
    if shape.num_experts:
        configs = CONFIGS
        min_block_m = min(rows_per_expert, 128 if shape.format == "bf16" else 64)
        max_block_m = max(16, 4 * rows_per_expert)
    else:
        configs = CONFIGS + DENSE_ONLY_CONFIGS
        min_block_m = min(rows_per_expert / 16, 64)
        max_block_m = max(16, rows_per_expert / 2)
    return [config for config in configs if min_block_m <= config.block_m <= max_block_m]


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
