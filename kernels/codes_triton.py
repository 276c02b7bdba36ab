"""Load a weight tile in any format, and round activations to FP8. `codes.py` is the twin."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _e4m3(codes, NATIVE_FP8: tl.constexpr):
    if NATIVE_FP8:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:
        # Move sign, exponent and mantissa to their fp32 places, then correct the exponent's bias.
        bits = ((codes.to(tl.int32) << 24) >> 4) & -0x78100000
        values = bits.to(tl.float32, bitcast=True) * 2.0**120
    return values


@triton.jit
def _e2m1(words, NIBBLE: tl.constexpr, scale, dtype: tl.constexpr):
    bits = ((words << (28 - 4 * NIBBLE)) >> 6) & -0x7E400000
    return (bits.to(tl.float32, bitcast=True) * 2.0**126 * scale).to(dtype)


@triton.jit
def _e2m1_pair(words, NIBBLE: tl.constexpr, scale, dtype: tl.constexpr):
    return tl.join(_e2m1(words, NIBBLE, scale, dtype), _e2m1(words, NIBBLE + 4, scale, dtype))


@triton.jit
def fp8_scales(scale, rows, row_mask, column, part_rows, stride_scale, SCALE_ROWS: tl.constexpr,
               SCALE_COLUMNS: tl.constexpr):  # fmt: skip
    """The scale of each of `rows` at `column`. A second part starts a block grid of its own."""
    padded = tl.where(rows < part_rows, rows, rows - part_rows + tl.cdiv(part_rows, SCALE_ROWS) * SCALE_ROWS)
    return tl.load(scale + padded // SCALE_ROWS * stride_scale + column // SCALE_COLUMNS, row_mask, other=0.0)


@triton.jit
def load_tile(
    data, scale, part_scale, rows, row_mask, column, columns, part_rows, stride_row, stride_column, stride_scale,
    WIDTH: tl.constexpr, FORMAT: tl.constexpr, SCALE_ROWS: tl.constexpr, SCALE_COLUMNS: tl.constexpr,
    NATIVE_FP8: tl.constexpr, dtype: tl.constexpr,
):  # fmt: skip
    """One expert's stored `rows` by WIDTH columns from `column`, as `dtype`, zero outside the matrix.

    4-bit `data` is read as int32 words of eight codes, and `stride_row` then counts words.
    """
    if FORMAT == "plain" or FORMAT == "fp8":
        at = column + tl.arange(0, WIDTH)
        mask = row_mask[:, None] & (at < columns)[None, :]
        tile = tl.load(data + rows[:, None] * stride_row + at[None, :] * stride_column, mask, other=0)
        if FORMAT == "fp8":
            if SCALE_COLUMNS % WIDTH == 0:
                scales = fp8_scales(scale, rows, row_mask, column, part_rows, stride_scale, SCALE_ROWS, SCALE_COLUMNS)
                scales = scales[:, None]
            else:
                scales = fp8_scales(
                    scale, rows[:, None], mask, at[None, :], part_rows, stride_scale, SCALE_ROWS, SCALE_COLUMNS
                )
            tile = (_e4m3(tile, NATIVE_FP8) * scales).to(dtype)
    else:
        # A row's length is its stride, whose alignment the compiler knows: the loads stay wide.
        at = tl.multiple_of(column // 8, WIDTH // 8) + tl.arange(0, WIDTH // 8)
        mask = row_mask[:, None] & (at < stride_row)[None, :]
        words = tl.load(data + rows[:, None] * stride_row + at[None, :], mask, other=0)
        GROUPS: tl.constexpr = WIDTH // SCALE_COLUMNS
        group = tl.multiple_of(column // SCALE_COLUMNS, GROUPS) + tl.arange(0, GROUPS)
        group_mask = row_mask[:, None] & (group < stride_scale)[None, :]
        stored = tl.load(scale + rows[:, None] * stride_scale + group[None, :], group_mask, other=0)
        if FORMAT == "nvfp4":
            overall = tl.load(part_scale + (rows >= part_rows).to(tl.int32), row_mask, other=0.0)
            scales = _e4m3(stored, NATIVE_FP8) * overall[:, None]
        else:
            scales = (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
            scales = tl.join(scales, scales)
        scales = tl.reshape(tl.join(scales, scales), words.shape)
        even = tl.join(_e2m1_pair(words, 0, scales, dtype), _e2m1_pair(words, 2, scales, dtype))
        odd = tl.join(_e2m1_pair(words, 1, scales, dtype), _e2m1_pair(words, 3, scales, dtype))
        tile = tl.reshape(tl.join(even, odd), (words.shape[0], WIDTH))
    return tile


@triton.jit(do_not_specialize=["rows"])
def _round_to_fp8(x, codes, scales, rows, width, BLOCK: tl.constexpr):
    """One program rounds BLOCK rows of one group of 128 columns."""
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    column = tl.program_id(1) * 128 + tl.arange(0, 128)
    at, mask = row[:, None] * width + column[None, :], (row < rows)[:, None] & (column < width)[None, :]
    values = tl.load(x + at, mask, other=0.0).to(tl.float32)
    scale = tl.div_rn(tl.max(tl.abs(values), 1), 448.0)
    scale = tl.where(scale > 0, scale, 1.0)
    tl.store(codes + at, tl.div_rn(values, scale[:, None]).to(tl.float8e4nv).to(tl.uint8, bitcast=True), mask)
    tl.store(scales + row * tl.num_programs(1) + tl.program_id(1), scale, row < rows)


def round_to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """E4M3 codes [rows, in] and fp32 scales [rows, in / 128] for a contiguous `x`."""
    (rows, width), groups = x.shape, triton.cdiv(x.shape[1], 128)
    codes, scales = torch.empty_like(x, dtype=torch.uint8), x.new_empty(rows, groups, dtype=torch.float32)
    _round_to_fp8[triton.cdiv(rows, 16), groups](x, codes, scales, rows, width, BLOCK=16)
    return codes, scales
