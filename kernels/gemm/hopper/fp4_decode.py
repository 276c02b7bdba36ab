"""The main loop's step for a few rows and 4-bit weights, on `mma.sync`.

Dequantizing is the limit there. WGMMA reads x in K's own order, so each thread needs one byte of every word of the
weight. Here x is in registers too, and any order of K will do if both operands have it. So each of a row's four threads
takes a run of 64 adjacent columns: whole words, and one word of scales. That saves a quarter of the instructions.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from .fp4 import WORD_COLUMNS, dequantize_runs

RUN = WORD_COLUMNS
RUNS_PER_STEP = gl.constexpr(4)
MMA_LAYOUT = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8]))


@gluon.jit
def _to_mma_order(tile):
    """Reorder the columns of [rows, BLOCK_K]. An MMA gives a thread every fourth pair, and these are then its run."""
    return tile.reshape(tile.shape[0], RUNS_PER_STEP, RUN // 2, 2).permute(0, 2, 1, 3).reshape(tile.shape)


@gluon.jit
def _to_stored_order(tile):
    return tile.reshape(tile.shape[0], RUN // 2, RUNS_PER_STEP, 2).permute(0, 2, 1, 3).reshape(tile.shape)


@gluon.jit
def mma_by_runs(acc, w, w_scale, global_scale, x, K, FORMAT: gl.constexpr):
    """Add a stage's product to `acc` [columns, rows]. `x` is [BLOCK_M * RUNS_PER_STEP, RUN]: no loads share a bank."""
    BLOCK_K: gl.constexpr = RUNS_PER_STEP * RUN
    ROWS: gl.constexpr = acc.shape[1]
    w_layout: gl.constexpr = gl.DotOperandLayout(0, MMA_LAYOUT, 2)
    x_layout: gl.constexpr = gl.DotOperandLayout(1, MMA_LAYOUT, 2)
    x_like = _to_stored_order(gl.full([BLOCK_K, ROWS], 0, gl.int32, x_layout).permute(1, 0))
    runs = x.slice(0, ROWS * RUNS_PER_STEP).load(x_like.reshape(ROWS * RUNS_PER_STEP, RUN).type.layout)
    x = gl.convert_layout(_to_mma_order(runs.reshape(ROWS, BLOCK_K)).permute(1, 0), x_layout, assert_trivial=True)
    w_like = _to_stored_order(gl.full([acc.shape[0], BLOCK_K], 0, gl.int32, w_layout))
    w = _to_mma_order(dequantize_runs(w, w_scale, global_scale, K, w_like, FORMAT))
    w = gl.convert_layout(w, w_layout, assert_trivial=True)
    result = mma_v2(w, x, gl.convert_layout(acc, MMA_LAYOUT, assert_trivial=True))
    return gl.convert_layout(result, acc.type.layout, assert_trivial=True)
