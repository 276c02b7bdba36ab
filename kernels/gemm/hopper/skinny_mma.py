"""The skinny GEMM for up to 8 rows, in Gluon. It loads its weights straight into the registers that feed the MMAs.

So a program has all its bytes in flight at once, and under PDL it holds them before its input exists. Each warp takes
slices of K of its own, so nothing is loaded twice, and the warps meet only to add their sums.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from ...int_math import cdiv
from ...launch import launch
from ...operands import Projection, Weight
from ...quant.quant import WeightPointers, _dequantize_words_ptx, load_fp8_scales
from ..skinny_common import choose, find_projection, new_partials, projection_arguments, scale_block
from ..skinny_limits import MAX_REGISTER_ROWS
from .pipeline import gdc_launch_dependents, gdc_wait

ROW_MAJOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
# The values in 16 bytes of a weight.
RUNS = {"plain": 8, "fp8": 16, "nvfp4": 32, "mxfp4": 32}


class RegisterConfig(NamedTuple):
    block_n: int
    num_warps: int
    num_steps: int


class RegisterFlags(NamedTuple):
    """How the kernel loads a weight."""

    WEIGHT_FORMAT: str
    SCALE_ROWS: int
    SCALE_COLUMNS: int
    BLOCK_N: int
    RUN: int  # The adjacent values of K that a thread takes in a step. They are 16 bytes of the weight.
    RAGGED: bool  # K ends within a split.


@gluon.constexpr_function
def _load_layout(run, num_warps):
    """Return the layout of [warps, rows, 4 * run] in which a thread has `run` adjacent values of every eighth row."""
    return gl.BlockedLayout([1, 1, run], [1, 8, 4], [num_warps, 1, 1], [2, 1, 0])


@gluon.jit
def _arange(SIZE: gl.constexpr, AXIS: gl.constexpr, layout: gl.constexpr):
    """Return 0 to SIZE along one axis of a 3D layout."""
    if AXIS == 0:
        values = gl.arange(0, SIZE, gl.SliceLayout(1, gl.SliceLayout(2, layout)))[:, None][:, :, None]
    elif AXIS == 1:
        values = gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(2, layout)))[None, :][:, :, None]
    else:
        values = gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(1, layout)))[None, :][:, None, :]
    return values


@gluon.jit
def _load_slices(row_ptrs, first, LENGTH: gl.constexpr, RUN: gl.constexpr, RAGGED: gl.constexpr):
    """Load 4 * RUN values of each row for each warp, from column `first` on. Rows are LENGTH long."""
    layout: gl.constexpr = row_ptrs.type.layout
    columns = first + _arange(gl.num_warps(), 0, layout) * (4 * RUN) + _arange(4 * RUN, 2, layout)
    return gl.load(row_ptrs + columns, columns < LENGTH, other=0) if RAGGED else gl.load(row_ptrs + columns)


@gluon.jit
def _as_operand(tile, INDEX: gl.constexpr, mma_layout: gl.constexpr):
    """Make a loaded [warps, rows, K] tile an MMA's operand, without moving a value between threads.

    An MMA wants a thread to have every fourth pair of K. Any order of K will do if both operands have the same.
    """
    WARPS: gl.constexpr = tile.shape[0]
    ROWS: gl.constexpr = tile.shape[1]
    K: gl.constexpr = tile.shape[2]
    tile = tile.reshape(WARPS, ROWS, 4, K // 8, 2).permute(0, 1, 3, 2, 4).reshape(WARPS, ROWS, K)
    if INDEX == 1:
        tile = tile.permute(0, 2, 1)
    return gl.convert_layout(tile, gl.DotOperandLayout(INDEX, mma_layout, 2), assert_trivial=True)


@gluon.jit
def _load_weight(weight, first_n, N, k_start, K: gl.constexpr, FLAGS: gl.constexpr):
    """Return a step's stored weight, and its scales or (). Past the last row, that row is loaded again."""
    PACKING: gl.constexpr = 8 if FLAGS.WEIGHT_FORMAT == "nvfp4" or FLAGS.WEIGHT_FORMAT == "mxfp4" else 1
    layout: gl.constexpr = _load_layout(FLAGS.RUN // PACKING, gl.num_warps())
    rows = gl.minimum(first_n + _arange(FLAGS.BLOCK_N, 1, layout), N - 1)
    row_ptrs = weight.data + rows * (K // PACKING)
    stored = _load_slices(row_ptrs, k_start // PACKING, K // PACKING, FLAGS.RUN // PACKING, FLAGS.RAGGED)
    scales = ()
    if FLAGS.WEIGHT_FORMAT == "fp8":
        column = k_start + _arange(gl.num_warps(), 0, layout) * (4 * FLAGS.RUN)
        if FLAGS.SCALE_ROWS % FLAGS.BLOCK_N == 0:
            scales = load_fp8_scales(weight, first_n, column < K, column, FLAGS.SCALE_ROWS, FLAGS.SCALE_COLUMNS)
        else:
            scales = load_fp8_scales(weight, rows, column < K, column, FLAGS.SCALE_ROWS, FLAGS.SCALE_COLUMNS)
    elif PACKING > 1:
        GROUP: gl.constexpr = FLAGS.SCALE_COLUMNS
        scale_layout: gl.constexpr = _load_layout(FLAGS.RUN // GROUP, gl.num_warps())
        scale_rows = gl.minimum(first_n + _arange(FLAGS.BLOCK_N, 1, scale_layout), N - 1)
        scale_ptrs = weight.scale + scale_rows * (K // GROUP)
        scales = _load_slices(scale_ptrs, k_start // GROUP, K // GROUP, FLAGS.RUN // GROUP, FLAGS.RAGGED)
    return stored, scales


@gluon.jit
def _dequantize(stored, scales, global_scale, FLAGS: gl.constexpr):
    """Return the bf16 values of what `_load_weight` gave."""
    if FLAGS.WEIGHT_FORMAT == "plain":
        tile = stored
    elif FLAGS.WEIGHT_FORMAT == "fp8":
        tile = (stored.to(gl.float8e4nv, bitcast=True).to(gl.float32) * scales).to(gl.bfloat16)
    else:
        # Repeat each scale for its group's words: two in NVFP4, and four in MXFP4.
        if FLAGS.WEIGHT_FORMAT == "nvfp4":
            scales = scales.to(gl.float8e4nv, bitcast=True).to(gl.float32) * global_scale
        else:
            scales = (scales.to(gl.int32) << 23).to(gl.float32, bitcast=True)
            scales = gl.join(scales, scales)
        scales = gl.convert_layout(gl.join(scales, scales).reshape(stored.shape), stored.type.layout, True)
        even, odd = _dequantize_words_ptx(stored, scales)
        tile = gl.join(even, odd).reshape(stored.shape[0], stored.shape[1], 8 * stored.shape[2])
    return tile


@gluon.jit
def _rows_of_expert(expert_ids_ptr, expert, M, TOP_K: gl.constexpr, BLOCK_M: gl.constexpr):
    """Return for each token the pair that this program computes, or M, and whether it has to compute any.

    An expert's first pair takes that of every token. Only if a token names an expert twice is a pair by itself.
    """
    BLOCK_TOP_K: gl.constexpr = 4 * ((TOP_K + 3) // 4) if TOP_K <= 8 else 16 if TOP_K <= 16 else 32
    layout: gl.constexpr = gl.BlockedLayout([BLOCK_M // 8, BLOCK_TOP_K // 4], [8, 4], [gl.num_warps(), 1], [1, 0])
    own_pair = gl.program_id(2)
    tokens = gl.arange(0, BLOCK_M, gl.SliceLayout(1, layout))
    choices = gl.arange(0, BLOCK_TOP_K, gl.SliceLayout(0, layout))[None, :]
    pairs = tokens[:, None] * TOP_K + choices
    ids = gl.load(expert_ids_ptr + pairs, (pairs < M) & (choices < TOP_K), other=-1, cache_modifier=".cg")
    first_pairs = gl.min(gl.where(ids == expert, pairs, M), 1)
    is_own_token = tokens == own_pair // TOP_K
    is_repeat = gl.min(gl.where(is_own_token, first_pairs, M), 0) != own_pair
    rows = gl.where(is_repeat, gl.where(is_own_token, own_pair, M), first_pairs)
    return rows, gl.min(rows, 0) == own_pair


@gluon.jit
def _sum_over_warps(buffer, ROWS: gl.constexpr, layout: gl.constexpr):
    total = buffer.slice(0, ROWS).load(layout)
    for warp in gl.static_range(1, gl.num_warps()):
        total += buffer.slice(warp * ROWS, ROWS).load(layout)
    return total


@gluon.jit
def _share(partial):
    """Put each warp's sum in shared memory, one below the other."""
    shape: gl.constexpr = [partial.shape[0] * partial.shape[1], partial.shape[2]]
    return gl.allocate_shared_memory(gl.float32, shape, ROW_MAJOR, partial.reshape(shape))


@gluon.jit(do_not_specialize=["M"])
def _register_gemm_kernel(
    x_ptr,  # [M, K], or with GATHER [M / TOP_K, K]
    weight_ptrs,  # This and the next eight are as for the portable kernel, with E experts in place of one.
    scale_ptrs,
    global_scale_ptrs,
    bias_ptrs,
    lora_a_ptrs,
    lora_b_ptrs,
    lora_scales,
    ranks,
    widths,
    expert_ids_ptr,  # [M / TOP_K, TOP_K], or None for dense layers
    out_ptr,  # [splits, M, the sum of the widths]
    M,
    num_experts,
    stride_scale_expert,
    K: gl.constexpr,
    K_PER_SPLIT: gl.constexpr,
    TOP_K: gl.constexpr,
    GATHER: gl.constexpr,
    STRIDE_SCALE_ROW: gl.constexpr,
    WEIGHT_PARTS: gl.constexpr,
    BLOCK_M: gl.constexpr,
    BLOCK_R: gl.constexpr,
    FLAGS: gl.constexpr,
):
    """Compute one split's share of `x @ weight[e].T + lora_scale * (x @ lora_a[e].T) @ lora_b[e] + bias[e]`.

    Grid: (splits, N blocks of all the projections, M blocks or token-expert pairs). For experts, all the tokens fit in
    BLOCK_M, and a pair whose id is not an expert's is left unwritten.
    PDL: loads all but x, and then waits. With GATHER the previous kernel may write the ids, so it waits first, and only
    then lets the next kernel start.
    """
    WARPS: gl.constexpr = gl.num_warps()
    BLOCK_N: gl.constexpr = FLAGS.BLOCK_N
    BLOCK_K: gl.constexpr = WARPS * 4 * FLAGS.RUN
    NUM_STEPS: gl.constexpr = K_PER_SPLIT // BLOCK_K
    HAS_LORA: gl.constexpr = lora_a_ptrs is not None
    layout: gl.constexpr = _load_layout(FLAGS.RUN, WARPS)
    mma_layout: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    out_layout: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1], [16, 8])
    if GATHER:
        gdc_wait()
    gdc_launch_dependents()

    split = gl.program_id(0)
    index, first_n, out_offset, out_width = find_projection(widths, BLOCK_N)
    N = choose(widths, index)
    x_row_layout: gl.constexpr = gl.SliceLayout(0, gl.SliceLayout(2, layout))
    if expert_ids_ptr is None:
        expert = 0
        rows = gl.program_id(2) * BLOCK_M + gl.arange(0, BLOCK_M, x_row_layout)
        x_rows = gl.minimum(rows, M - 1)
    else:
        expert = gl.load(expert_ids_ptr + gl.program_id(2), cache_modifier=".cg").to(gl.int64)
        rows, has_work = _rows_of_expert(expert_ids_ptr, expert, M, TOP_K, BLOCK_M)
        if not (has_work & (expert >= 0) & (expert < num_experts)):
            if gl.program_id(1) + gl.program_id(2) == 0:
                gdc_wait()  # The next kernel waits only for this one, in which all the programs may be idle.
            return
        rows = gl.convert_layout(rows, x_row_layout)
        x_rows = gl.where(rows < M, rows, gl.program_id(2)) // (TOP_K if GATHER else 1)

    # Load the weights.
    scale_ptr = None
    global_scale = ()
    if scale_ptrs is not None:
        scale_ptr = choose(scale_ptrs, index) + expert * stride_scale_expert
    if global_scale_ptrs is not None:
        global_scale = gl.load(choose(global_scale_ptrs, index) + expert * WEIGHT_PARTS + first_n * WEIGHT_PARTS // N)
    STRIDE_ROW: gl.constexpr = K if FLAGS.WEIGHT_FORMAT == "plain" or FLAGS.WEIGHT_FORMAT == "fp8" else K // 8
    data_ptr = choose(weight_ptrs, index) + expert * N * STRIDE_ROW
    weight = WeightPointers(data_ptr, scale_ptr, None, N // WEIGHT_PARTS, STRIDE_ROW, 1, STRIDE_SCALE_ROW)
    k_begin = split * K_PER_SPLIT
    tiles = ()  # type: tuple
    for step in gl.static_range(NUM_STEPS):
        tiles += (_load_weight(weight, first_n, N, k_begin + step * BLOCK_K, K, FLAGS),)
    if HAS_LORA:
        # Past its rank, A's last row is loaded again, and B is zero.
        rank = choose(ranks, index)
        a_rows = gl.minimum(_arange(BLOCK_R, 1, layout), gl.maximum(rank - 1, 0))
        a_ptrs = choose(lora_a_ptrs, index) + expert * rank * K + a_rows * K
        lora_a = ()  # type: tuple
        for step in gl.static_range(NUM_STEPS):
            lora_a += (_load_slices(a_ptrs, k_begin + step * BLOCK_K, K, FLAGS.RUN, FLAGS.RAGGED),)
        b_layout: gl.constexpr = gl.DotOperandLayout(0, out_layout, 2)
        b_columns = first_n + gl.arange(0, BLOCK_N, gl.SliceLayout(1, b_layout))[:, None]
        b_rows = gl.arange(0, BLOCK_R, gl.SliceLayout(0, b_layout))[None, :]
        b_ptrs = choose(lora_b_ptrs, index) + expert * rank * N + b_rows * N + b_columns
        lora_b = gl.load(b_ptrs, (b_rows < rank) & (b_columns < N), other=0.0)
    columns = first_n + gl.arange(0, BLOCK_N, gl.SliceLayout(1, out_layout))
    if bias_ptrs is not None:
        bias = gl.load(choose(bias_ptrs, index) + expert * N + columns, columns < gl.where(split == 0, N, 0), other=0.0)

    if not GATHER:
        gdc_wait()
    x_ptrs = x_ptr + x_rows[None, :][:, :, None] * K
    inputs = ()  # type: tuple
    for step in gl.static_range(NUM_STEPS):
        inputs += (_load_slices(x_ptrs, k_begin + step * BLOCK_K, K, FLAGS.RUN, FLAGS.RAGGED),)
    # The wait returns at once and M is never 0. They keep ptxas from moving the loads down to their use.
    gdc_wait()
    if M == 0:
        return
    acc = gl.zeros([WARPS, BLOCK_N, BLOCK_M], gl.float32, mma_layout)
    shrink_acc = gl.zeros([WARPS, BLOCK_R, BLOCK_M], gl.float32, mma_layout)
    for step in gl.static_range(NUM_STEPS):
        x = _as_operand(inputs[step], 1, mma_layout)
        w = _dequantize(tiles[step][0], tiles[step][1], global_scale, FLAGS)
        acc = mma_v2(_as_operand(w, 0, mma_layout), x, acc)
        if HAS_LORA:
            shrink_acc = mma_v2(_as_operand(lora_a[step], 0, mma_layout), x, shrink_acc)

    # Add the warps' sums. From here on, the warps share out the columns.
    shared_acc = _share(acc)
    if HAS_LORA:
        shared_shrink = _share(shrink_acc)
    result = _sum_over_warps(shared_acc, BLOCK_N, out_layout)
    if HAS_LORA:
        shrunk = _sum_over_warps(shared_shrink, BLOCK_R, gl.DotOperandLayout(1, out_layout, 2))
        result = mma_v2(lora_b, (shrunk * choose(lora_scales, index)).to(gl.bfloat16), result)
    if bias_ptrs is not None:
        result += bias.to(gl.float32)[:, None]
    rows = gl.convert_layout(rows, gl.SliceLayout(0, out_layout))[None, :]
    out_ptrs = out_ptr + (split * M + rows) * out_width + out_offset + columns[:, None]
    gl.store(out_ptrs, result, (rows < M) & (columns < N)[:, None])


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
    """Return the partial sums, as [splits, M, the sum of the widths]. With `topk_ids`, M counts token-expert pairs."""
    weight = projections[0].weight
    config = _register_config(weight.shape[2], weight.format, topk_ids is not None and not gather)
    return _launch(x, projections, config, topk_ids, gather)


def router_gemm(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Return `x @ weight.T + bias` in `dtype`. A router has few columns, so the smallest tiles take all of K."""
    config = RegisterConfig(block_n=16, num_warps=8, num_steps=cdiv(x.shape[1], 8 * 4 * RUNS["plain"]))
    projection = Projection(Weight(weight[None]), None, None if bias is None else bias[None])
    return _launch(x, [projection], config, dtype=dtype)[0]


def _launch(
    x: Tensor,
    projections: Sequence[Projection],
    config: RegisterConfig,
    topk_ids: Tensor | None = None,
    gather: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    arguments = projection_arguments(projections)
    widths = arguments["widths"]
    weight = projections[0].weight
    num_experts, _, k = weight.shape
    num_tokens, top_k = (len(x), 1) if topk_ids is None else topk_ids.shape
    m = num_tokens * top_k
    run = RUNS[weight.format]
    k_per_split = config.num_steps * config.num_warps * 4 * run
    out = new_partials(x, cdiv(k, k_per_split), m, widths, dtype)
    num_n_blocks = sum(cdiv(n, config.block_n) for n in widths)
    launch(_register_gemm_kernel, len(out), num_n_blocks, cdiv(m, MAX_REGISTER_ROWS) if topk_ids is None else m)(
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
        STRIDE_SCALE_ROW=0 if weight.scale is None else weight.scale.stride(1),
        BLOCK_M=MAX_REGISTER_ROWS,
        FLAGS=RegisterFlags(weight.format, *scale_block(weight), config.block_n, run, k % k_per_split != 0),
        num_warps=config.num_warps,
        launch_pdl=True,
    )
    return out
