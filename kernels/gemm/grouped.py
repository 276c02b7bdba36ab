"""The portable grouped GEMM: any GPU, shape and weight format, with LoRA, bias and activation fused.

A dense layer is one group. The same kernel computes a separate LoRA shrink, and the partial sums of split-K.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..int_math import cdiv, next_power_of_2
from ..launch import gdc_launch_dependents, gdc_wait, launch, pdl_options
from ..moe.activation import NO_ACTIVATION, activate
from ..moe.permute import SortedTokens, max_m_tiles
from ..operands import Activation, DeviceInfo, Weight
from ..quant import quant_ref
from ..quant.quant import (
    ACTIVATION_GROUP_SIZE,
    QuantizedActivations,
    WeightPointers,
    fp4_dot,
    load_fp8_scales,
    load_weight_tile,
)
from .config import GemmConfig, lora_block_r
from .ready_counters import acquire

# Programs that run together cover this many M tiles, so that both operands are found in L2.
GROUP_M = tl.constexpr(8)
# Stands for an FP8 scale block that spans a whole row or part, so that each layer size needs no kernel of its own.
UNBOUNDED_SCALE_BLOCK = 2**20
# `fp4_dot` makes four MMAs of a step, and each needs a K of 16.
MIN_BLOCK_K_FOR_FP4_DOT = 64
# Layers of up to this many experts share a compiled kernel.
MIN_BLOCK_E = 256


@triton.jit
def _dot(a, b, acc, SWAP_AB: tl.constexpr):
    """Return `acc + a @ b`. With SWAP_AB, `acc` is transposed, and `b` is the MMA's first operand."""
    if SWAP_AB:
        acc = tl.dot(tl.trans(b), tl.trans(a), acc, input_precision="ieee")
    else:
        acc = tl.dot(a, b, acc, input_precision="ieee")
    return acc


@triton.jit
def _wait_for_wgmma(ENABLED: tl.constexpr):
    """Wait for Hopper's running MMAs, which may still be reading the dequantized weight from registers.

    ptxas before 13.3 lets a loop's next step overwrite those (triton-lang/triton#11781).
    """
    if ENABLED:
        tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0; // $0", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def _find_expert(expert_offsets_ptr, num_experts, M, num_n_tiles, BLOCK_M: tl.constexpr, BLOCK_E: tl.constexpr):
    """Return this program's expert, that expert's first and end row, and the program's tile among that expert's."""
    tile = tl.program_id(0)
    if expert_offsets_ptr is None:
        expert = tl.zeros_like(tile)
        first_row = tl.zeros_like(tile)
        end_row = M
    else:
        experts = tl.arange(0, BLOCK_E)
        first_rows = tl.load(expert_offsets_ptr + experts, experts < num_experts, other=0)
        end_rows = tl.load(expert_offsets_ptr + experts + 1, experts < num_experts, other=0)
        tiles_per_expert = tl.cdiv(end_rows - first_rows, BLOCK_M) * num_n_tiles
        is_earlier = (tl.cumsum(tiles_per_expert, 0) <= tile) & (experts < num_experts)
        expert = tl.sum(is_earlier.to(tl.int32))
        # A spare program finds `num_experts` here, and so an empty range.
        first_row = tl.load(expert_offsets_ptr + expert)
        end_row = tl.load(expert_offsets_ptr + tl.minimum(expert + 1, num_experts))
        tile -= tl.sum(tl.where(is_earlier, tiles_per_expert, 0))
    return expert, first_row, end_row, tile


@triton.jit(do_not_specialize=["M", "top_k"])
def _grouped_gemm_kernel(
    x_ptr,  # [M, K], or with GATHER [T, K]
    x_fp8_ptr,  # For W8A8, x in E4M3. Otherwise None.
    x_scale_ptr,  # For W8A8, [rows of x, K / 128]
    weight_ptr,  # [E, N, K], or with TRANSPOSED [E, K, N]. See operands.Weight for it and its scales.
    weight_scale_ptr,
    global_scale_ptr,
    bias_ptr,  # [E, N], or None
    lora_a_ptr,  # [E, rank, K] to fuse the LoRA shrink, or None
    lora_b_ptr,  # [E, rank, N], or None for no LoRA
    lora_shrunk_ptr,  # [M, rank]: an optional output if the shrink is fused, and otherwise an input
    preact_ptr,  # Optional output, [M, N]: the activation's input
    out_ptr,  # [M, N], or [M, N / 2] under a gated activation, or [splits, M, N] for split-K
    sorted_ids_ptr,  # [M], or None for a dense layer
    expert_offsets_ptr,  # [E + 1], or None for a dense layer
    x_ready_ptr,  # This and the next are optional: see ready_counters.py.
    out_ready_ptr,
    M,
    num_experts,
    top_k,
    N,
    K,
    k_per_split,  # None without split-K
    rank,
    lora_scale,  # For a fused shrink
    out_scale,  # Optional factor on the result
    part_rows,  # Stored rows in each part of the weight
    stride_weight_expert,
    stride_weight_row,  # For a 4-bit weight, in bytes
    stride_weight_column,
    stride_scale_expert,
    stride_scale_row,
    GATHER: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    WEIGHT_FORMAT: tl.constexpr,
    WEIGHT_PARTS: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    SCALE_COLUMNS: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_E: tl.constexpr,
    SWAP_AB: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    USE_FP4_DOT: tl.constexpr,
    WAIT_EACH_STEP: tl.constexpr,
    DEFER_WAIT: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Compute `activation(x @ weight[e].T + lora_shrunk @ lora_b[e] + bias[e])` for the rows of each expert e.

    Grid: (an upper bound on the tiles, K splits). One program computes BLOCK_M rows of one expert by BLOCK_N columns.
    Where gate and up are concatenated, it takes BLOCK_N / 2 matching columns of each. Spare programs return at once.
    PDL: waits at the start or, with DEFER_WAIT, after the main loop, which then overlaps the previous kernel. With
    `x_ready_ptr`, only the last program waits, so that this kernel cannot end before the previous one.
    """
    dtype: tl.constexpr = x_ptr.dtype.element_ty
    HALF_N: tl.constexpr = BLOCK_N // 2
    W8A8: tl.constexpr = x_fp8_ptr is not None
    FUSED_SHRINK: tl.constexpr = lora_a_ptr is not None
    gdc_wait(USE_PDL and not DEFER_WAIT and x_ready_ptr is None)
    gdc_launch_dependents(USE_PDL)
    if x_ready_ptr is not None and tl.program_id(0) == tl.num_programs(0) - 1:
        gdc_wait(USE_PDL)

    # Find this program's tile.
    num_n_tiles = tl.cdiv(N, BLOCK_N)
    expert, first_row, end_row, tile = _find_expert(expert_offsets_ptr, num_experts, M, num_n_tiles, BLOCK_M, BLOCK_E)
    if first_row >= end_row:
        return
    first_m_tile = tile // (GROUP_M * num_n_tiles) * GROUP_M
    group_size_m = tl.minimum(tl.cdiv(end_row - first_row, BLOCK_M) - first_m_tile, GROUP_M)
    tile_in_group = tile % (GROUP_M * num_n_tiles)
    m_tile = first_m_tile + tile_in_group % group_size_m
    n_tile = tile_in_group // group_size_m

    rows = first_row + m_tile * BLOCK_M + tl.arange(0, BLOCK_M)
    row_mask = rows < end_row
    # Clamped, so that loads by row need no mask. In int64, because M * N can pass 2**31.
    rows = tl.minimum(rows, end_row - 1).to(tl.int64)
    x_rows = rows
    if GATHER:
        x_rows = (tl.load(sorted_ids_ptr + rows) // top_k).to(tl.int64)
    lanes = tl.arange(0, BLOCK_N)
    if ACTIVATION.layout == "concatenated":
        offs_n = n_tile * HALF_N + lanes % HALF_N
        n_mask = offs_n < part_rows
        offs_n += lanes // HALF_N * part_rows
    else:
        offs_n = n_tile * BLOCK_N + lanes
        n_mask = offs_n < N

    if x_ready_ptr is not None:
        while tl.load(x_ready_ptr + expert, volatile=True) < (end_row - first_row) * K:
            pass
        acquire()
    expert = expert.to(tl.int64)
    weight_ptr += expert * stride_weight_expert
    if weight_scale_ptr is not None:
        weight_scale_ptr += expert * stride_scale_expert
    if global_scale_ptr is not None:
        global_scale_ptr += expert * WEIGHT_PARTS
    if WEIGHT_FORMAT == "nvfp4" or WEIGHT_FORMAT == "mxfp4":
        # Triton notes only whether an argument is a multiple of 16. Counted in words, a row of 2,880 values is not one,
        # and its loads would be neither vectorized nor pipelined.
        stride_weight_row //= 4
    weight = WeightPointers(
        data=weight_ptr,
        scale=weight_scale_ptr,
        global_scale=global_scale_ptr,
        part_rows=part_rows,
        stride_row=stride_weight_row,
        stride_column=stride_weight_column,
        stride_scale_row=stride_scale_row,
    )
    acc = tl.zeros((BLOCK_N, BLOCK_M) if SWAP_AB else (BLOCK_M, BLOCK_N), tl.float32)
    offs_r = tl.arange(0, BLOCK_R)
    if FUSED_SHRINK:
        lora_a_ptr += expert * rank * K
        shrink_acc = tl.zeros((BLOCK_M, BLOCK_R), tl.float32)

    # The main loop.
    k_begin = 0
    k_length = K
    if k_per_split is not None:
        k_begin = tl.program_id(1) * k_per_split
        k_length = tl.minimum(k_per_split, K - k_begin)
        out_ptr += tl.program_id(1).to(tl.int64) * M * N
    tl.assume(k_length > 0)  # If the loop might not run, ptxas makes each MMA wait for the one before.
    for k_done in tl.range(0, k_length, BLOCK_K, num_stages=NUM_STAGES):
        _wait_for_wgmma(WAIT_EACH_STEP)
        k_start = tl.multiple_of(k_begin + k_done, BLOCK_K)
        offs_k = k_start + tl.arange(0, BLOCK_K)
        x_offsets = x_rows[:, None] * K + offs_k[None, :]
        k_mask = offs_k < K
        if W8A8:
            # A step lies within one block of both operands' scales, so its product is scaled as a whole.
            x = tl.load(x_fp8_ptr + x_offsets, k_mask[None, :], other=0.0)
            w_ptrs = weight_ptr + offs_n[None, :] * stride_weight_row + offs_k[:, None]
            w = tl.load(w_ptrs, n_mask[None, :] & k_mask[:, None], other=0.0)
            unscaled = _dot(x, w, tl.zeros_like(acc), SWAP_AB)
            x_scale_ptrs = x_scale_ptr + x_rows * tl.cdiv(K, ACTIVATION_GROUP_SIZE)
            x_scale = tl.load(x_scale_ptrs + k_start // ACTIVATION_GROUP_SIZE)
            w_scale = load_fp8_scales(weight, offs_n, n_mask, k_start, SCALE_ROWS, SCALE_COLUMNS)
            if SWAP_AB:
                acc += unscaled * (w_scale[:, None] * x_scale[None, :])
            else:
                acc += unscaled * (x_scale[:, None] * w_scale[None, :])
        else:
            x = tl.load(x_ptr + x_offsets, row_mask[:, None] & k_mask[None, :], other=0.0)
            if TRANSPOSED:
                w = load_weight_tile(
                    weight,
                    rows=offs_k,
                    row_mask=k_mask,
                    first_column=n_tile * BLOCK_N,
                    num_columns=N,
                    COLUMNS=BLOCK_N,
                    WEIGHT_FORMAT=WEIGHT_FORMAT,
                    SCALE_ROWS=SCALE_ROWS,
                    SCALE_COLUMNS=SCALE_COLUMNS,
                    NATIVE_FP8=NATIVE_FP8,
                    dtype=dtype,
                )
                acc = _dot(x, w, acc, SWAP_AB)
            elif USE_FP4_DOT:
                acc = fp4_dot(x, acc, weight, offs_n, n_mask, k_start, SCALE_COLUMNS)
            else:
                w = load_weight_tile(
                    weight,
                    rows=offs_n,
                    row_mask=n_mask,
                    first_column=k_start,
                    num_columns=K,
                    COLUMNS=BLOCK_K,
                    WEIGHT_FORMAT=WEIGHT_FORMAT,
                    SCALE_ROWS=SCALE_ROWS,
                    SCALE_COLUMNS=SCALE_COLUMNS,
                    NATIVE_FP8=NATIVE_FP8,
                    dtype=dtype,
                )
                acc = _dot(x, tl.trans(w), acc, SWAP_AB)
        if FUSED_SHRINK:
            a_ptrs = lora_a_ptr + offs_r[None, :] * K + offs_k[:, None]
            a = tl.load(a_ptrs, (offs_r < rank)[None, :] & k_mask[:, None], other=0.0)
            shrink_acc = tl.dot(x, a, shrink_acc, input_precision="ieee")

    # The LoRA expand goes into the same fp32 accumulator, so that a small adapter is not rounded away.
    gdc_wait(DEFER_WAIT)
    if lora_b_ptr is not None:
        lora_b_ptr += expert * rank * N
        if FUSED_SHRINK:
            shrunk = (shrink_acc * lora_scale).to(dtype)
            if lora_shrunk_ptr is not None:
                # Every N tile has the same values, and the first stores them.
                shrunk_mask = row_mask[:, None] & (offs_r < tl.where(n_tile == 0, rank, 0))[None, :]
                tl.store(lora_shrunk_ptr + rows[:, None] * rank + offs_r[None, :], shrunk, shrunk_mask)
            b_ptrs = lora_b_ptr + offs_r[:, None] * N + offs_n[None, :]
            b = tl.load(b_ptrs, (offs_r < rank)[:, None] & n_mask[None, :], other=0.0)
            acc = _dot(shrunk, b, acc, SWAP_AB)
        else:
            tl.assume(rank > 0)
            for r_start in tl.range(0, rank, BLOCK_R, num_stages=1):
                ranks = r_start + offs_r
                shrunk_ptrs = lora_shrunk_ptr + rows[:, None] * rank + ranks[None, :]
                shrunk = tl.load(shrunk_ptrs, (ranks < rank)[None, :], other=0.0)
                b_ptrs = lora_b_ptr + ranks[:, None] * N + offs_n[None, :]
                b = tl.load(b_ptrs, (ranks < rank)[:, None] & n_mask[None, :], other=0.0)
                acc = _dot(shrunk, b, acc, SWAP_AB)

    # The epilogue.
    if SWAP_AB:
        acc = tl.trans(acc)
    if out_scale is not None:
        acc *= out_scale
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + expert * N + offs_n, n_mask, other=0.0).to(tl.float32)[None, :]
    # Rounded before the activation whether or not it is saved, so that rollouts and training agree.
    result = acc.to(out_ptr.dtype.element_ty)
    if preact_ptr is not None:
        tl.store(preact_ptr + rows[:, None] * N + offs_n[None, :], result, row_mask[:, None] & n_mask[None, :])
    out_n = N
    if ACTIVATION.layout != "ungated":
        if ACTIVATION.layout == "concatenated":
            gate, up = tl.split(tl.permute(tl.reshape(result, (BLOCK_M, 2, HALF_N)), (0, 2, 1)))
            out_n = part_rows
        else:
            gate, up = tl.split(tl.reshape(result, (BLOCK_M, HALF_N, 2)))
            out_n = N // 2
        result, _, _ = activate(gate.to(tl.float32), up.to(tl.float32), ACTIVATION)
        offs_n = n_tile * HALF_N + tl.arange(0, HALF_N)
        n_mask = offs_n < out_n
    elif ACTIVATION.function != "none":
        result, _, _ = activate(result.to(tl.float32), 0.0, ACTIVATION)
    tl.store(out_ptr + rows[:, None] * out_n + offs_n[None, :], result, row_mask[:, None] & n_mask[None, :])
    if out_ready_ptr is not None:
        num_written = tl.sum(row_mask.to(tl.int32)) * tl.sum(n_mask.to(tl.int32))
        tl.debug_barrier()  # One thread counts for all.
        tl.atomic_add(out_ready_ptr + expert, num_written, sem="release")


def fp8_scale_block(weight: Weight) -> tuple[int, int]:
    """Return the rows and columns of one scale. One that spans a whole row or part is the same for every size."""
    _, n, k = weight.shape
    rows, columns = weight.block
    return (
        UNBOUNDED_SCALE_BLOCK if rows >= n // weight.parts else rows,
        UNBOUNDED_SCALE_BLOCK if columns >= k else columns,
    )


def max_fp8_tile_columns(scale_columns: int) -> int:
    """A tile that crossed scale blocks along a stored row would load a scale for every value."""
    return max(32, scale_columns & -scale_columns)  # `c & -c` is the largest power of 2 that divides c.


def grouped_gemm(
    x: Tensor,
    weight: Weight,
    out: Tensor,
    sorted_tokens: SortedTokens | None,
    config: GemmConfig,
    device_info: DeviceInfo,
    *,
    gather: bool = False,
    transposed: bool = False,
    activation: Activation | None = None,
    x_fp8: QuantizedActivations | None = None,
    bias: Tensor | None = None,
    lora_a: Tensor | None = None,
    lora_b: Tensor | None = None,
    lora_shrunk: Tensor | None = None,
    lora_scale: float | None = None,
    preact: Tensor | None = None,
    out_scale: float | None = None,
    k_per_split: int | None = None,
    defer_wait: bool = False,
    max_registers: int | None = None,
    x_ready: Tensor | None = None,
    out_ready: Tensor | None = None,
) -> None:
    """Launch the grouped GEMM to fill `out`. The kernel's signature has the arguments' shapes.

    Pass `defer_wait` only if the previous kernel writes none of the inputs but `lora_shrunk`.
    """
    num_experts, weight_rows, weight_columns = weight.shape
    m = out.shape[-2]
    n, k = (weight_columns, weight_rows) if transposed else (weight_rows, weight_columns)
    activation = activation or NO_ACTIVATION
    rank = 0 if lora_b is None else lora_b.shape[1]
    data = weight.data
    scale_rows, scale_columns = weight.block
    block_n = config.block_n
    block_k = config.block_k
    use_fp4_dot = False
    if weight.format == "fp8":
        scale_rows, scale_columns = fp8_scale_block(weight)
        max_tile_columns = max_fp8_tile_columns(scale_columns)
        if transposed:
            block_n = min(block_n, max_tile_columns)
        else:
            block_k = min(block_k, max_tile_columns)
        if x_fp8 is not None:
            # Under its own type, the weight goes from shared memory to the tensor core with no stop in registers.
            data = data.view(quant_ref.E4M3)
            block_k = min(block_k, quant_ref.ACTIVATION_GROUP_SIZE)
    elif weight.format != "plain":
        data = data.view(torch.int32)
        nvidia_bf16 = device_info.native_fp8 and x.dtype == torch.bfloat16
        use_fp4_dot = nvidia_bf16 and config.swap_ab and block_k >= MIN_BLOCK_K_FOR_FP4_DOT
    # A plain weight has no scales, and so is one part even if it holds gate and up.
    parts = max(activation.parts, weight.parts)
    stride_expert, _, stride_column = data.stride()
    stride_scale_expert, stride_scale_row, _ = (0, 0, 0) if weight.scale is None else weight.scale.stride()

    uses_wgmma = device_info.hopper and block_n >= 64 and config.num_warps >= 4
    max_tiles = max_m_tiles(m, config.block_m, sorted_tokens) * cdiv(n, block_n)
    num_splits = 1 if k_per_split is None else out.shape[0]
    launch(_grouped_gemm_kernel, max_tiles, num_splits)(
        x_ptr=x,
        x_fp8_ptr=x_fp8.data if x_fp8 else None,
        x_scale_ptr=x_fp8.scale if x_fp8 else None,
        weight_ptr=data,
        weight_scale_ptr=weight.scale,
        global_scale_ptr=weight.global_scale,
        bias_ptr=bias,
        lora_a_ptr=lora_a,
        lora_b_ptr=lora_b,
        lora_shrunk_ptr=lora_shrunk,
        preact_ptr=preact,
        out_ptr=out,
        sorted_ids_ptr=sorted_tokens.sorted_ids if sorted_tokens else None,
        expert_offsets_ptr=sorted_tokens.expert_offsets if sorted_tokens else None,
        x_ready_ptr=x_ready,
        out_ready_ptr=out_ready,
        M=m,
        num_experts=num_experts,
        top_k=sorted_tokens.top_k if sorted_tokens else 1,
        N=n,
        K=k,
        k_per_split=k_per_split,
        rank=rank,
        lora_scale=lora_scale,
        out_scale=out_scale,
        part_rows=weight_rows // parts,
        stride_weight_expert=stride_expert,
        stride_weight_row=weight.data.stride(1),
        stride_weight_column=stride_column,
        stride_scale_expert=stride_scale_expert,
        stride_scale_row=stride_scale_row,
        GATHER=gather,
        TRANSPOSED=transposed,
        ACTIVATION=activation,
        WEIGHT_FORMAT=weight.format,
        WEIGHT_PARTS=weight.parts,
        SCALE_ROWS=scale_rows,
        SCALE_COLUMNS=scale_columns,
        NATIVE_FP8=device_info.native_fp8,
        BLOCK_M=config.block_m,
        BLOCK_N=block_n,
        BLOCK_K=block_k,
        BLOCK_R=lora_block_r(rank),
        BLOCK_E=max(MIN_BLOCK_E, next_power_of_2(num_experts)),
        SWAP_AB=config.swap_ab,
        NUM_STAGES=config.num_stages,
        USE_FP4_DOT=use_fp4_dot,
        WAIT_EACH_STEP=uses_wgmma and config.swap_ab and weight.format == "fp8" and x_fp8 is None,
        DEFER_WAIT=defer_wait and device_info.hopper,
        num_warps=config.num_warps,
        num_stages=config.num_stages,
        **({"maxnreg": max_registers} if max_registers else {}),
        **pdl_options(device_info.hopper),
    )
