"""What describes a GEMM and its launch, and how a config is fitted to shared memory."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch

from ..operands import Activation

Kernel = Literal["grouped", "split_k", "hopper"]

# Bytes for each weight, scales included. bf16 stands for fp16 too. fp8_a8 is FP8 in a W8A8 GEMM.
WEIGHT_BYTES = {"bf16": 2.0, "fp32": 4.0, "fp8": 1.0, "nvfp4": 9 / 16, "mxfp4": 17 / 32, "fp8_a8": 1.0}
# The LoRA shrink can share the main loop only if its accumulator is one block of ranks, and this is the widest.
MAX_BLOCK_R = 32
# From here on, Triton 3.6 leaves a fused shrink's MMA in flight while the next load overwrites its operand.
MIN_BLOCK_M_UNSAFE_TO_FUSE = 64
# Allowed for what the compiler allocates besides the tiles.
SHARED_MEMORY_MARGIN = 1024
# A split of K must be whole steps of both the GEMM and its LoRA shrink, whose BLOCK_K is therefore at most this.
SPLIT_ALIGNMENT = 256


class GemmRole(NamedTuple):
    """Which of a layer's GEMMs this is."""

    name: str  # Its step in a tile table.
    dense: bool = False  # Of a dense layer. Otherwise the rows are sorted by expert.
    gather: bool = False  # The input has a row for each token, which the kernel gathers.
    transposed: bool = False  # It multiplies by the weight's other side, for an input gradient.
    w8a8: bool = False  # The input is quantized to FP8 first.


UP = GemmRole("up", gather=True)
DOWN = GemmRole("down")
DOWN_GRAD = GemmRole("down_grad", gather=True, transposed=True)
UP_GRAD = GemmRole("up_grad", transposed=True)
DENSE = GemmRole("dense", dense=True)
DENSE_GRAD = GemmRole("dense_grad", dense=True, transposed=True)
# The W8A8 form of each forward role, by that role's name. Gradients are never quantized.
W8A8_ROLES = {role.name: role._replace(name=f"{role.name}_a8", w8a8=True) for role in (UP, DOWN, DENSE)}
ROLES = {role.name: role for role in (UP, DOWN, DOWN_GRAD, UP_GRAD, DENSE, DENSE_GRAD, *W8A8_ROLES.values())}


class GemmProblem(NamedTuple):
    """All that the choice of a kernel and its tile depends on, besides the device."""

    role: GemmRole
    m: int  # The tokens of a dense layer, or the token-expert pairs.
    weight_shape: tuple[int, int, int]  # [E, N, K] as it is stored for the forward pass, whatever the role.
    weight_format: str  # As in `Weight`, and so is `parts`.
    parts: int
    dtype: torch.dtype  # Of the activations.
    rank: int  # Of the adapter, or 0.
    bias: bool
    activation: Activation | None
    hopper_layout: bool  # Whether the weight is stored as the Hopper kernel reads it. Other GPUs need not check.

    @property
    def rows_per_expert(self) -> float:
        """The mean, with M rounded down to three significant bits, which is finer than any table."""
        shift = max(0, self.m.bit_length() - 3)
        return max(1, self.m >> shift << shift) / self.weight_shape[0]

    @property
    def operand_format(self) -> str:
        """The key of WEIGHT_BYTES."""
        return "fp8_a8" if self.role.w8a8 else table_format(self.weight_format, self.dtype)


@dataclass(frozen=True)
class GemmConfig:
    """A GEMM kernel and its tile sizes."""

    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int
    swap_ab: bool = False  # The weight is the MMA's first operand, so that few rows waste little of an instruction.
    kernel: Kernel = "grouped"


@dataclass(frozen=True)
class LayerShape:
    """The sizes that name a tile table, as in vLLM.

    An MoE layer has `num_experts` of intermediate size `n`. A dense layer has no experts, and maps `k` to `n`.
    """

    num_experts: int
    n: int
    k: int = 0
    format: str = "bf16"  # A key of WEIGHT_BYTES.


def table_format(weight_format: str, dtype: torch.dtype) -> str:
    """Return the format that names the tile table of such weights, in a model of `dtype`."""
    if weight_format in ("plain", "bf16"):
        return "fp32" if dtype == torch.float32 else "bf16"
    return weight_format


def lora_block_r(rank: int) -> int:
    """Return how many ranks the grouped and split-K kernels take at a time. `tl.dot` needs at least 16."""
    return 16 if rank <= 16 else MAX_BLOCK_R


def fuses_lora_shrink(config: GemmConfig, format: str, rank: int) -> bool:
    """Return whether the LoRA shrink runs in the GEMM's main loop, and not as a launch of its own.

    Every N tile repeats a fused shrink, which only pays while the kernel waits for unquantized weights anyway.
    """
    return (
        config.kernel == "grouped"
        and rank <= MAX_BLOCK_R
        and config.block_m < MIN_BLOCK_M_UNSAFE_TO_FUSE
        and format in ("plain", "bf16", "fp32")
    )


def shared_memory_bytes(config: GemmConfig, format: str, rank: int, itemsize: int) -> int:
    """Return an upper bound on the grouped GEMM's shared memory. `itemsize` is that of the activations' dtype."""
    m = config.block_m
    n = config.block_n
    k = config.block_k
    block_r = lora_block_r(rank) if rank else 0
    weight_itemsize = min(WEIGHT_BYTES[format], itemsize)

    stage = m * k * (1 if format == "fp8_a8" else itemsize) + n * k * weight_itemsize
    if fuses_lora_shrink(config, format, rank):
        stage += block_r * k * itemsize
    dequantized_tile = 0
    if format == "fp8_a8":
        stage += 4 * (m + n)  # fp32 scales.
    elif weight_itemsize < itemsize:
        stage += 4 * (m + n + k)
        dequantized_tile = n * k * itemsize + n * k // 2
    main_loop = stage * config.num_stages + dequantized_tile
    epilogue = (m * n + (m + n) * block_r) * itemsize
    return int(max(main_loop, epilogue)) + SHARED_MEMORY_MARGIN


def fit_to_shared_memory(config: GemmConfig, limit: int, format: str, rank: int, itemsize: int) -> GemmConfig:
    """Give up pipeline stages, then `block_k`, then `block_m` and `block_n`, until the config fits in `limit` bytes."""
    while shared_memory_bytes(config, format, rank, itemsize) > limit:
        longest_side = max(config.block_m, config.block_n)
        if config.num_stages > 3:
            config = replace(config, num_stages=config.num_stages - 1)
        elif config.block_k > 64:
            config = replace(config, block_k=config.block_k // 2)
        elif longest_side > 128:
            config = replace(config, block_m=min(config.block_m, 128), block_n=min(config.block_n, 128))
        elif config.num_stages > 2:
            config = replace(config, num_stages=2)
        elif longest_side > 32:
            block_m = max(16, config.block_m // 2)
            block_n = max(32, config.block_n // 2)
            config = replace(config, block_m=block_m, block_n=block_n, num_warps=4)
        else:
            raise ValueError(f"No tile of the expert kernel fits in {limit} bytes of shared memory")
    return config


def fit_to_problem(config: GemmConfig, problem: GemmProblem, shared_memory: int) -> GemmConfig:
    """Return the config that is launched for `config`. The Hopper kernel's launcher fits its own stages."""
    if config.kernel == "hopper":
        return config
    rank = 0 if config.kernel == "split_k" else problem.rank  # Its main kernel has no LoRA.
    return fit_to_shared_memory(config, shared_memory, problem.operand_format, rank, problem.dtype.itemsize)
