"""The skinny GEMM's kernel for any GPU, dtype and shape."""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..int_math import cdiv
from ..launch import gdc_launch_dependents, gdc_wait, launch, pdl_options
from ..operands import DeviceInfo, Projection
from ..quant.quant import WeightPointers, load_weight_tile
from .grouped import _wait_for_wgmma, max_fp8_tile_columns
from .skinny_common import MAX_SPLITS, choose, find_projection, new_partials, projection_arguments, scale_block


class LoopConfig(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    num_splits: int
    num_warps: int
    num_stages: int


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
    WAIT_EACH_STEP: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Compute one split's share of `x @ weight.T + lora_scale * (x @ lora_a.T) @ lora_b + bias`.

    Grid: (splits, N blocks of all the projections, M blocks).
    PDL: lets the next kernel start, loads LoRA's B, and then waits.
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


def _loop_config(m: int, n: int, itemsize: int, device_info: DeviceInfo) -> LoopConfig:
    block_m = 16 if m <= 16 and not device_info.hopper else 64
    num_splits = min(MAX_SPLITS, max(1, 2 * device_info.num_sms // (cdiv(n, 64) * cdiv(m, block_m))))
    if itemsize == 4:
        return LoopConfig(16, 64, 32, num_splits, 4, 2)
    return LoopConfig(block_m, 64, 128, num_splits, 4, 3)


def portable_gemm(x: Tensor, projections: Sequence[Projection], device_info: DeviceInfo) -> Tensor:
    """Return the partial sums, as [splits, M, the sum of the widths]."""
    arguments = projection_arguments(projections)
    widths = arguments["widths"]
    weight = projections[0].weight
    m, k = x.shape
    config = _loop_config(m, sum(widths), x.itemsize, device_info)
    scale_rows, scale_columns = scale_block(weight)
    block_k = config.block_k
    if weight.format == "fp8":
        block_k = min(block_k, max_fp8_tile_columns(scale_columns))
    k_per_split = cdiv(k, config.num_splits * block_k) * block_k
    out = new_partials(x, cdiv(k, k_per_split), m, widths)
    num_n_blocks = sum(cdiv(n, config.block_n) for n in widths)
    launch(_skinny_gemm_kernel, len(out), num_n_blocks, cdiv(m, config.block_m))(
        x_ptr=x,
        **arguments,
        out_ptr=out,
        M=m,
        K_PER_SPLIT=k_per_split,
        STRIDE_SCALE_ROW=0 if weight.scale is None else weight.scale.stride(1),
        WEIGHT_FORMAT=weight.format,
        SCALE_ROWS=scale_rows,
        SCALE_COLUMNS=scale_columns,
        NATIVE_FP8=device_info.native_fp8,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_K=block_k,
        NUM_STAGES=config.num_stages,
        WAIT_EACH_STEP=device_info.hopper and weight.format != "plain" and x.itemsize == 2,
        num_warps=config.num_warps,
        num_stages=config.num_stages,
        **pdl_options(device_info.hopper),
    )
    return out
