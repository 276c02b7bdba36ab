"""Load a weight tile in any format, and round activations to FP8. `codes.py` is the twin."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch_triton import admit_next, launch, overlapped, wait
from .tiles import Chip

EIGHT_BF16 = tl.constexpr((tl.bfloat16,) * 8)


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
def _e2m1_bf16(words, scales):
    """A word's eight codes times its scale, two to an instruction. For NVIDIA chips.

    A multiplication copies each nibble to a bf16's sign and to its lowest exponent bits, and a mask drops the
    rest. That is the code's value over 2**126.
    """
    v0, v1, v2, v3, v4, v5, v6, v7 = tl.inline_asm_elementwise(
        """{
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
        "=h,=h,=h,=h,=h,=h,=h,=h,r,f", [words, scales], EIGHT_BF16, is_pure=True, pack=1,
    )  # fmt: skip
    return tl.join(tl.join(v0, v4), tl.join(v2, v6)), tl.join(tl.join(v1, v5), tl.join(v3, v7))


@triton.jit
def fp8_scales(scale, rows, row_mask, column, part_rows, stride_scale, SCALE_ROWS: tl.constexpr,
               SCALE_COLUMNS: tl.constexpr):  # fmt: skip
    """The scale of each of `rows` at `column`. A second part starts a block grid of its own."""
    padded = tl.where(rows < part_rows, rows, rows - part_rows + tl.cdiv(part_rows, SCALE_ROWS) * SCALE_ROWS)
    return tl.load(scale + padded // SCALE_ROWS * stride_scale + column // SCALE_COLUMNS, row_mask, other=0.0)


@triton.jit
def _fp4_scales(scale, part_scale, rows, row_mask, column, part_rows, stride_scale, WIDTH: tl.constexpr,
                GROUP: tl.constexpr, NATIVE_FP8: tl.constexpr):  # fmt: skip
    """[rows, WIDTH / GROUP] in fp32, from `column`."""
    group = tl.multiple_of(column // GROUP, WIDTH // GROUP) + tl.arange(0, WIDTH // GROUP)
    mask = row_mask[:, None] & (group < stride_scale)[None, :]
    stored = tl.load(scale + rows[:, None] * stride_scale + group[None, :], mask, other=0)
    if part_scale is None:
        scales = (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    else:
        overall = tl.load(part_scale + (rows >= part_rows).to(tl.int32), row_mask, other=0.0)
        scales = _e4m3(stored, NATIVE_FP8) * overall[:, None]
    return scales


@triton.jit
def _e2m1_plane(quads, scales, NIBBLE: tl.constexpr):
    """As `_e2m1_bf16`, for one of the four codes in each 16 bits."""
    return tl.inline_asm_elementwise(
        f"""{{
        .reg .b32 p, bias, zero;
        mov.b32 bias, 0x7E807E80; mov.b32 zero, 0x80008000;
        shr.b32 p, $1, {NIBBLE // 2 * 8}; and.b32 p, p, {0x000F000F << NIBBLE % 2 * 4};
        mul.lo.u32 p, p, {0x1040 >> NIBBLE % 2 * 4}; and.b32 p, p, 0x81C081C0;
        fma.rn.bf16x2 p, p, bias, zero; fma.rn.bf16x2 $0, p, $2, zero;
        }}""",
        "=r,r,r", [quads, scales], tl.bfloat16, is_pure=True, pack=2,
    )  # fmt: skip


@triton.jit
def fp4_product(x, total, data, scale, part_scale, rows, row_mask, column, part_rows, stride_row, stride_scale,
                GROUP: tl.constexpr):  # fmt: skip
    """total + weight @ x.T, for bf16 `x` on NVIDIA chips.

    Every fourth column gets a product of its own. The codes are then decoded in the registers that feed the tensor
    core, and only the small `x` is rearranged.
    """
    WIDTH: tl.constexpr = x.shape[1]
    at = tl.multiple_of(column // 4, WIDTH // 4) + tl.arange(0, WIDTH // 4)
    mask = row_mask[:, None] & (at < 2 * stride_row)[None, :]
    quads = tl.load(data.to(tl.pointer_type(tl.int16)) + rows[:, None] * (2 * stride_row) + at[None, :], mask, other=0)
    scales = _fp4_scales(scale, part_scale, rows, row_mask, column, part_rows, stride_scale, WIDTH, GROUP, True)
    scales = tl.broadcast_to(scales.to(tl.bfloat16)[:, :, None], (rows.shape[0], WIDTH // GROUP, GROUP // 4))
    scales = tl.reshape(scales, quads.shape)
    even, odd = tl.split(tl.reshape(x, (x.shape[0], WIDTH // 4, 2, 2)))
    x0, x2 = tl.split(even)
    x1, x3 = tl.split(odd)
    total = tl.dot(_e2m1_plane(quads, scales, 0), tl.trans(x0), total)
    total = tl.dot(_e2m1_plane(quads, scales, 1), tl.trans(x1), total)
    total = tl.dot(_e2m1_plane(quads, scales, 2), tl.trans(x2), total)
    return tl.dot(_e2m1_plane(quads, scales, 3), tl.trans(x3), total)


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
        scales = _fp4_scales(
            scale, part_scale, rows, row_mask, column, part_rows, stride_scale, WIDTH, SCALE_COLUMNS, NATIVE_FP8
        )
        if FORMAT == "mxfp4":
            scales = tl.join(scales, scales)
        scales = tl.reshape(tl.join(scales, scales), words.shape)
        if NATIVE_FP8 and dtype == tl.bfloat16:
            even, odd = _e2m1_bf16(words, scales)
        else:
            even = tl.join(_e2m1_pair(words, 0, scales, dtype), _e2m1_pair(words, 2, scales, dtype))
            odd = tl.join(_e2m1_pair(words, 1, scales, dtype), _e2m1_pair(words, 3, scales, dtype))
        tile = tl.reshape(tl.join(even, odd), (words.shape[0], WIDTH))
    return tile


@triton.jit(do_not_specialize=["rows"])
def _round_to_fp8(x, codes, scales, rows, width, BLOCK: tl.constexpr, EARLY: tl.constexpr, OVERLAP: tl.constexpr):
    """One program rounds BLOCK rows of one group of 128 columns."""
    wait(OVERLAP and not EARLY)
    admit_next(OVERLAP)
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    column = tl.program_id(1) * 128 + tl.arange(0, 128)
    at, mask = row[:, None] * width + column[None, :], (row < rows)[:, None] & (column < width)[None, :]
    values = tl.load(x + at, mask, other=0.0).to(tl.float32)
    scale = tl.div_rn(tl.max(tl.abs(values), 1), 448.0)
    scale = tl.where(scale > 0, scale, 1.0)
    rounded = tl.div_rn(values, scale[:, None]).to(tl.float8e4nv)
    wait(OVERLAP and EARLY)
    tl.store(codes + at, rounded, mask)
    tl.store(scales + row * tl.num_programs(1) + tl.program_id(1), scale, row < rows)


def round_to_fp8(x: Tensor, chip: Chip, early: bool = False) -> tuple[Tensor, Tensor]:
    """E4M3 codes [rows, in] and fp32 scales [rows, in / 128] for a contiguous `x`.

    `early` says that the kernel before this one does not write `x`.
    """
    (rows, width), groups = x.shape, triton.cdiv(x.shape[1], 128)
    codes, scales = torch.empty_like(x, dtype=torch.float8_e4m3fn), x.new_empty(rows, groups, dtype=torch.float32)
    # With few rows the time is one thread's divisions, so each thread gets few.
    block, warps = (1, 1) if rows * groups <= 1024 else (16, 4)
    launch(_round_to_fp8, triton.cdiv(rows, block), groups)(
        x, codes, scales, rows, width, block, early, num_warps=warps, **overlapped(chip.hopper)
    )
    return codes, scales
