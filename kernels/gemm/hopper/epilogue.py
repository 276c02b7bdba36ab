"""The consumers' epilogues: apply the activation if there is one, and store through shared memory, coalesced.

There is one for each of the two main loops in `consumer.py`. The pipeline all but fills shared memory, so both stage
a small block at a time. `kernel._pipeline_depth` leaves room for that.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...moe.activation import activate
from .pipeline import coalesced_layout, mma_shared_layout, warpgroup_barrier

MAX_STAGED_ROWS = gl.constexpr(32)
LOG2_E = gl.constexpr(1.4426950408889634)


class Outputs(NamedTuple):
    """The epilogue's tensors in global memory. The kernel's signature has their shapes."""

    out_ptr: gl.tensor
    preact_ptr: gl.tensor
    save_preact: gl.tensor
    bias_ptr: gl.tensor
    ready_ptr: gl.tensor


@gluon.jit
def _swiglu(gate, up):
    """Return `silu(gate) * up` in bf16. It flushes subnormals, whose handling would take most of the instructions."""
    gate = gate.to(gl.float32)
    silu = gate * gl.inline_asm_elementwise(
        asm="{ .reg .f32 t; ex2.approx.ftz.f32 t, $1; add.f32 t, t, 1.0; rcp.approx.ftz.f32 $0, t; }",
        constraints="=f,f",
        args=[gate * -LOG2_E],
        dtype=gl.float32,
        is_pure=True,
        pack=1,
    )
    return (silu * up.to(gl.float32)).to(gl.bfloat16)


@gluon.jit
def _activate(gate, up, FLAGS: gl.constexpr):
    """Return the activation of bf16 inputs, in bf16. An ungated one ignores `up`."""
    if FLAGS.PLAIN_SWIGLU:
        result = _swiglu(gate, up)
    else:
        value, _, _ = activate(gate.to(gl.float32), up.to(gl.float32), FLAGS.ACTIVATION)
        result = value.to(gl.bfloat16)
    return result


@gluon.jit
def _store_interleaved(preact, out_ptr, first_row, num_rows, n_block, N, FLAGS: gl.constexpr):
    """Activate and store `preact` [rows, CONSUMER_N], whose columns are pairs of gate and up."""
    ROWS: gl.constexpr = preact.shape[0]
    HALF: gl.constexpr = preact.shape[1] // 2
    layout: gl.constexpr = coalesced_layout(HALF, 32)  # A thread's eight columns give four.
    gate, up = gl.split(preact.reshape(ROWS, HALF, 2))
    result = gl.convert_layout(_activate(gate, up, FLAGS), layout, assert_trivial=True)
    lanes = gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None]
    columns = n_block * HALF + gl.arange(0, HALF, gl.SliceLayout(0, layout))[None, :]
    out_n = gl.multiple_of(N // 2, 16)
    gl.store(
        out_ptr + (first_row + lanes).to(gl.int64) * out_n + columns, result, (lanes < num_rows) & (columns < out_n)
    )


@gluon.jit
def store_swapped(result, outputs, first_row, num_rows, n_block, N, EVEN_FIRST: gl.constexpr, FLAGS: gl.constexpr):
    """Store a swap-AB main loop's `result`, as bf16 [rows, CONSUMER_N]. `n_block` counts in consumers' columns.

    If CONCATENATED, its columns are gate and then up. If EVEN_FIRST, they are the even ones and then the odd ones.
    """
    ROWS: gl.constexpr = result.shape[0]
    COLUMNS: gl.constexpr = result.shape[1]
    HALF: gl.constexpr = COLUMNS // 2
    OUT_COLUMNS: gl.constexpr = HALF if FLAGS.CONCATENATED else COLUMNS
    if ROWS > MAX_STAGED_ROWS:
        upper, lower = gl.split(result.reshape(2, ROWS // 2, COLUMNS).permute(1, 2, 0))
        store_swapped(upper, outputs, first_row, num_rows, n_block, N, EVEN_FIRST, FLAGS)
        store_swapped(lower, outputs, first_row + ROWS // 2, num_rows - ROWS // 2, n_block, N, EVEN_FIRST, FLAGS)
    else:
        layout: gl.constexpr = coalesced_layout(OUT_COLUMNS, 16)
        staged = gl.allocate_shared_memory(gl.bfloat16, [ROWS, COLUMNS], mma_shared_layout(HALF, 16), result)
        lanes = gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None]
        columns = n_block * OUT_COLUMNS + gl.arange(0, OUT_COLUMNS, gl.SliceLayout(0, layout))[None, :]
        rows = (first_row + lanes).to(gl.int64)
        mask = lanes < num_rows
        out_n = gl.multiple_of(N // 2, 16) if FLAGS.CONCATENATED else N
        if FLAGS.RAGGED:
            mask = mask & (columns < out_n)
        if FLAGS.CONCATENATED:
            gate = staged.slice(0, HALF, 1).load(layout)
            up = staged.slice(HALF, HALF, 1).load(layout)
            if outputs.save_preact != 0:
                gl.store(outputs.preact_ptr + rows * N + columns, gate, mask)
                gl.store(outputs.preact_ptr + rows * N + out_n + columns, up, mask)
            gl.store(outputs.out_ptr + rows * out_n + columns, _activate(gate, up, FLAGS), mask)
        elif FLAGS.ACTIVATION.function != "none":
            preact = staged.load(layout)
            if outputs.save_preact != 0:
                gl.store(outputs.preact_ptr + rows * N + columns, preact, mask)
            if FLAGS.ACTIVATION.layout == "interleaved":
                _store_interleaved(preact, outputs.out_ptr, first_row, num_rows, n_block, N, FLAGS)
            else:
                gl.store(outputs.out_ptr + rows * N + columns, _activate(preact, preact, FLAGS), mask)
        elif EVEN_FIRST:
            # Each thread loads four even and four odd columns, and so can interleave them in its own registers.
            half_layout: gl.constexpr = coalesced_layout(HALF, 32)
            even = staged.slice(0, HALF, 1).load(half_layout)
            odd = staged.slice(HALF, HALF, 1).load(half_layout)
            interleaved = gl.join(even, odd)
            out_ptrs = outputs.out_ptr + rows * N + columns
            gl.store(out_ptrs, gl.convert_layout(interleaved.reshape(ROWS, COLUMNS), layout, assert_trivial=True), mask)
        else:
            gl.store(outputs.out_ptr + rows * N + columns, staged.load(layout), mask)


@gluon.jit
def count_as_ready(outputs, tile, n_block, N, FLAGS: gl.constexpr):
    """Add the elements that a consumer has stored of a tile to their expert's ready counter."""
    PER_OUTPUT: gl.constexpr = 1 if FLAGS.ACTIVATION.layout == "ungated" else 2
    num_columns = gl.minimum(gl.maximum(N - n_block * FLAGS.CONSUMER_N, 0), FLAGS.CONSUMER_N) // PER_OUTPUT
    warpgroup_barrier()  # One thread counts for all.
    gl.atomic_add(outputs.ready_ptr + tile.expert, tile.num_rows * num_columns, sem="release")


@gluon.jit
def _store_block(block, first_column_ptr, first_row, num_rows, stride_row):
    """Store bf16 [64, 64]."""
    layout: gl.constexpr = coalesced_layout(64, 16)
    staged = gl.allocate_shared_memory(gl.bfloat16, [64, 64], mma_shared_layout(64, 16), block)
    lanes = gl.arange(0, 64, gl.SliceLayout(1, layout))[:, None]
    offsets = (first_row + lanes).to(gl.int64) * stride_row + gl.arange(0, 64, gl.SliceLayout(0, layout))[None, :]
    gl.store(first_column_ptr + offsets, staged.load(layout), lanes < num_rows)


@gluon.jit
def store_unswapped(left, right, outputs, first_row, num_rows, n_block, N, FLAGS: gl.constexpr):
    """Store 64 rows of the unswapped main loop's result, given as two bf16 [64, 64], which may be gate and up."""
    gl.static_assert(not FLAGS.RAGGED, "The unswapped main loop has no masks")
    if FLAGS.CONCATENATED:
        out_n = gl.multiple_of(N // 2, 16)
        if outputs.save_preact != 0:
            _store_block(left, outputs.preact_ptr + 64 * n_block, first_row, num_rows, N)
            _store_block(right, outputs.preact_ptr + out_n + 64 * n_block, first_row, num_rows, N)
        _store_block(_activate(left, right, FLAGS), outputs.out_ptr + 64 * n_block, first_row, num_rows, out_n)
    else:
        if FLAGS.ACTIVATION.function != "none":
            if outputs.save_preact != 0:
                _store_block(left, outputs.preact_ptr + 128 * n_block, first_row, num_rows, N)
                _store_block(right, outputs.preact_ptr + 128 * n_block + 64, first_row, num_rows, N)
            left = _activate(left, left, FLAGS)
            right = _activate(right, right, FLAGS)
        _store_block(left, outputs.out_ptr + 128 * n_block, first_row, num_rows, N)
        _store_block(right, outputs.out_ptr + 128 * n_block + 64, first_row, num_rows, N)
