"""The skinny GEMM for 9 to 128 rows, in Gluon. The rows are too many for registers, so it uses WGMMA.

A program has an SM to itself, and its shared memory holds all or most of a split. Under PDL the weights are there
before the input exists. Every copy is in flight at once, where Triton's own pipeline waits for a step's MMAs first.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from ...int_math import cdiv
from ...launch import launch
from ...operands import DeviceInfo, Projection
from ..skinny_common import MAX_SPLITS, choose, find_projection, new_partials, projection_arguments
from .consumer import dequantize_fp8
from .fp4 import ACCUMULATOR_SCALE, WORD_COLUMNS, dequantize
from .pipeline import (
    SCALE_BLOCK,
    cp_async,
    gdc_launch_dependents,
    gdc_wait,
    mma_shared_layout,
    scale_row,
    warpgroup_barrier,
)

NUM_WARPS = gl.constexpr(8)
BLOCK_N = gl.constexpr(128)
BLOCK_K = SCALE_BLOCK
MAX_STAGES = 6
DEQUANTIZE_K = gl.constexpr(32)


class Operands(NamedTuple):
    """A program's rows of each operand, as pointers or as rings in shared memory. Those that it lacks are ()."""

    weight: gl.tensor
    scale: gl.tensor
    lora_a: gl.tensor


@gluon.constexpr_function
def _copy_layout(columns, per_thread):
    threads_per_row = columns // per_thread
    return gl.BlockedLayout([1, per_thread], [32 // threads_per_row, threads_per_row], [NUM_WARPS.value, 1], [1, 0])


@gluon.jit
def _copy_tile(buffer, matrix_ptr, first_row, num_rows, first_column, NUM_COLUMNS: gl.constexpr):
    """Start copying a tile of a contiguous matrix, with zeros outside it."""
    layout: gl.constexpr = _copy_layout(buffer.shape[1], 128 // buffer.dtype.primitive_bitwidth)
    rows = first_row + gl.arange(0, buffer.shape[0], gl.SliceLayout(1, layout))[:, None]
    columns = first_column + gl.arange(0, buffer.shape[1], gl.SliceLayout(0, layout))[None, :]
    cp_async(buffer, matrix_ptr + rows * NUM_COLUMNS + columns, (rows < num_rows) & (columns < NUM_COLUMNS))


@gluon.jit
def _copy_weights(rings, ptrs, stage, k_start, first_n, N, part_rows, rank, K: gl.constexpr, FORMAT: gl.constexpr):
    """Start copying a step's weight, its scales, and LoRA's A."""
    PACKING: gl.constexpr = BLOCK_K // rings.weight.shape[2]
    _copy_tile(rings.weight.index(stage), ptrs.weight, first_n, N, k_start // PACKING, K // PACKING)
    if FORMAT == "fp8":
        rows = first_n + gl.arange(0, BLOCK_N, gl.BlockedLayout([1], [32], [NUM_WARPS], [0]))
        offsets = scale_row(rows, part_rows) * ((K + SCALE_BLOCK - 1) // SCALE_BLOCK) + k_start // SCALE_BLOCK
        cp_async(rings.scale.index(stage), ptrs.scale + offsets, (rows < N) & (k_start < K))
    elif FORMAT != "plain":
        layout: gl.constexpr = _copy_layout(BLOCK_K // WORD_COLUMNS, 1)
        rows = first_n + gl.arange(0, BLOCK_N, gl.SliceLayout(1, layout))[:, None]
        words = k_start // WORD_COLUMNS + gl.arange(0, BLOCK_K // WORD_COLUMNS, gl.SliceLayout(0, layout))[None, :]
        offsets = (rows * (K // WORD_COLUMNS) + words) >> (1 if FORMAT == "mxfp4" else 0)
        word_ptr = ptrs.scale.to(gl.pointer_type(gl.int32))
        cp_async(rings.scale.index(stage), word_ptr + offsets, (rows < N) & (words < K // WORD_COLUMNS))
    if rank is not None:
        _copy_tile(rings.lora_a.index(stage), ptrs.lora_a, 0, rank, k_start, K)


@gluon.jit
def _start_mma(acc, rings, stage, x, global_scale, K: gl.constexpr, FORMAT: gl.constexpr):
    """Add a step's product to `acc`, and leave the last WGMMA running."""
    LENGTH: gl.constexpr = DEQUANTIZE_K
    w = rings.weight.index(stage)
    layout: gl.constexpr = acc.type.layout
    if FORMAT == "plain":
        acc = hopper.warpgroup_mma(w, x, acc, is_async=True)
    else:
        scale = rings.scale.index(stage)
        for start in gl.static_range(0, BLOCK_K, LENGTH):
            if FORMAT == "fp8":
                operand = dequantize_fp8(w.slice(start, LENGTH, 1), scale, layout, False)
            else:
                operand = dequantize(
                    w, scale, global_scale, K, start, LENGTH, gl.DotOperandLayout(0, layout, 2), FORMAT
                )
            acc = hopper.warpgroup_mma(operand, x.slice(start, LENGTH), acc, is_async=True)
    return acc


@gluon.jit(do_not_specialize=["M"])
def _wgmma_gemm_kernel(
    x_ptr,  # [M, K]
    weight_ptrs,  # This and the next nine are as for the portable kernel.
    scale_ptrs,
    global_scale_ptrs,
    bias_ptrs,
    lora_a_ptrs,
    lora_b_ptrs,
    lora_scales,
    ranks,
    widths,
    out_ptr,
    M,
    K: gl.constexpr,
    NUM_STEPS: gl.constexpr,  # In a split.
    WEIGHT_FORMAT: gl.constexpr,
    WEIGHT_PARTS: gl.constexpr,
    BLOCK_M: gl.constexpr,
    BLOCK_R: gl.constexpr,
    NUM_STAGES: gl.constexpr,
):
    """Compute one split's share of `x @ weight.T + lora_scale * (x @ lora_a.T) @ lora_b + bias`.

    Grid: (splits, N blocks of all the projections). All the rows fit in BLOCK_M.
    PDL: lets the next kernel start, starts copying its weights, and then waits.
    """
    FP4: gl.constexpr = WEIGHT_FORMAT == "nvfp4" or WEIGHT_FORMAT == "mxfp4"
    HAS_LORA: gl.constexpr = lora_a_ptrs is not None
    acc_layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [NUM_WARPS, 1], [16, BLOCK_M, 16])
    # With 64 rows, the warpgroups share out the ranks.
    shrink_layout: gl.constexpr = gl.NVMMADistributedLayout(
        [3, 0], [BLOCK_M // 16, 128 // BLOCK_M], [16, BLOCK_R * BLOCK_M // 128, 16]
    )
    bf16_layout: gl.constexpr = mma_shared_layout(BLOCK_K, 16)
    gdc_launch_dependents()
    split = gl.program_id(0)
    k_begin = split * (NUM_STEPS * BLOCK_K)
    index, first_n, out_offset, out_width = find_projection(widths, BLOCK_N)
    first_n = gl.multiple_of(first_n, BLOCK_N)
    N = choose(widths, index)
    part_rows = N // WEIGHT_PARTS
    columns = first_n + gl.arange(0, BLOCK_N, gl.SliceLayout(1, acc_layout))

    weight_ptr = choose(weight_ptrs, index)
    if WEIGHT_FORMAT == "fp8":
        weight_ptr = weight_ptr.to(gl.pointer_type(gl.float8e4nv))
    dtype: gl.constexpr = weight_ptr.dtype.element_ty
    WIDTH: gl.constexpr = BLOCK_K // 8 if FP4 else BLOCK_K
    weight_layout: gl.constexpr = mma_shared_layout(WIDTH, dtype.primitive_bitwidth)
    weight_ring = gl.allocate_shared_memory(dtype, [NUM_STAGES, BLOCK_N, WIDTH], weight_layout)
    x_ring = gl.allocate_shared_memory(gl.bfloat16, [NUM_STAGES, BLOCK_M, BLOCK_K], bf16_layout)
    scale_ring = ()
    if WEIGHT_FORMAT == "fp8":
        scale_ring = gl.allocate_shared_memory(gl.float32, [NUM_STAGES, BLOCK_N], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    elif FP4:
        SCALE_SHAPE: gl.constexpr = [NUM_STAGES, BLOCK_N, BLOCK_K // WORD_COLUMNS]
        scale_ring = gl.allocate_shared_memory(gl.int32, SCALE_SHAPE, gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
    a_ring = ()
    rank = None
    if HAS_LORA:
        a_ring = gl.allocate_shared_memory(gl.bfloat16, [NUM_STAGES, BLOCK_R, BLOCK_K], bf16_layout)
        rank = choose(ranks, index)
    rings = Operands(weight_ring, scale_ring, a_ring)
    scale_ptr = () if scale_ptrs is None else choose(scale_ptrs, index)
    ptrs = Operands(weight_ptr, scale_ptr, choose(lora_a_ptrs, index) if HAS_LORA else ())

    for stage in range(NUM_STAGES):
        _copy_weights(rings, ptrs, stage, k_begin + stage * BLOCK_K, first_n, N, part_rows, rank, K, WEIGHT_FORMAT)
    global_scale = 1.0
    if WEIGHT_FORMAT == "nvfp4":
        global_scale = gl.load(choose(global_scale_ptrs, index) + gl.minimum(columns, N - 1) // part_rows)
    if HAS_LORA:
        b_layout: gl.constexpr = gl.DotOperandLayout(0, acc_layout, 2)
        b_columns = first_n + gl.arange(0, BLOCK_N, gl.SliceLayout(1, b_layout))[:, None]
        b_rows = gl.arange(0, BLOCK_R, gl.SliceLayout(0, b_layout))[None, :]
        b_ptrs = choose(lora_b_ptrs, index) + b_rows * N + b_columns
        lora_b = gl.load(b_ptrs, (b_rows < rank) & (b_columns < N), other=0.0)
    if bias_ptrs is not None:
        bias = gl.load(choose(bias_ptrs, index) + columns, columns < gl.where(split == 0, N, 0), other=0.0)
    gdc_wait()
    # Each step has one group of copies. The first also holds the weights above.
    for stage in range(NUM_STAGES):
        _copy_tile(x_ring.index(stage), x_ptr, 0, M, k_begin + stage * BLOCK_K, K)
        async_copy.commit_group()

    acc = gl.zeros([BLOCK_N, BLOCK_M], gl.float32, acc_layout)
    shrink_acc = gl.zeros([BLOCK_M, BLOCK_R], gl.float32, shrink_layout)
    for step in range(NUM_STEPS):
        stage = step % NUM_STAGES
        async_copy.wait_group(NUM_STAGES - 1)
        warpgroup_barrier()
        x = x_ring.index(stage)
        if HAS_LORA:
            shrinking = hopper.warpgroup_mma(x, rings.lora_a.index(stage).permute((1, 0)), shrink_acc, is_async=True)
        running = _start_mma(acc, rings, stage, x.permute((1, 0)), global_scale, K, WEIGHT_FORMAT)
        if HAS_LORA:
            acc, shrink_acc = hopper.warpgroup_mma_wait(0, [running, shrinking])
        else:
            acc = hopper.warpgroup_mma_wait(0, [running])
        if NUM_STEPS > NUM_STAGES and step < NUM_STEPS - NUM_STAGES:
            warpgroup_barrier()
            k_start = k_begin + (step + NUM_STAGES) * BLOCK_K
            _copy_weights(rings, ptrs, stage, k_start, first_n, N, part_rows, rank, K, WEIGHT_FORMAT)
            _copy_tile(x, x_ptr, 0, M, k_start, K)
        async_copy.commit_group()

    if FP4:
        acc *= ACCUMULATOR_SCALE
    if HAS_LORA:
        shrunk = (shrink_acc * choose(lora_scales, index)).to(gl.bfloat16)
        warpgroup_barrier()  # The buffer below may take the place of a ring.
        shrunk = gl.allocate_shared_memory(gl.bfloat16, shrunk.shape, mma_shared_layout(BLOCK_R, 16), shrunk)
        hopper.fence_async_shared()
        warpgroup_barrier()
        acc = hopper.warpgroup_mma(lora_b, shrunk.permute((1, 0)), acc)
    if bias_ptrs is not None:
        acc += bias.to(gl.float32)[:, None]
    warpgroup_barrier()
    out_layout: gl.constexpr = _copy_layout(BLOCK_N, 128 // out_ptr.dtype.element_ty.primitive_bitwidth)
    result = gl.convert_layout(acc.to(out_ptr.dtype.element_ty).permute(1, 0), out_layout)
    rows = gl.arange(0, BLOCK_M, gl.SliceLayout(1, out_layout))[:, None]
    columns = first_n + gl.arange(0, BLOCK_N, gl.SliceLayout(0, out_layout))[None, :]
    gl.store(out_ptr + (split * M + rows) * out_width + out_offset + columns, result, (rows < M) & (columns < N))


def wgmma_gemm(x: Tensor, projections: Sequence[Projection], device_info: DeviceInfo) -> Tensor:
    """Return the partial sums, as [splits, M, the sum of the widths]. There are as many splits as run at once."""
    arguments = projection_arguments(projections)
    widths = arguments["widths"]
    weight = projections[0].weight
    m, k = x.shape
    block_m = 64 if m <= 64 else 128
    num_n_blocks = sum(cdiv(n, BLOCK_N.value) for n in widths)
    num_steps = cdiv(k, BLOCK_K.value * min(MAX_SPLITS, max(1, device_info.num_sms // num_n_blocks)))
    row_bytes = BLOCK_K.value * weight.data[0, 0].nbytes // k + 8  # With its scales.
    stage_bytes = BLOCK_N.value * row_bytes + 2 * BLOCK_K.value * (block_m + arguments["BLOCK_R"])
    out = new_partials(x, cdiv(k, BLOCK_K.value * num_steps), m, widths)
    launch(_wgmma_gemm_kernel, len(out), num_n_blocks)(
        x_ptr=x,
        **arguments,
        out_ptr=out,
        M=m,
        NUM_STEPS=num_steps,
        WEIGHT_FORMAT=weight.format,
        BLOCK_M=block_m,
        NUM_STAGES=min(MAX_STAGES, num_steps, device_info.shared_memory // stage_bytes),
        num_warps=NUM_WARPS.value,
        launch_pdl=True,
    )
    return out
