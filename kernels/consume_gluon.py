"""The streaming matmul's consumers: each multiplies and stores half of a tile's columns."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from .ring_gluon import advance, by_rows, release, release_held, silu, swizzled
from .upright_gluon import multiply_upright

STORED_ROWS = gl.constexpr(32)


@gluon.jit
def _decoded(codes, scales, mma: gl.constexpr, TRANSPOSED: gl.constexpr):
    """FP8 weights as the tensor core's first operand, in bf16."""
    operand: gl.constexpr = gl.DotOperandLayout(0, mma, 2)
    by_row = scales.load(gl.SliceLayout(1, operand))[:, None]
    if TRANSPOSED:
        # Shared memory transposes only 16 bits at a time, so the even columns come first and then the odd ones.
        even, odd = gl.inline_asm_elementwise(
            "{ .reg .b32 both; cvt.rn.f16x2.e4m3x2 both, $2; mov.b32 {$0, $1}, both; }", "=h,=h,h",
            [codes.permute((1, 0)).load(operand)], (gl.float16, gl.float16), is_pure=True, pack=1,
        )  # fmt: skip
        even, odd = (even.to(gl.float32) * by_row).to(gl.bfloat16), (odd.to(gl.float32) * by_row).to(gl.bfloat16)
        stacked = gl.join(even, odd).permute(2, 0, 1).reshape(2 * even.shape[0], even.shape[1])
        result = gl.convert_layout(stacked, operand, assert_trivial=True)
    else:
        result = (codes.load(operand).to(gl.float32) * by_row).to(gl.bfloat16)
    return result


@gluon.jit
def _store(result, outputs, first, count, piece, N, GATED: gl.constexpr, INTERLEAVED: gl.constexpr):
    """[rows, columns], a few rows at a time: they pass through shared memory, which the ring has all but filled."""
    ROWS: gl.constexpr = result.shape[0]
    ALL: gl.constexpr = result.shape[1]
    WIDTH: gl.constexpr = ALL // 2 if GATED else ALL
    if ROWS > STORED_ROWS:
        upper, lower = gl.split(result.reshape(2, ROWS // 2, ALL).permute(1, 2, 0))
        _store(upper, outputs, first, count, piece, N, GATED, INTERLEAVED)
        _store(lower, outputs, first + ROWS // 2, count - ROWS // 2, piece, N, GATED, INTERLEAVED)
    else:
        out, pre, keep = outputs
        layout: gl.constexpr = by_rows(WIDTH, 16)
        staged = gl.allocate_shared_memory(gl.bfloat16, [ROWS, ALL], swizzled(ALL // 2, 16), result)
        lane = gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None]
        n = piece * WIDTH + gl.arange(0, WIDTH, gl.SliceLayout(0, layout))[None, :]
        row, real = (first + lane).to(gl.int64), lane < count
        if GATED:
            half = gl.multiple_of(N // 2, 16)
            gate, up = staged.slice(0, WIDTH, 1).load(layout), staged.slice(WIDTH, WIDTH, 1).load(layout)
            if keep != 0:
                gl.store(pre + row * N + n, gate, real)
                gl.store(pre + row * N + half + n, up, real)
            gl.store(out + row * half + n, (silu(gate.to(gl.float32)) * up.to(gl.float32)).to(gl.bfloat16), real)
        elif INTERLEAVED:
            halves: gl.constexpr = by_rows(ALL // 2, 32)
            both = gl.join(staged.slice(0, ALL // 2, 1).load(halves), staged.slice(ALL // 2, ALL // 2, 1).load(halves))
            gl.store(out + row * N + n, gl.convert_layout(both.reshape(ROWS, ALL), layout, assert_trivial=True), real)
        else:
            gl.store(out + row * N + n, staged.load(layout), real)


@gluon.jit
def _multiply(
    ring, scales, adapter, outputs, N, K, side, stage, phase, slot, first, count, n_tile,
    ROWS: gl.constexpr, WIDTH: gl.constexpr, GATED: gl.constexpr, TRANSPOSED: gl.constexpr,
):  # fmt: skip
    """One consumer's half of a tile of at most ROWS rows. Returns the ring's next stage and phase."""
    ws, xs, _, full, _ = ring
    ROUNDED: gl.constexpr = xs.dtype.primitive_bitwidth == 8
    INTERLEAVED: gl.constexpr = TRANSPOSED and len(scales) > 0
    mma: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, ROWS, 32 if ROUNDED else 16])
    total = gl.zeros([WIDTH, ROWS], gl.float32, mma)
    for start in range(0, K, xs.shape[2]):
        mbarrier.wait(full.index(stage), phase)
        w, x = ws.index(2 * stage + side), xs.index(stage).slice(0, ROWS).permute((1, 0))
        if ROUNDED:
            # Each pair of scales needs a product of its own.
            part = hopper.warpgroup_mma(w, x, gl.zeros_like(total), use_acc=False, is_async=True)
            # A thread's two columns are 8 apart and share a scale, which halves these products.
            pairs = scales[0].index(2 * stage + side).load(gl.SliceLayout(1, mma)).reshape(WIDTH // 16, 2, 8)
            by_column = gl.split(pairs.permute(0, 2, 1))[0]
            by_column = gl.join(by_column, by_column).permute(0, 2, 1).reshape(WIDTH)
            by_column = gl.convert_layout(by_column, gl.SliceLayout(1, mma), assert_trivial=True)
            both = by_column[:, None] * scales[1].index(stage).slice(0, ROWS).load(gl.SliceLayout(0, mma))[None, :]
            part = hopper.warpgroup_mma_wait(0, [part])
        elif len(scales) > 0:
            total = hopper.warpgroup_mma(_decoded(w, scales[0].index(2 * stage + side), mma, TRANSPOSED), x, total)
        else:
            total = hopper.warpgroup_mma(w.permute((1, 0)) if TRANSPOSED else w, x, total)
        release(ring, adapter, stage, start, K)
        if ROUNDED:
            total += part * both
        stage, phase = advance(stage, phase, xs.shape[0])

    if len(adapter) > 0:
        wide: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, ROWS, 16])
        b, low = adapter[0].index(2 * slot + side).permute((1, 0)), adapter[1].index(slot).slice(0, ROWS)
        if INTERLEAVED:
            lanes: gl.constexpr = gl.DotOperandLayout(0, wide, 2)
            b = b.load(lanes).reshape(WIDTH // 2, 2, low.shape[1]).permute(1, 0, 2).reshape(WIDTH, low.shape[1])
            b = gl.convert_layout(b, lanes)
        total = hopper.warpgroup_mma(b, low.permute((1, 0)), gl.convert_layout(total, wide, assert_trivial=True))
        release_held(ring, stage)
    _store(total.to(gl.bfloat16).permute(1, 0), outputs, first, count, 2 * n_tile + side, N, GATED, INTERLEAVED)
    return stage, phase


@gluon.jit
def _narrowest(
    ring, scales, adapter, outputs, N, K, side, stage, phase, slot, first, count, n_tile,
    ROWS: gl.constexpr, LEAST: gl.constexpr, WIDTH: gl.constexpr, GATED: gl.constexpr, TRANSPOSED: gl.constexpr,
):  # fmt: skip
    if ROWS > LEAST and count <= ROWS // 2:
        stage, phase = _narrowest(
            ring, scales, adapter, outputs, N, K, side, stage, phase, slot, first, count, n_tile, ROWS // 2, LEAST,
            WIDTH, GATED, TRANSPOSED,
        )  # fmt: skip
    elif ROWS == 128 and WIDTH == 128 and ring[1].dtype.primitive_bitwidth == 8:
        stage, phase = multiply_upright(
            ring, scales, adapter, outputs, N, K, side, stage, phase, slot, first, count, n_tile, GATED
        )
    else:
        stage, phase = _multiply(
            ring, scales, adapter, outputs, N, K, side, stage, phase, slot, first, count, n_tile, ROWS, WIDTH, GATED,
            TRANSPOSED,
        )  # fmt: skip
    return stage, phase


@gluon.jit
def _place(ring, stage, phase):
    mbarrier.wait(ring[3].index(stage), phase)
    whole: gl.constexpr = gl.BlockedLayout([4], [32], [4], [0])
    even, odd = gl.split(ring[2].index(stage).load(whole).reshape(2, 2))
    count, n_tile = gl.split(even.reshape(1, 2))
    first, _ = gl.split(odd.reshape(1, 2))
    return gl.max(first, 0), gl.max(count, 0), gl.max(n_tile, 0)


@gluon.jit
def consume(
    ring, scales, adapter, outputs, N, K,
    SIDE: gl.constexpr, LEAST: gl.constexpr, WIDTH: gl.constexpr, GATED: gl.constexpr, TRANSPOSED: gl.constexpr,
):  # fmt: skip
    stage, phase, slot = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    first, count, n_tile = _place(ring, stage, phase)
    while count > 0:
        stage, phase = _narrowest(
            ring, scales, adapter, outputs, N, K, SIDE, stage, phase, slot, first, count, n_tile, ring[1].shape[1],
            LEAST, WIDTH, GATED, TRANSPOSED,
        )  # fmt: skip
        if len(adapter) > 0:
            slot = (slot + 1) % adapter[1].shape[0]
        first, count, n_tile = _place(ring, stage, phase)
