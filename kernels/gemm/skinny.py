"""The skinny GEMM, for decode: one launch projects a few rows by several weights, with their adapters and biases.

K is split to fill the GPU, and the result is each split's partial sum, which the next kernel adds as it loads them.
LoRA is linear, so a program expands the shrink of its own split, and needs nothing from another.
`hopper/skinny.py` has a second kernel, for the fewest rows, which also takes experts.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..int_math import cdiv, next_power_of_2
from ..launch import gdc_launch_dependents, gdc_wait, launch, pdl_options
from ..operands import DeviceInfo, Projection, Weight
from ..pending_sum import PendingSum
from ..prefetch import prefetch_rows, prefetch_rows_in_bulk
from ..quant.quant import WeightPointers, load_weight_tile
from ..quant.quant_ref import SCALE_BLOCKS
from .grouped import _wait_for_wgmma, fp8_scale_block
from .skinny_tiles import choose, find_projection

MAX_SPLITS = 8
MAX_ROWS = 128
MAX_REGISTER_ROWS = 16
MAX_EXPERT_TOKENS = 4
MAX_TOP_K = 32
K_MULTIPLE = 32
MAX_RANK = 64
# The values in 16 bytes of a weight.
RUNS = {"plain": 8, "fp8": 16, "nvfp4": 32, "mxfp4": 32}


class LoopConfig(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    num_splits: int
    num_warps: int
    num_stages: int


class RegisterConfig(NamedTuple):
    block_n: int
    num_warps: int
    num_steps: int


class RegisterFlags(NamedTuple):
    """How the Hopper kernel loads a weight."""

    WEIGHT_FORMAT: str
    SCALE_ROWS: int
    SCALE_COLUMNS: int
    BLOCK_N: int
    RUN: int  # The adjacent values of K that a thread takes in a step. They are 16 bytes of the weight.
    RAGGED: bool  # K ends within a split.


@triton.jit(do_not_specialize=["M"])
def _skinny_gemm_kernel(
    x_ptr,  # [M, K]
    weight_ptrs,  # This and the next eight have an entry for each projection. See operands.Weight for the first three.
    scale_ptrs,
    global_scale_ptrs,
    bias_ptrs,  # [N], or None
    lora_a_ptrs,  # [rank, K], or None for no LoRA
    lora_b_ptrs,  # [rank, N]
    lora_scales,
    ranks,
    widths,  # N
    out_ptr,  # [splits, M, the sum of the widths]
    M,
    K: tl.constexpr,
    K_PER_SPLIT: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    STRIDE_SCALE_ROW: tl.constexpr,
    WEIGHT_FORMAT: tl.constexpr,
    WEIGHT_PARTS: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    SCALE_COLUMNS: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_R: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    PREFETCH: tl.constexpr,
    WAIT_EACH_STEP: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Compute one split's share of `x @ weight.T + lora_scale * (x @ lora_a.T) @ lora_b + bias`.

    Grid: (splits, N blocks of all the projections, M blocks).
    PDL: lets the next kernel start, prefetches its weights, and then waits.
    """
    dtype: tl.constexpr = x_ptr.dtype.element_ty
    HAS_LORA: tl.constexpr = lora_a_ptrs is not None
    gdc_launch_dependents(USE_PDL)
    split = tl.program_id(0)
    index, first_n, out_offset, out_width = find_projection(widths, BLOCK_N)
    N = choose(widths, index)
    offs_n = tl.multiple_of(first_n, BLOCK_N) + tl.arange(0, BLOCK_N)
    n_mask = offs_n < N
    rows = tl.program_id(2) * BLOCK_M + tl.arange(0, BLOCK_M)
    row_mask = rows < M
    weight = WeightPointers(
        data=choose(weight_ptrs, index),
        scale=None if scale_ptrs is None else choose(scale_ptrs, index),
        global_scale=None if global_scale_ptrs is None else choose(global_scale_ptrs, index),
        part_rows=N // WEIGHT_PARTS,
        stride_row=K if WEIGHT_FORMAT == "plain" or WEIGHT_FORMAT == "fp8" else K // 8,
        stride_column=1,
        stride_scale_row=STRIDE_SCALE_ROW,
    )
    k_begin = split * K_PER_SPLIT
    if HAS_LORA:
        rank = choose(ranks, index)
        offs_r = tl.arange(0, BLOCK_R)
        lora_a_ptr = choose(lora_a_ptrs, index)
        lora_scale = choose(lora_scales, index)
        shrink_acc = tl.zeros((BLOCK_M, BLOCK_R), tl.float32)
    if PREFETCH:
        SPLIT_BYTES: tl.constexpr = ROW_BYTES * K_PER_SPLIT // K
        prefetch_rows_in_bulk(weight.data, first_n, N, ROW_BYTES, split * SPLIT_BYTES, BLOCK_N, SPLIT_BYTES)
        if WEIGHT_FORMAT == "fp8":
            scale_row = first_n // SCALE_ROWS
            first_byte = 4 * (k_begin // SCALE_COLUMNS)
            prefetch_rows(weight.scale, scale_row, tl.cdiv(N, SCALE_ROWS), 4 * STRIDE_SCALE_ROW, first_byte, 1, 256)
        elif scale_ptrs is not None:
            NUM_SCALES: tl.constexpr = K_PER_SPLIT // SCALE_COLUMNS
            prefetch_rows(weight.scale, first_n, N, STRIDE_SCALE_ROW, k_begin // SCALE_COLUMNS, BLOCK_N, NUM_SCALES)
        if HAS_LORA:
            prefetch_rows(lora_a_ptr, 0, tl.maximum(rank, 1), 2 * K, 2 * k_begin, BLOCK_R, 2 * K_PER_SPLIT)
    if HAS_LORA:
        b_ptrs = choose(lora_b_ptrs, index) + offs_r[None, :] * N + offs_n[:, None]
        b = tl.load(b_ptrs, (offs_r < rank)[None, :] & n_mask[:, None], other=0.0)
    gdc_wait(USE_PDL)

    # The weight is the MMA's first operand, so that few rows waste little of an instruction.
    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for k_done in tl.range(0, K_PER_SPLIT, BLOCK_K, num_stages=NUM_STAGES):
        _wait_for_wgmma(WAIT_EACH_STEP)
        k_start = tl.multiple_of(k_begin + k_done, BLOCK_K)
        offs_k = k_start + tl.arange(0, BLOCK_K)
        k_mask = offs_k < K
        x = tl.load(x_ptr + rows[:, None] * K + offs_k[None, :], row_mask[:, None] & k_mask[None, :], other=0.0)
        w = load_weight_tile(
            weight,
            rows=offs_n,
            row_mask=n_mask if K % K_PER_SPLIT == 0 else offs_n < tl.where(k_start < K, N, 0),
            first_column=k_start,
            num_columns=K,
            COLUMNS=BLOCK_K,
            WEIGHT_FORMAT=WEIGHT_FORMAT,
            SCALE_ROWS=SCALE_ROWS,
            SCALE_COLUMNS=SCALE_COLUMNS,
            NATIVE_FP8=NATIVE_FP8,
            dtype=dtype,
        )
        acc = tl.dot(w, tl.trans(x), acc, input_precision="ieee")
        if HAS_LORA:
            a_ptrs = lora_a_ptr + offs_r[None, :] * K + offs_k[:, None]
            a = tl.load(a_ptrs, (offs_r < rank)[None, :] & k_mask[:, None], other=0.0)
            # Scaled in the loop, so that both MMAs have finished before the next load overwrites x.
            shrink_acc += tl.dot(x, a, input_precision="ieee") * lora_scale

    if HAS_LORA:
        acc = tl.dot(b, tl.trans(shrink_acc.to(dtype)), acc, input_precision="ieee")
    if bias_ptrs is not None:
        bias = tl.load(choose(bias_ptrs, index) + offs_n, offs_n < tl.where(split == 0, N, 0), other=0.0)
        acc += bias.to(tl.float32)[:, None]
    out_ptrs = out_ptr + (split * M + rows[None, :]) * out_width + out_offset + offs_n[:, None]
    tl.store(out_ptrs, acc, row_mask[None, :] & n_mask[:, None])


def _scale_block(weight: Weight) -> tuple[int, int]:
    """Return the rows and columns of one scale. FP8's usual block stays, so that a narrow projection still merges."""
    is_usual = weight.format != "fp8" or weight.block == SCALE_BLOCKS["fp8"]
    return weight.block if is_usual else fp8_scale_block(weight)


def _projection_arguments(projections: Sequence[Projection]) -> dict[str, Any]:
    """Return the arguments that describe the projections to either kernel."""
    weights = [each.weight for each in projections]
    first = weights[0]
    # A projection without an adapter gets another's, with a rank of 0.
    some_lora = next((each.lora for each in projections if each.lora), None)
    loras = [each.lora or some_lora for each in projections] if some_lora else []
    ranks = tuple(each.lora_rank for each in projections)
    is_4_bit = first.format.endswith("fp4")
    return {
        "weight_ptrs": tuple(each.data.view(torch.int32) if is_4_bit else each.data for each in weights),
        "scale_ptrs": None if first.scale is None else tuple(each.scale for each in weights),
        "global_scale_ptrs": None if first.global_scale is None else tuple(each.global_scale for each in weights),
        "bias_ptrs": None if projections[0].bias is None else tuple(each.bias for each in projections),
        "lora_a_ptrs": tuple(lora.a for lora in loras) or None,
        "lora_b_ptrs": tuple(lora.b for lora in loras) or None,
        "lora_scales": tuple(float(lora.scale) for lora in loras) or None,
        "ranks": ranks,
        "widths": tuple(weight.shape[1] for weight in weights),
        "K": first.shape[2],
        "STRIDE_SCALE_ROW": 0 if first.scale is None else first.scale.stride(1),
        "WEIGHT_PARTS": first.parts,
        "BLOCK_R": max(16, next_power_of_2(max(ranks))),
    }


def _new_partials(x: Tensor, num_splits: int, m: int, widths: Sequence[int]) -> Tensor:
    return x.new_empty(num_splits, m, sum(widths), dtype=x.dtype if num_splits == 1 else torch.float32)


def _loop_config(m: int, n: int, k: int, itemsize: int, device_info: DeviceInfo) -> LoopConfig:
    block_m = 16 if m <= 16 and not device_info.hopper else 64
    num_splits = min(MAX_SPLITS, max(1, 2 * device_info.num_sms // (cdiv(n, 64) * cdiv(m, block_m))))
    if itemsize == 4:
        return LoopConfig(16, 64, 32, num_splits, 4, 2)
    return LoopConfig(block_m, 64, 128, num_splits, 4, 3)


def _launch_loop(x: Tensor, projections: Sequence[Projection], device_info: DeviceInfo) -> Tensor:
    arguments = _projection_arguments(projections)
    widths = arguments["widths"]
    weight = projections[0].weight
    m, k = x.shape
    config = _loop_config(m, sum(widths), k, x.itemsize, device_info)
    scale_rows, scale_columns = _scale_block(weight)
    block_k = config.block_k
    if weight.format == "fp8":
        block_k = min(block_k, max(32, scale_columns & -scale_columns))
    k_per_split = cdiv(k, config.num_splits * block_k) * block_k
    out = _new_partials(x, cdiv(k, k_per_split), m, widths)
    row_bytes = weight.data.stride(1) * weight.data.itemsize
    num_n_blocks = sum(cdiv(n, config.block_n) for n in widths)
    launch(_skinny_gemm_kernel, len(out), num_n_blocks, cdiv(m, config.block_m))(
        x_ptr=x,
        **arguments,
        out_ptr=out,
        M=m,
        K_PER_SPLIT=k_per_split,
        ROW_BYTES=row_bytes,
        WEIGHT_FORMAT=weight.format,
        SCALE_ROWS=scale_rows,
        SCALE_COLUMNS=scale_columns,
        NATIVE_FP8=device_info.native_fp8,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_K=block_k,
        NUM_STAGES=config.num_stages,
        PREFETCH=device_info.hopper and row_bytes % 16 == 0 and x.itemsize == 2,
        WAIT_EACH_STEP=device_info.hopper and weight.format != "plain" and x.itemsize == 2,
        num_warps=config.num_warps,
        num_stages=config.num_stages,
        **pdl_options(device_info.hopper),
    )
    return out


def _register_config(k: int, format: str, is_down: bool) -> RegisterConfig:
    steps = cdiv(k, 16 * RUNS[format])  # With four warps.
    if is_down and steps <= 3:
        return RegisterConfig(64, 4, steps)
    if format == "plain":
        return RegisterConfig(32, 4 if k <= 2048 else 8, 4)
    return RegisterConfig(64, 4 if k <= 4096 else 8, 2 if format == "fp8" else 1)


def register_gemm(
    x: Tensor, projections: Sequence[Projection], topk_ids: Tensor | None = None, gather: bool = False
) -> Tensor:
    from .hopper.skinny import _register_gemm_kernel

    arguments = _projection_arguments(projections)
    widths = arguments["widths"]
    weight = projections[0].weight
    num_experts, _, k = weight.shape
    num_tokens, top_k = (len(x), 1) if topk_ids is None else topk_ids.shape
    m = num_tokens * top_k
    block_m = 8 if num_tokens <= 8 else 16
    config = _register_config(k, weight.format, topk_ids is not None and not gather)
    run = RUNS[weight.format]
    k_per_split = config.num_steps * config.num_warps * 4 * run
    out = _new_partials(x, cdiv(k, k_per_split), m, widths)
    num_n_blocks = sum(cdiv(n, config.block_n) for n in widths)
    launch(_register_gemm_kernel, len(out), num_n_blocks, cdiv(m, block_m) if topk_ids is None else m)(
        x_ptr=x,
        **arguments,
        expert_ids_ptr=topk_ids,
        out_ptr=out,
        M=m,
        num_experts=num_experts,
        stride_scale_expert=0 if weight.scale is None or topk_ids is None else weight.scale.stride(0),
        K_PER_SPLIT=k_per_split,
        TOP_K=top_k,
        GATHER=gather,
        BLOCK_M=block_m,
        FLAGS=RegisterFlags(weight.format, *_scale_block(weight), config.block_n, run, k % k_per_split != 0),
        num_warps=config.num_warps,
        launch_pdl=True,
    )
    return out


def _layout_obstacle(projection: Projection) -> str | None:
    tensors = [*projection.weight.tensors().values(), *projection.lora_tensors(), projection.bias]
    if not all(each is None or each.is_contiguous() for each in tensors):
        return "their weights are not contiguous"
    if projection.lora_rank > MAX_RANK:
        return f"their LoRA rank is over {MAX_RANK}"
    return None


def obstacle(projections: Sequence[Projection]) -> str | None:
    """Return why one launch cannot run these dense projections, or None."""
    kinds = {(weight.format, _scale_block(weight), weight.parts, bias is None) for weight, _, bias in projections}
    if len(kinds) > 1:
        return "they differ in their weight format or in having a bias"
    return next(filter(None, map(_layout_obstacle, projections)), None)


def _suits_register_kernel(x: Tensor, projections: Sequence[Projection], device_info: DeviceInfo) -> bool:
    """Return whether the Hopper kernel can run them. Each of a warp's slices and tiles must have one scale a row."""

    def suits(weight: Weight) -> bool:
        _, n, k = weight.shape
        has_whole_slices = weight.format != "fp8" or _scale_block(weight)[1] % 64 == 0
        return k % K_MULTIPLE == 0 and has_whole_slices and (weight.parts == 1 or n % (weight.parts * 64) == 0)

    return device_info.hopper and x.dtype == torch.bfloat16 and all(suits(each.weight) for each in projections)


def is_skinny(x: Tensor, projections: Sequence[Projection]) -> bool:
    """Return whether this GEMM is the quickest for dense projections of `x` [M, K]."""
    has_dtype = all(lora is None or lora.a.dtype == x.dtype for _, lora, _ in projections)
    return has_dtype and len(x) <= MAX_ROWS


def skinny_gemm(x: Tensor, projections: Sequence[Projection], device_info: DeviceInfo) -> PendingSum:
    """Return the projections of contiguous `x` [M, K], side by side. No kernel in flight may write their operands."""
    if len(x) <= MAX_REGISTER_ROWS and _suits_register_kernel(x, projections, device_info):
        return PendingSum(register_gemm(x, projections), x.dtype)
    return PendingSum(_launch_loop(x, projections, device_info), x.dtype)


def supports_experts(x: Tensor, topk_ids: Tensor, projections: Sequence[Projection], device_info: DeviceInfo) -> bool:
    """Return whether `skinny_expert_gemm` can run these projections, and is quicker than sorting the tokens."""
    is_small = len(x) <= MAX_EXPERT_TOKENS and topk_ids.shape[1] <= MAX_TOP_K
    has_layout = not any(map(_layout_obstacle, projections))
    return is_small and has_layout and _suits_register_kernel(x, projections, device_info)


def skinny_expert_gemm(x: Tensor, topk_ids: Tensor, projection: Projection, gather: bool) -> PendingSum:
    """Return a row for each token-expert pair. So has `x`, or with `gather` a row for each token.

    Without `gather`, the ids are read before the PDL wait, so this must come after a launch with it.
    """
    return PendingSum(register_gemm(x, [projection], topk_ids, gather), x.dtype)
