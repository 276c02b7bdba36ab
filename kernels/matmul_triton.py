"""The matmul for every chip and shape: grouped by expert or dense, in any format, with LoRA inside."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .activation_triton import activate
from .codes_triton import fp4_product, fp8_scales, load_tile
from .operands import NO_ACTIVATION, Activation, Weight
from .overlap_triton import admit_next, overlapped, wait
from .pairs_triton import Pairs
from .tiles import Chip, Tile, rank_block

GROUP_M = tl.constexpr(8)


@triton.jit
def _product(left, right, total, SWAP: tl.constexpr):
    """total + left @ right. With SWAP, `total` is transposed and the weight is the tensor core's first operand."""
    if SWAP:
        total = tl.dot(tl.trans(right), tl.trans(left), total, input_precision="ieee")
    else:
        total = tl.dot(left, right, total, input_precision="ieee")
    return total


@triton.jit
def _locate(offsets, experts, rows, n_tiles, BLOCK_M: tl.constexpr, BLOCK_E: tl.constexpr):
    """This program's expert, that expert's first and end row, and the program's number within the expert."""
    program = tl.program_id(0)
    if offsets is None:
        result = program * 0, program * 0, rows, program
    else:
        lane = tl.arange(0, BLOCK_E)
        firsts = tl.load(offsets + lane, lane < experts, other=0)
        ends = tl.load(offsets + lane + 1, lane < experts, other=0)
        programs = tl.cdiv(ends - firsts, BLOCK_M) * n_tiles
        passed = (tl.cumsum(programs, 0) <= program) & (lane < experts)
        expert = tl.sum(passed.to(tl.int32))
        # A spare program finds `experts` here, and so an empty range.
        first, end = tl.load(offsets + expert), tl.load(offsets + tl.minimum(expert + 1, experts))
        result = expert, first, end, program - tl.sum(tl.where(passed, programs, 0))
    return result


@triton.jit(do_not_specialize=["rows", "top_k"])
def _matmul(
    x, x_codes, x_scales, data, scale, part_scale, bias, a, b, low, pre, out, order, offsets,
    rows, experts, top_k, N, K, span, rank, lora_scale, out_scale, alpha, limit,
    part_rows, stride_expert, stride_row, stride_column, stride_scale_expert, stride_scale,
    GATHER: tl.constexpr, TRANSPOSED: tl.constexpr, ACTIVATION: tl.constexpr,
    FORMAT: tl.constexpr, PARTS: tl.constexpr, SCALE_ROWS: tl.constexpr, SCALE_COLUMNS: tl.constexpr,
    NATIVE_FP8: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    BLOCK_R: tl.constexpr, BLOCK_E: tl.constexpr, SWAP: tl.constexpr, STAGES: tl.constexpr, FP4_PLANES: tl.constexpr,
    EARLY: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """x [*, K] times an expert's weight, to [rows, N] before the activation.

    One program computes BLOCK_M rows of one expert by BLOCK_N columns. Under a gated activation, those
    columns are BLOCK_N / 2 of gate and the matching ones of up.
    """
    dtype: tl.constexpr = x.dtype.element_ty
    HALF: tl.constexpr = BLOCK_N // 2
    wait(OVERLAP and not EARLY)
    admit_next(OVERLAP)
    n_tiles = tl.cdiv(N, BLOCK_N)
    expert, first, end, program = _locate(offsets, experts, rows, n_tiles, BLOCK_M, BLOCK_E)
    if first >= end:
        return
    # Programs that run together cover GROUP_M row tiles, so that both operands are found in L2.
    group = program // (GROUP_M * n_tiles) * GROUP_M
    height = tl.minimum(tl.cdiv(end - first, BLOCK_M) - group, GROUP_M)
    within = program % (GROUP_M * n_tiles)
    m_tile, n_tile = group + within % height, within // height

    row = first + m_tile * BLOCK_M + tl.arange(0, BLOCK_M)
    row_mask = row < end
    row = tl.minimum(row, end - 1).to(tl.int64)
    source = row
    if GATHER:
        source = (tl.load(order + row) // top_k).to(tl.int64)
    lane = tl.arange(0, BLOCK_N)
    if ACTIVATION == "swiglu":
        n = n_tile * HALF + lane % HALF
        n_mask = n < part_rows
        n += lane // HALF * part_rows
    else:
        n = n_tile * BLOCK_N + lane
        n_mask = n < N

    expert = expert.to(tl.int64)
    data += expert * stride_expert
    if scale is not None:
        scale += expert * stride_scale_expert
    if part_scale is not None:
        part_scale += expert * PARTS
    total = tl.zeros((BLOCK_N, BLOCK_M) if SWAP else (BLOCK_M, BLOCK_N), tl.float32)
    r = tl.arange(0, BLOCK_R)
    if a is not None:
        a += expert * rank * K
        shrunk = tl.zeros((BLOCK_M, BLOCK_R), tl.float32)

    begin, depth = 0, K
    if span is not None:
        begin = tl.program_id(1) * span
        depth, out = tl.minimum(span, K - begin), out + tl.program_id(1).to(tl.int64) * rows * N
    tl.assume(depth > 0)  # If the loop might not run, ptxas makes each tensor-core instruction wait for the last.
    for done in tl.range(0, depth, BLOCK_K, num_stages=STAGES):
        start = tl.multiple_of(begin + done, BLOCK_K)
        k = start + tl.arange(0, BLOCK_K)
        x_at, k_mask = source[:, None] * K + k[None, :], k < K
        if x_codes is None:
            x_tile = tl.load(x + x_at, row_mask[:, None] & k_mask[None, :], other=0.0)
        if x_codes is not None:
            left = tl.load(x_codes + x_at, k_mask[None, :], other=0.0)
            right = tl.load(data + n[None, :] * stride_row + k[:, None], n_mask[None, :] & k_mask[:, None], other=0.0)
            partial = _product(left, right, tl.zeros_like(total), SWAP)
            by_row = tl.load(x_scales + source * tl.cdiv(K, 128) + start // 128)
            by_column = fp8_scales(scale, n, n_mask, start, part_rows, stride_scale, SCALE_ROWS, SCALE_COLUMNS)
            if SWAP:
                total += partial * (by_column[:, None] * by_row[None, :])
            else:
                total += partial * (by_row[:, None] * by_column[None, :])
        elif TRANSPOSED:
            tile = load_tile(
                data, scale, part_scale, k, k_mask, n_tile * BLOCK_N, N, part_rows, stride_row, stride_column,
                stride_scale, BLOCK_N, FORMAT, SCALE_ROWS, SCALE_COLUMNS, NATIVE_FP8, dtype,
            )  # fmt: skip
            total = _product(x_tile, tile, total, SWAP)
        elif FP4_PLANES:
            total = fp4_product(
                x_tile, total, data, scale, part_scale, n, n_mask, start, part_rows, stride_row, stride_scale,
                SCALE_COLUMNS,
            )  # fmt: skip
        else:
            tile = load_tile(
                data, scale, part_scale, n, n_mask, start, K, part_rows, stride_row, stride_column,
                stride_scale, BLOCK_K, FORMAT, SCALE_ROWS, SCALE_COLUMNS, NATIVE_FP8, dtype,
            )  # fmt: skip
            total = _product(x_tile, tl.trans(tile), total, SWAP)
        if a is not None:
            a_tile = tl.load(a + r[None, :] * K + k[:, None], (r < rank)[None, :] & k_mask[:, None], other=0.0)
            shrunk = tl.dot(x_tile, a_tile, shrunk, input_precision="ieee")

    wait(EARLY)
    if b is not None:
        b += expert * rank * N
        if a is not None:
            low_tile = (shrunk * lora_scale).to(dtype)
            if low is not None:
                low_mask = row_mask[:, None] & (r < tl.where(n_tile == 0, rank, 0))[None, :]
                tl.store(low + row[:, None] * rank + r[None, :], low_tile, low_mask)
            b_tile = tl.load(b + r[:, None] * N + n[None, :], (r < rank)[:, None] & n_mask[None, :], other=0.0)
            total = _product(low_tile, b_tile, total, SWAP)
        else:
            tl.assume(rank > 0)
            for passed in tl.range(0, rank, BLOCK_R, num_stages=1):
                at = passed + r
                low_tile = tl.load(low + row[:, None] * rank + at[None, :], (at < rank)[None, :], other=0.0)
                b_tile = tl.load(b + at[:, None] * N + n[None, :], (at < rank)[:, None] & n_mask[None, :], other=0.0)
                total = _product(low_tile, b_tile, total, SWAP)
    if SWAP:
        total = tl.trans(total)
    if out_scale is not None:
        total *= out_scale
    if bias is not None:
        total += tl.load(bias + expert * N + n, n_mask, other=0.0).to(tl.float32)[None, :]

    # Rounded before the activation whether or not it is kept, so that rollouts and training agree.
    result = total.to(out.dtype.element_ty)
    if pre is not None:
        tl.store(pre + row[:, None] * N + n[None, :], result, row_mask[:, None] & n_mask[None, :])
    width = N
    if ACTIVATION == "relu2":
        result, _, _ = activate(result.to(tl.float32), 0.0, alpha, limit, ACTIVATION)
    elif ACTIVATION != "none":
        if ACTIVATION == "swiglu":
            gate, up = tl.split(tl.permute(tl.reshape(result, (BLOCK_M, 2, HALF)), (0, 2, 1)))
            width = part_rows
        else:
            gate, up = tl.split(tl.reshape(result, (BLOCK_M, HALF, 2)))
            width = N // 2
        result, _, _ = activate(gate.to(tl.float32), up.to(tl.float32), alpha, limit, ACTIVATION)
        n = n_tile * HALF + tl.arange(0, HALF)
        n_mask = n < width
    tl.store(out + row[:, None] * width + n[None, :], result, row_mask[:, None] & n_mask[None, :])


def tiled(
    x: Tensor, weight: Weight, out: Any, pairs: Pairs | None, tile: Tile, chip: Chip, *, gather: bool = False,
    transposed: bool = False, activation: Activation = NO_ACTIVATION, rounded: tuple[Tensor, Tensor] | None = None,
    bias: Tensor | None = None, a: Tensor | None = None, b: Tensor | None = None, low: Tensor | None = None,
    lora_scale: float | None = None, pre: Tensor | None = None, out_scale: float | None = None,
    span: int | None = None, early: bool = False,
) -> None:  # fmt: skip
    """Fill `out`. The adapter's `low` is computed here if `a` is given, and is read otherwise.

    `rounded` is `x` as FP8 codes and scales. With `span`, `out` is [splits, rows, width], and each split sums that much
    of the depth. An `early` launch reads nothing but `low` from the kernel before it, and so may run beside it.
    """
    (experts, high, long), rows, data, block = weight.shape, out.shape[-2], weight.data, weight.block
    width, depth = (long, high) if transposed else (high, long)
    n, k, rank = tile.n, tile.k, 0 if b is None else b.shape[1]
    if weight.format == "fp8":
        # A scale that spans a whole row or part needs no kernel of its own for each width.
        block = 2**20 if block[0] >= high // weight.parts else block[0], 2**20 if block[1] >= long else block[1]
        # A tile that crossed scale blocks along a stored row would load a scale for every code.
        most = max(32, block[1] & -block[1])
        n, k = (min(n, most), k) if transposed else (n, min(k, most))
    if rounded:
        # Under their own type, codes go from shared memory to the tensor core with no stop in registers.
        data, k = data.view(torch.float8_e4m3fn), min(k, 128)
    if planes := "fp4" in weight.format:
        data, planes = data.view(torch.int32), chip.native_fp8 and x.dtype == torch.bfloat16 and tile.swap and k >= 64
    parts = 2 if activation.kind == "swiglu" else weight.parts
    m_tiles = -(-rows // tile.m) if pairs is None else min(rows, rows // tile.m + experts)
    _matmul[m_tiles * -(-width // n), len(out) if span else 1](
        x, *(rounded or (None, None)), data, weight.scale, weight.part_scale, bias, a, b, low, pre, out,
        pairs and pairs.order, pairs and pairs.offsets, rows, experts, pairs.top_k if pairs else 1, width, depth, span,
        rank, lora_scale, out_scale, activation.alpha, activation.limit, high // parts, *data.stride(),
        *((0, 0) if weight.scale is None else weight.scale.stride()[:2]),
        GATHER=gather, TRANSPOSED=transposed, ACTIVATION=activation.kind, FORMAT=weight.format, PARTS=weight.parts,
        SCALE_ROWS=block[0], SCALE_COLUMNS=block[1], NATIVE_FP8=chip.native_fp8, BLOCK_M=tile.m, BLOCK_N=n, BLOCK_K=k,
        BLOCK_R=rank_block(rank), BLOCK_E=max(256, 1 << (experts - 1).bit_length()), SWAP=tile.swap,
        STAGES=tile.stages, FP4_PLANES=planes, EARLY=early and chip.hopper, num_warps=tile.warps,
        num_stages=tile.stages, **overlapped(chip.hopper),
    )  # fmt: skip
