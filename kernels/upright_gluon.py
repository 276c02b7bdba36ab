"""A consumer's half of a full tile with FP8 activations, which are the tensor core's first operand here.

A thread then holds two rows, and so four scales where it would otherwise load 32. That leaves the registers for a
tile of 256 columns.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from .ring_gluon import advance, by_rows, release, release_held, silu, swizzled

ROUNDED = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32]))
WIDE = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))


@gluon.jit
def _add(total, x, w, by_row, by_column, FIRST: gl.constexpr, GATED: gl.constexpr):
    """64 rows. The first and the last 64 columns each share a scale."""
    part = hopper.warpgroup_mma(x.slice(FIRST, 64), w, gl.zeros_like(total), use_acc=False, is_async=True)
    columns: gl.constexpr = gl.SliceLayout(0, ROUNDED)
    scale = gl.max(by_column.slice(0, 1).load(columns), 0)
    rows = by_row.slice(FIRST, 64).load(gl.SliceLayout(1, ROUNDED))[:, None]
    both = scale * rows
    if GATED:
        other = gl.max(by_column.slice(64, 1).load(columns), 0)
        both = gl.where(gl.arange(0, 128, columns)[None, :] < 64, both, other * rows)
    return total + hopper.warpgroup_mma_wait(0, [part]) * both


@gluon.jit
def _adapted(block, adapter, slot, side, FIRST: gl.constexpr, COLUMN: gl.constexpr):
    block = gl.convert_layout(block, WIDE, assert_trivial=True)
    if len(adapter) > 0:
        b, low = adapter[0].index(2 * slot + side).slice(COLUMN, 64, 1), adapter[1].index(slot).slice(FIRST, 64)
        # A copy. Without it, ptxas ties the loop's registers to this product's, and spills.
        block = gl.inline_asm_elementwise(
            "add.f32 $0, $1, 0f80000000;", "=f,f", [block], gl.float32, is_pure=False, pack=1
        )
        block = hopper.warpgroup_mma(low, b, block)
    return block.to(gl.bfloat16)


@gluon.jit
def _finish(total, adapter, slot, side, FIRST: gl.constexpr):
    """The first and the last 64 columns, with the adapter, in bf16."""
    left, right = gl.split(total.reshape(64, 2, 64).permute(0, 2, 1))
    return _adapted(left, adapter, slot, side, FIRST, 0), _adapted(right, adapter, slot, side, FIRST, 64)


@gluon.jit
def _put(block, target, first, count, width):
    layout: gl.constexpr = by_rows(64, 16)
    staged = gl.allocate_shared_memory(gl.bfloat16, [64, 64], swizzled(64, 16), block)
    lane = gl.arange(0, 64, gl.SliceLayout(1, layout))[:, None]
    at = (first + lane).to(gl.int64) * width + gl.arange(0, 64, gl.SliceLayout(0, layout))[None, :]
    gl.store(target + at, staged.load(layout), lane < count)


@gluon.jit
def _store(left, right, outputs, first, count, piece, N, GATED: gl.constexpr):
    out, pre, keep = outputs
    if GATED:
        half = gl.multiple_of(N // 2, 16)
        if keep != 0:
            _put(left, pre + 64 * piece, first, count, N)
            _put(right, pre + half + 64 * piece, first, count, N)
        _put((silu(left.to(gl.float32)) * right.to(gl.float32)).to(gl.bfloat16), out + 64 * piece, first, count, half)
    else:
        _put(left, out + 128 * piece, first, count, N)
        _put(right, out + 128 * piece + 64, first, count, N)


@gluon.jit
def multiply_upright(
    ring, scales, adapter, outputs, N, K, side, stage, phase, slot, first, count, n_tile, GATED: gl.constexpr
):
    """128 rows by 128 columns. Returns the ring's next stage and phase."""
    ws, xs, _, full, _ = ring
    upper, lower = gl.zeros([64, 128], gl.float32, ROUNDED), gl.zeros([64, 128], gl.float32, ROUNDED)
    for start in range(0, K, 128):
        mbarrier.wait(full.index(stage), phase)
        w, by_column = ws.index(2 * stage + side).permute((1, 0)), scales[0].index(2 * stage + side)
        upper = _add(upper, xs.index(stage), w, scales[1].index(stage), by_column, 0, GATED)
        lower = _add(lower, xs.index(stage), w, scales[1].index(stage), by_column, 64, GATED)
        release(ring, adapter, stage, start, K)
        stage, phase = advance(stage, phase, xs.shape[0])

    upper, lower = _finish(upper, adapter, slot, side, 0), _finish(lower, adapter, slot, side, 64)
    if len(adapter) > 0:
        release_held(ring, stage)
    _store(*upper, outputs, first, count, 2 * n_tile + side, N, GATED)
    _store(*lower, outputs, first + 64, count - 64, 2 * n_tile + side, N, GATED)
    return stage, phase
