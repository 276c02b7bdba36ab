"""Dequantize NVFP4 and MXFP4 tiles from shared memory into WGMMA's register operand.

The weight is read as it is stored, and K keeps its order. An E2M1 code's bits are moved to a bf16's sign and lowest
exponent bits, which gives its value over 2**126. One multiplication applies both the scale and most of that factor.
The rest, ACCUMULATOR_SCALE, is applied after the main loop. Powers of 2 change no rounding, so a weight has the value
that it has in `quant.py`, for scales from 2**-101 to below 2**26.

Scales arrive as the int32 word that covers WORD_COLUMNS stored columns of a row. In NVFP4, that is its four bytes. In
MXFP4 it is the aligned word that holds the two bytes, since a row of 2,880 columns has 90 and `cp.async` copies 4.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

WORD_COLUMNS = gl.constexpr(64)
ACCUMULATOR_SCALE = gl.constexpr(2.0**24)
SCALE_FACTOR = gl.constexpr(2.0**126 / ACCUMULATOR_SCALE.value)

# `prmt` picks two bytes whose high nibbles are the codes, from the word or from the word shifted by a nibble. Above
# each it puts a byte that repeats the code's sign. The shift and the mask leave the sign at bit 15, the rest at 8 to 6.
_DEQUANTIZE_PAIR = """{{
    .reg .b32 p;
    shl.b32 p, $1, 4; prmt.b32 p, p, $1, {selector};
    shl.b32 p, p, 2; and.b32 p, p, 0x81C081C0;
    mul.rn.bf16x2 $0, p, {scales};
}}"""
# The operands are two copies each of the word and the selector, and the two scales.
DEQUANTIZE_BYTE = gl.constexpr(_DEQUANTIZE_PAIR.format(selector="$3", scales="$5"))
# The operands are two int16 in one register, two copies of the selector, and the two scales.
DEQUANTIZE_NIBBLE = gl.constexpr(_DEQUANTIZE_PAIR.format(selector="$2", scales="$4"))
# The selectors of both nibbles of byte 0, and of the low nibbles of bytes 0 and 2.
FIRST_BYTE = gl.constexpr(0xC480)
FIRST_NIBBLES = gl.constexpr(0xA280)
# Added to a selector, these move it on by a byte, and from low nibbles to high ones.
NEXT_BYTE = gl.constexpr(0x1111)
HIGH_NIBBLES = gl.constexpr(0x4444)

# Each takes two words and the index of a byte in each, and returns the two scales times SCALE_FACTOR, in bf16. For
# NVFP4 that factor is in the two global scales that follow.
CONVERT_E4M3 = gl.constexpr("""{
    .reg .b32 p; .reg .b16 low, high; .reg .f32 first, second;
    mad.lo.u32 p, $4, 0x10, $3; add.u32 p, p, 0x40; prmt.b32 p, $1, $2, p;
    cvt.u16.u32 low, p; cvt.rn.f16x2.e4m3x2 p, low; mov.b32 {low, high}, p;
    cvt.f32.f16 first, low; mul.rn.f32 first, first, $5;
    cvt.f32.f16 second, high; mul.rn.f32 second, second, $6;
    cvt.rn.bf16x2.f32 $0, second, first;
}""")
CONVERT_E8M0 = gl.constexpr("""{
    .reg .b32 p, factor;
    mad.lo.u32 p, $4, 0x100, $3; add.u32 p, p, 0x400; prmt.b32 p, $1, $2, p;
    shl.b32 p, p, 7; and.b32 p, p, 0x7F807F80;
    mov.b32 factor, 0x72807280; mul.rn.bf16x2 $0, p, factor;
}""")


@gluon.jit
def _group(like, SIZE: gl.constexpr, AXIS: gl.constexpr):
    """Split a matrix's AXIS into SIZE groups, and the places within a group."""
    if AXIS == 0:
        grouped = like.reshape(SIZE, like.shape[0] // SIZE, like.shape[1])
    else:
        grouped = like.reshape(like.shape[0], SIZE, like.shape[1] // SIZE)
    return grouped


@gluon.jit
def _one_for_each_group(like, SIZE: gl.constexpr, AXIS: gl.constexpr):
    """Return zeros with SIZE along AXIS, in the layout that `_repeat` turns into that of `like`."""
    layout: gl.constexpr = gl.SliceLayout(AXIS + 1, _group(like, SIZE, AXIS).type.layout)
    return gl.full([SIZE, like.shape[1]] if AXIS == 0 else [like.shape[0], SIZE], 0, gl.int32, layout)


@gluon.jit
def _repeat(values, like, AXIS: gl.constexpr):
    """Repeat each of `values` along AXIS, to the shape and layout of `like`. No data moves between threads."""
    repeated, _ = gl.broadcast(gl.expand_dims(values, AXIS + 1), _group(like, values.shape[AXIS], AXIS))
    return gl.convert_layout(repeated.reshape(like.shape), like.type.layout, assert_trivial=True)


@gluon.jit
def _load_repeated(buffer, like, AXIS: gl.constexpr):
    """Load from shared memory, and repeat as `_repeat` does."""
    return _repeat(buffer.load(_one_for_each_group(like, buffer.shape[AXIS], AXIS).type.layout), like, AXIS)


@gluon.jit
def _indices(like):
    """Return the row and the column of each of a matrix's elements, ready to broadcast."""
    rows = gl.arange(0, like.shape[0], gl.SliceLayout(1, like.type.layout))
    columns = gl.arange(0, like.shape[1], gl.SliceLayout(0, like.type.layout))
    return rows[:, None], columns[None, :]


@gluon.jit
def _convert_scales(words, rows, columns, global_scale, num_columns, FORMAT: gl.constexpr):
    """Return the scales at a tile's stored `rows` and `columns`, times SCALE_FACTOR, out of their `words`.

    The tile starts at an even row and at a multiple of 128 columns. The weight has `num_columns`.
    """
    if FORMAT == "nvfp4":
        args = [words, (columns >> 4) & 3, global_scale * SCALE_FACTOR]
        scales = gl.inline_asm_elementwise(CONVERT_E4M3, "=r,r,r,r,r,f,f", args, gl.bfloat16, is_pure=True, pack=2)
    else:
        args = [words, ((rows & 1) * (num_columns >> 5) + (columns >> 5)) & 3]
        scales = gl.inline_asm_elementwise(CONVERT_E8M0, "=r,r,r,r,r", args, gl.bfloat16, is_pure=True, pack=2)
    return scales


@gluon.jit
def _load_mxfp4_scales(w_scale, K, operand, START: gl.constexpr):
    """Return the scale of each of `operand`'s elements, from the word `w_scale` [rows, 1] of each row."""
    GROUP_SIZE: gl.constexpr = 32
    groups = _one_for_each_group(operand, operand.shape[1] // GROUP_SIZE, 1)
    rows, group = _indices(groups)
    words = _load_repeated(w_scale, groups, 1)
    return _repeat(_convert_scales(words, rows, START + group * GROUP_SIZE, None, K, "mxfp4"), operand, 1)


@gluon.constexpr_function
def _shuffle_layout(rows, groups, num_warps):
    """Return the layout of [rows, groups, the four threads of a row], in which rows 8 apart share a register."""
    warps = [[16 * warp, 0, 0] for warp in (1, 2, 4) if warp < num_warps]
    registers = [[8, 0, 0]] + [[0, group, 0] for group in (1, 2) if group < groups]
    registers += [[64, 0, 0]] * (rows // (32 * num_warps))
    lanes = [[0, 0, 1], [0, 0, 2], [1, 0, 0], [2, 0, 0], [4, 0, 0]]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [rows, groups, 4])


@gluon.jit
def _load_nvfp4_scales(w_scale, global_scale, operand, START: gl.constexpr):
    """Return each element's scale. Each of a row's four threads converts one scale, and they exchange them."""
    ROWS: gl.constexpr = operand.shape[0]
    GROUPS: gl.constexpr = operand.shape[1] // 16
    layout: gl.constexpr = _shuffle_layout(ROWS, GROUPS, gl.num_warps())
    own = gl.full([ROWS, 4], 0, gl.int32, gl.SliceLayout(1, layout))
    global_scale = gl.convert_layout(global_scale, gl.SliceLayout(1, own.type.layout), assert_trivial=True)[:, None]
    rows, threads = _indices(own)
    scales = _convert_scales(_load_repeated(w_scale, own, 1), rows, 16 * threads, global_scale, None, "nvfp4")
    sources = START % WORD_COLUMNS // 16 + gl.arange(0, GROUPS, gl.SliceLayout(0, gl.SliceLayout(2, layout)))
    scales = gl.inline_asm_elementwise(
        asm="shfl.sync.idx.b32 $0, $1, $2, 0x1C1F, 0xFFFFFFFF;",  # Within each four lanes.
        constraints="=r,r,r,r",
        args=gl.broadcast(scales[:, None, :], sources[None, :, None]),
        dtype=gl.bfloat16,
        is_pure=True,
        pack=2,
    )
    # Of a group's 16 columns, thread t has 2 * t, 2 * t + 1, and the two that are 8 further on.
    scales = gl.join(scales, scales)
    scales = gl.join(scales, scales).permute(0, 1, 3, 2, 4).reshape(operand.shape)
    return gl.convert_layout(scales, operand.type.layout, assert_trivial=True)


@gluon.jit
def _dequantize_bytes(words, scales):
    """Return each element's value, given the word that holds it and its scale."""
    _, columns = _indices(words)
    args = [words, FIRST_BYTE + NEXT_BYTE * ((columns >> 1) & 3), scales]
    return gl.inline_asm_elementwise(DEQUANTIZE_BYTE, "=r,r,r,r,r,r", args, gl.bfloat16, is_pure=True, pack=2)


@gluon.jit
def dequantize(
    w, w_scale, global_scale, K, START: gl.constexpr, LENGTH: gl.constexpr, layout: gl.constexpr, FORMAT: gl.constexpr
):
    """Return LENGTH columns from START of a tile, as the bf16 operand [rows, LENGTH] in `layout`.

    `w` is int32 [rows, BLOCK_K / 8], `w_scale` int32 [rows, BLOCK_K / 64], and NVFP4's `global_scale` fp32 [rows]. The
    operand gives each of four threads one byte of every word. So all four load the word, and each selects its byte.
    """
    gl.static_assert(LENGTH <= WORD_COLUMNS)
    operand = gl.full([w.shape[0], LENGTH], 0, gl.int32, layout)
    w_scale = w_scale.slice(START // WORD_COLUMNS, 1, 1)
    if FORMAT == "nvfp4":
        scales = _load_nvfp4_scales(w_scale, global_scale, operand, START)
    else:
        scales = _load_mxfp4_scales(w_scale, K, operand, START)
    values = _dequantize_bytes(_load_repeated(w.slice(START // 8, LENGTH // 8, 1), operand, 1), scales)
    return gl.convert_layout(values, layout, assert_trivial=True)


@gluon.jit
def dequantize_runs(w, w_scale, global_scale, K, like, FORMAT: gl.constexpr):
    """Return a whole tile in bf16, in the layout of `like`, which gives each thread runs of WORD_COLUMNS."""
    GROUP_SIZE: gl.constexpr = 16 if FORMAT == "nvfp4" else 32
    groups = _one_for_each_group(like, like.shape[1] // GROUP_SIZE, 1)
    rows, group = _indices(groups)
    if FORMAT == "nvfp4":
        global_scale = gl.convert_layout(global_scale, gl.SliceLayout(1, groups.type.layout), True)[:, None]
    scales = _convert_scales(_load_repeated(w_scale, groups, 1), rows, group * GROUP_SIZE, global_scale, K, FORMAT)
    return _dequantize_bytes(_load_repeated(w, like, 1), _repeat(scales, like, 1))


@gluon.jit
def to_stored_order(values):
    """Reorder the 128 rows of a transposed tile's operand or result, from WGMMA's order to the weight's.

    A thread has rows r, r + 8, r + 64 and r + 72 in WGMMA. They stand for four adjacent columns of the weight.
    """
    return values.reshape(2, 4, 2, 8, values.shape[1]).permute(1, 3, 0, 2, 4).reshape(values.shape)


@gluon.jit
def to_wgmma_order(values):
    """Undo `to_stored_order`."""
    return values.reshape(4, 8, 2, 2, values.shape[1]).permute(2, 0, 3, 1, 4).reshape(values.shape)


@gluon.jit
def _dequantize_nibble(quads, scales, NIBBLE: gl.constexpr):
    """Dequantize one of the four codes in each int16."""
    selector = gl.to_tensor(FIRST_NIBBLES + NEXT_BYTE * (NIBBLE // 2) + HIGH_NIBBLES * (NIBBLE % 2))
    args = [quads, selector, scales]
    return gl.inline_asm_elementwise(DEQUANTIZE_NIBBLE, "=r,r,r,r,r", args, gl.bfloat16, is_pure=True, pack=2)


@gluon.jit
def dequantize_transposed(
    w, w_scale, global_scale, N, START: gl.constexpr, LENGTH: gl.constexpr, layout: gl.constexpr, FORMAT: gl.constexpr
):
    """Return LENGTH stored rows from START of a tile, as the bf16 operand [128, LENGTH] in `layout` and WGMMA's order.

    `w` is int16 [BLOCK_K, 32], `w_scale` int32 [BLOCK_K, 2], and NVFP4's `global_scale` a scalar. Shared memory
    transposes 16 bits at a time, so a thread gets quads of four adjacent columns, which share a scale.
    """
    like = _one_for_each_group(to_stored_order(gl.full([128, LENGTH], 0, gl.int32, layout)), 32, 0)
    quads = w.slice(START, LENGTH).permute((1, 0)).load(like.type.layout)
    scale_words = _load_repeated(w_scale.slice(START, LENGTH).permute((1, 0)), like, 0)
    quad, rows = _indices(like)
    scales = _convert_scales(scale_words, rows, 4 * quad, global_scale, N, FORMAT)
    even = gl.join(_dequantize_nibble(quads, scales, 0), _dequantize_nibble(quads, scales, 2))
    odd = gl.join(_dequantize_nibble(quads, scales, 1), _dequantize_nibble(quads, scales, 3))
    values = gl.join(even, odd).permute(0, 2, 3, 1).reshape(128, LENGTH)
    return gl.convert_layout(to_wgmma_order(values), layout, assert_trivial=True)
