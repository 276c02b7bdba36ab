"""Dequantize weight tiles inside a GEMM, and quantize activations to FP8. `quant_ref.py` is the reference.

"Rows" and "columns" here are those of the weight as it is stored, whichever way the GEMM multiplies by it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..int_math import cdiv
from ..launch import gdc_launch_dependents, gdc_wait, launch, pdl_options
from ..operands import DeviceInfo
from . import quant_ref

E4M3_MAX = tl.constexpr(quant_ref.E4M3_MAX)
ACTIVATION_GROUP_SIZE = tl.constexpr(quant_ref.ACTIVATION_GROUP_SIZE)
EIGHT_BF16 = tl.constexpr((tl.bfloat16,) * 8)
# With up to this many groups, the kernel takes as long as one thread's divisions, so each group gets a warp.
MAX_GROUPS_FOR_ONE_WARP_EACH = 1024


class WeightPointers(NamedTuple):
    """One expert's matrix, inside a kernel. 4-bit data is addressed as int32 words of eight values."""

    data: tl.tensor
    scale: tl.tensor | None
    global_scale: tl.tensor | None  # NVFP4 only.
    part_rows: tl.tensor  # Rows of the first part. Those after them have scales of their own.
    stride_row: tl.tensor
    stride_column: tl.tensor
    stride_scale_row: tl.tensor


class QuantizedActivations(NamedTuple):
    """The input of a W8A8 GEMM."""

    data: Tensor  # E4M3 [M, K]
    scale: Tensor  # fp32 [M, K / ACTIVATION_GROUP_SIZE]


@triton.jit
def _e4m3_to_fp32(data, NATIVE_FP8: tl.constexpr):
    """Convert E4M3 bytes, on GPUs with or without that type."""
    if NATIVE_FP8:
        values = data.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:
        # Move sign, exponent and mantissa to their fp32 places (the mask is 0x87F00000 as an int32). Then correct the
        # exponent's bias, from 7 to 127.
        bits = ((data.to(tl.int32) << 24) >> 4) & -0x78100000
        values = bits.to(tl.float32, bitcast=True) * 2.0**120
    return values


@triton.jit
def _dequantize_nibble(words, NIBBLE: tl.constexpr, scale, dtype: tl.constexpr):
    """Dequantize one of each word's eight E2M1 values, on any GPU."""
    # As for E4M3. The mask is 0x81C00000, and the bias goes from 1 to 127.
    bits = ((words << (28 - 4 * NIBBLE)) >> 6) & -0x7E400000
    return (bits.to(tl.float32, bitcast=True) * 2.0**126 * scale).to(dtype)


@triton.jit
def _dequantize_two_nibbles(words, NIBBLE: tl.constexpr, scale, dtype: tl.constexpr):
    """Dequantize values NIBBLE and NIBBLE + 4 of each word, into a new last dimension."""
    return tl.join(_dequantize_nibble(words, NIBBLE, scale, dtype), _dequantize_nibble(words, NIBBLE + 4, scale, dtype))


@triton.jit
def _dequantize_words_ptx(words, scales):
    """Dequantize each word's eight E2M1 values to bf16, two to an instruction. Return the even and the odd ones.

    `prmt` puts two nibbles into the halves of a register. Multiplying by 0x1040 copies each nibble to a bf16's sign
    and to its lowest exponent bits, and the mask 0x81C0 drops the rest. That is the value over 2**126, which is 0x7E80
    in bf16. An fma with -0.0 (0x8000) is a multiplication.
    """
    v0, v1, v2, v3, v4, v5, v6, v7 = tl.inline_asm_elementwise(
        asm="""{
        .reg .b32 even, odd, scale, bias, zero, p<4>;
        mov.b32 bias, 0x7E807E80; mov.b32 zero, 0x80008000; cvt.rn.bf16x2.f32 scale, $9, $9;
        and.b32 even, $8, 0x0F0F0F0F; shr.b32 odd, $8, 4; and.b32 odd, odd, 0x0F0F0F0F;
        prmt.b32 p0, even, odd, 0x8480; prmt.b32 p1, even, odd, 0x8581;
        prmt.b32 p2, even, odd, 0x8682; prmt.b32 p3, even, odd, 0x8783;
        mul.lo.u32 p0, p0, 0x1040; and.b32 p0, p0, 0x81C081C0; fma.rn.bf16x2 p0, p0, bias, zero;
        mul.lo.u32 p1, p1, 0x1040; and.b32 p1, p1, 0x81C081C0; fma.rn.bf16x2 p1, p1, bias, zero;
        mul.lo.u32 p2, p2, 0x1040; and.b32 p2, p2, 0x81C081C0; fma.rn.bf16x2 p2, p2, bias, zero;
        mul.lo.u32 p3, p3, 0x1040; and.b32 p3, p3, 0x81C081C0; fma.rn.bf16x2 p3, p3, bias, zero;
        fma.rn.bf16x2 p0, p0, scale, zero; mov.b32 {$0, $1}, p0;
        fma.rn.bf16x2 p1, p1, scale, zero; mov.b32 {$2, $3}, p1;
        fma.rn.bf16x2 p2, p2, scale, zero; mov.b32 {$4, $5}, p2;
        fma.rn.bf16x2 p3, p3, scale, zero; mov.b32 {$6, $7}, p3;
        }""",
        constraints="=h,=h,=h,=h,=h,=h,=h,=h,r,f",
        args=[words, scales],
        dtype=EIGHT_BF16,
        is_pure=True,
        pack=1,
    )
    # The last join varies fastest, so joining these two gives the values in order.
    return tl.join(tl.join(v0, v4), tl.join(v2, v6)), tl.join(tl.join(v1, v5), tl.join(v3, v7))


@triton.jit
def _dequantize_nibble_ptx(quads, scales, NIBBLE: tl.constexpr):
    """Dequantize one of the four E2M1 values in each int16 to bf16, with the trick of `_dequantize_words_ptx`."""
    return tl.inline_asm_elementwise(
        asm=f"""{{
        .reg .b32 p, bias, zero;
        mov.b32 bias, 0x7E807E80; mov.b32 zero, 0x80008000;
        shr.b32 p, $1, {NIBBLE // 2 * 8}; and.b32 p, p, {0x000F000F << NIBBLE % 2 * 4};
        mul.lo.u32 p, p, {0x1040 >> NIBBLE % 2 * 4}; and.b32 p, p, 0x81C081C0;
        fma.rn.bf16x2 p, p, bias, zero; fma.rn.bf16x2 $0, p, $2, zero;
        }}""",
        constraints="=r,r,r",
        args=[quads, scales],
        dtype=tl.bfloat16,
        is_pure=True,
        pack=2,
    )


@triton.jit
def load_fp8_scales(weight, rows, mask, column, SCALE_ROWS: tl.constexpr, SCALE_COLUMNS: tl.constexpr):
    """Load the block scale of each of `rows` at `column`."""
    # The second part starts a block of its own, even if the first ends within one.
    part_rows = weight.part_rows
    padded_rows = tl.where(rows < part_rows, rows, rows - part_rows + tl.cdiv(part_rows, SCALE_ROWS) * SCALE_ROWS)
    scale_ptrs = weight.scale + padded_rows // SCALE_ROWS * weight.stride_scale_row + column // SCALE_COLUMNS
    return tl.load(scale_ptrs, mask, other=0.0)


@triton.jit
def _load_fp4_scales(
    weight, rows, row_mask, first_column, COLUMNS: tl.constexpr, GROUP_SIZE: tl.constexpr, NATIVE_FP8: tl.constexpr
):
    """Load the scales of `rows` by COLUMNS values, as fp32 [rows, COLUMNS / GROUP_SIZE]."""
    GROUPS: tl.constexpr = COLUMNS // GROUP_SIZE
    groups = tl.multiple_of(first_column // GROUP_SIZE, GROUPS) + tl.arange(0, GROUPS)
    mask = row_mask[:, None] & (groups < weight.stride_scale_row)[None, :]
    stored = tl.load(weight.scale + rows[:, None] * weight.stride_scale_row + groups[None, :], mask, other=0)
    if weight.global_scale is None:
        # MXFP4: an E8M0 scale is the exponent of an fp32.
        scales = (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    else:
        part = (rows >= weight.part_rows).to(tl.int32)
        global_scale = tl.load(weight.global_scale + part, row_mask, other=0.0)
        scales = _e4m3_to_fp32(stored, NATIVE_FP8) * global_scale[:, None]
    return scales


@triton.jit
def fp4_dot(x, acc, weight, rows, row_mask, first_column, GROUP_SIZE: tl.constexpr):
    """Return `acc + weight_tile @ x.T` for a 4-bit weight and bf16 `x` [BLOCK_M, BLOCK_K]. NVIDIA GPUs only.

    Every fourth column gets an MMA of its own. The weight is then dequantized in the registers that feed the tensor
    core, and only the small `x` is rearranged.
    """
    BLOCK_K: tl.constexpr = x.shape[1]
    # A quad is an int16 of four values, so a row has twice as many quads as words.
    columns = tl.multiple_of(first_column // 4, BLOCK_K // 4) + tl.arange(0, BLOCK_K // 4)
    mask = row_mask[:, None] & (columns < 2 * weight.stride_row)[None, :]
    quad_ptr = weight.data.to(tl.pointer_type(tl.int16))
    quads = tl.load(quad_ptr + rows[:, None] * (2 * weight.stride_row) + columns[None, :], mask, other=0)
    scales = _load_fp4_scales(weight, rows, row_mask, first_column, BLOCK_K, GROUP_SIZE, NATIVE_FP8=True)
    scales = scales.to(tl.bfloat16)[:, :, None]
    scales = tl.broadcast_to(scales, (rows.shape[0], BLOCK_K // GROUP_SIZE, GROUP_SIZE // 4))
    scales = tl.reshape(scales, quads.shape)
    even, odd = tl.split(tl.reshape(x, (x.shape[0], BLOCK_K // 4, 2, 2)))
    x0, x2 = tl.split(even)
    x1, x3 = tl.split(odd)
    acc = tl.dot(_dequantize_nibble_ptx(quads, scales, 0), tl.trans(x0), acc)
    acc = tl.dot(_dequantize_nibble_ptx(quads, scales, 1), tl.trans(x1), acc)
    acc = tl.dot(_dequantize_nibble_ptx(quads, scales, 2), tl.trans(x2), acc)
    return tl.dot(_dequantize_nibble_ptx(quads, scales, 3), tl.trans(x3), acc)


@triton.jit
def load_weight_tile(
    weight,
    rows,
    row_mask,
    first_column,
    num_columns,
    COLUMNS: tl.constexpr,
    WEIGHT_FORMAT: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    SCALE_COLUMNS: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    dtype: tl.constexpr,
):
    """Load `rows` by COLUMNS columns from `first_column`, dequantized to `dtype`, and zero outside the matrix."""
    if WEIGHT_FORMAT == "plain" or WEIGHT_FORMAT == "fp8":
        columns = first_column + tl.arange(0, COLUMNS)
        mask = row_mask[:, None] & (columns < num_columns)[None, :]
        tile_ptrs = weight.data + rows[:, None] * weight.stride_row + columns[None, :] * weight.stride_column
        tile = tl.load(tile_ptrs, mask, other=0)
        if WEIGHT_FORMAT == "fp8":
            if SCALE_COLUMNS % COLUMNS == 0:
                # The tile's columns lie in one block, so each row has one scale.
                scales = load_fp8_scales(weight, rows, row_mask, first_column, SCALE_ROWS, SCALE_COLUMNS)[:, None]
            else:
                scales = load_fp8_scales(weight, rows[:, None], mask, columns[None, :], SCALE_ROWS, SCALE_COLUMNS)
            tile = (_e4m3_to_fp32(tile, NATIVE_FP8) * scales).to(dtype)
    else:
        # The mask compares with the stride, whose alignment the compiler knows, so that the loads stay vectorized.
        columns = tl.multiple_of(first_column // 8, COLUMNS // 8) + tl.arange(0, COLUMNS // 8)
        mask = row_mask[:, None] & (columns < weight.stride_row)[None, :]
        words = tl.load(weight.data + rows[:, None] * weight.stride_row + columns[None, :], mask, other=0)
        scales = _load_fp4_scales(weight, rows, row_mask, first_column, COLUMNS, SCALE_COLUMNS, NATIVE_FP8)
        # Repeat each scale for its group's words: two in NVFP4, and four in MXFP4.
        if WEIGHT_FORMAT == "mxfp4":
            scales = tl.join(scales, scales)
        scales = tl.reshape(tl.join(scales, scales), words.shape)
        if NATIVE_FP8 and dtype == tl.bfloat16:  # Only NVIDIA GPUs are listed with native FP8.
            even, odd = _dequantize_words_ptx(words, scales)
        else:
            even = tl.join(
                _dequantize_two_nibbles(words, 0, scales, dtype), _dequantize_two_nibbles(words, 2, scales, dtype)
            )
            odd = tl.join(
                _dequantize_two_nibbles(words, 1, scales, dtype), _dequantize_two_nibbles(words, 3, scales, dtype)
            )
        tile = tl.reshape(tl.join(even, odd), (words.shape[0], COLUMNS))
    return tile


@triton.jit(do_not_specialize=["M"])
def _quantize_activations_kernel(
    x_ptr,  # [M, K]
    out_ptr,  # E4M3 [M, K]
    scale_ptr,  # fp32 [M, groups]
    M,
    K,
    BLOCK_M: tl.constexpr,
    DEFER_WAIT: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Quantize to FP8, with a scale for each row and group of columns.

    Grid: (row blocks, groups). One program quantizes BLOCK_M rows of one group.
    PDL: waits at the start or, with DEFER_WAIT, only before it stores.
    """
    gdc_wait(USE_PDL and not DEFER_WAIT)
    gdc_launch_dependents(USE_PDL)
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = tl.program_id(1) * ACTIVATION_GROUP_SIZE + tl.arange(0, ACTIVATION_GROUP_SIZE)
    offsets = rows[:, None] * K + columns[None, :]
    mask = (rows < M)[:, None] & (columns < K)[None, :]
    x = tl.load(x_ptr + offsets, mask, other=0.0).to(tl.float32)
    scale = tl.div_rn(tl.max(tl.abs(x), 1), E4M3_MAX)
    scale = tl.where(scale > 0, scale, 1.0)
    quantized = tl.div_rn(x, scale[:, None]).to(tl.float8e4nv)
    gdc_wait(USE_PDL and DEFER_WAIT)
    tl.store(out_ptr + offsets, quantized, mask)
    tl.store(scale_ptr + rows * tl.num_programs(1) + tl.program_id(1), scale, rows < M)


def quantize_activations(x: Tensor, device_info: DeviceInfo, defer_wait: bool = False) -> QuantizedActivations:
    """Quantize contiguous `x` [M, K] to FP8 for a W8A8 GEMM.

    Pass `defer_wait` only if the previous kernel does not write `x`.
    """
    m, k = x.shape
    num_groups = cdiv(k, quant_ref.ACTIVATION_GROUP_SIZE)
    data = torch.empty_like(x, dtype=quant_ref.E4M3)
    scale = x.new_empty(m, num_groups, dtype=torch.float32)
    one_warp_each = m * num_groups <= MAX_GROUPS_FOR_ONE_WARP_EACH
    block_m = 1 if one_warp_each else 16
    launch(_quantize_activations_kernel, cdiv(m, block_m), num_groups)(
        x_ptr=x,
        out_ptr=data,
        scale_ptr=scale,
        M=m,
        K=k,
        BLOCK_M=block_m,
        DEFER_WAIT=defer_wait,
        num_warps=1 if one_warp_each else 4,
        **pdl_options(device_info.hopper),
    )
    return QuantizedActivations(data, scale)
