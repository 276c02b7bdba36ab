"""The consumer warpgroups: each multiplies and stores half of a tile's columns. There are two main loops.

Swap-AB, the usual one, makes the weight WGMMA's first operand, so the accumulator is [columns, rows]. WGMMA fixes its
first operand at 64 rows and lets the second be narrow, so an expert's last tile costs only the rows that it has. The
first operand may also come from registers, where a quantized weight is dequantized.

The unswapped one runs full W8A8 tiles of 128 by 256. A thread then holds two rows of each WGMMA, and so loads four of
x's scales in a step where it would otherwise load 32. That leaves enough registers for a tile so large.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from . import fp4
from .epilogue import count_as_ready, store_swapped, store_unswapped
from .fp4_decode import mma_by_runs
from .pipeline import (
    NUM_CONSUMERS,
    PipelineState,
    Tile,
    accumulator_layout,
    advance,
    consumer_columns,
    lora_buffers,
    release_held_stage,
    release_stage,
    warpgroup_barrier,
)


@gluon.jit
def consumer(pipeline, outputs, sizes, CONSUMER: gl.constexpr, FLAGS: gl.constexpr):
    """Compute half number CONSUMER of each tile that the producer sends, until one has no rows."""
    state = PipelineState(stage=gl.to_tensor(0), phase=gl.to_tensor(0))
    lora_slot = gl.to_tensor(0)
    tile = _wait_for_tile(pipeline, state)
    while tile.num_rows > 0:
        state = _run_tile(pipeline, outputs, sizes, state, lora_slot, tile, FLAGS.BLOCK_M, CONSUMER, FLAGS)
        if outputs.ready_ptr is not None:
            count_as_ready(outputs, tile, NUM_CONSUMERS * tile.n_tile + CONSUMER, sizes.N, FLAGS)
        if FLAGS.LORA_SLOTS > 0:
            lora_slot = (lora_slot + 1) % FLAGS.LORA_SLOTS
        tile = _wait_for_tile(pipeline, state)


@gluon.jit
def _wait_for_tile(pipeline, state):
    """Wait for the first stage of the next tile, and return that tile. The main loop still has to use the stage."""
    mbarrier.wait(pipeline.full.index(state.stage), state.phase)
    # Gluon cannot index a tensor. So every thread loads all of [num_rows, first_row, n_tile, expert], two rounds of
    # splits separate them, and a maximum over one element makes each a scalar. No data moves between threads.
    replicated: gl.constexpr = gl.BlockedLayout([4], [32], [4], [0])
    even, odd = gl.split(pipeline.tile_info.index(state.stage).load(replicated).reshape(2, 2))
    num_rows, n_tile = gl.split(even.reshape(1, 2))
    first_row, expert = gl.split(odd.reshape(1, 2))
    return Tile(gl.max(first_row, 0), gl.max(num_rows, 0), gl.max(n_tile, 0), gl.max(expert, 0))


@gluon.jit
def _run_tile(
    pipeline, outputs, sizes, state, lora_slot, tile, ROWS: gl.constexpr, CONSUMER: gl.constexpr, FLAGS: gl.constexpr
):
    """Run the main loop with the fewest rows, out of ROWS, ROWS / 2 and so on, that holds the tile.

    The recursion unrolls at compile time. Returns the pipeline's next state.
    """
    if ROWS > FLAGS.MIN_BLOCK_M and tile.num_rows <= ROWS // 2:
        state = _run_tile(pipeline, outputs, sizes, state, lora_slot, tile, ROWS // 2, CONSUMER, FLAGS)
    elif FLAGS.W8A8 and ROWS == 128 and FLAGS.CONSUMER_N == 128:
        state = _run_tile_unswapped(pipeline, outputs, sizes, state, lora_slot, tile, CONSUMER, FLAGS)
    else:
        state = _run_tile_swapped(pipeline, outputs, sizes, state, lora_slot, tile, ROWS, CONSUMER, FLAGS)
    return state


@gluon.jit
def _run_tile_swapped(
    pipeline, outputs, sizes, state, lora_slot, tile, ROWS: gl.constexpr, CONSUMER: gl.constexpr, FLAGS: gl.constexpr
):
    """Compute and store ROWS rows by CONSUMER_N columns with swap-AB. Returns the pipeline's next state."""
    CONSUMER_N: gl.constexpr = FLAGS.CONSUMER_N
    # See `dequantize_fp8`.
    EVEN_FIRST: gl.constexpr = FLAGS.TRANSPOSED and FLAGS.WEIGHT_FORMAT == "fp8"
    acc_layout: gl.constexpr = accumulator_layout(ROWS, 32 if FLAGS.W8A8 else 16)
    K = sizes.K
    lanes = gl.arange(0, CONSUMER_N, gl.SliceLayout(1, accumulator_layout(ROWS, 16)))
    columns = consumer_columns(tile.n_tile, CONSUMER, lanes, sizes.N, FLAGS)
    if outputs.bias_ptr is not None:
        bias = gl.load(outputs.bias_ptr + tile.expert * sizes.N + columns)  # Here, so that the main loop hides it.
    global_scales = ()
    if FLAGS.WEIGHT_FORMAT == "nvfp4":
        global_scales = _load_global_scales(pipeline.global_scale.index(state.stage))

    acc = gl.zeros([CONSUMER_N, ROWS], gl.float32, acc_layout)
    for k_start in range(0, K, FLAGS.BLOCK_K):
        stage = state.stage
        mbarrier.wait(pipeline.full.index(stage), state.phase)
        w = pipeline.weight.index(NUM_CONSUMERS * stage + CONSUMER)
        x = pipeline.x.index(stage)
        if not FLAGS.BY_RUNS:
            x = x.slice(0, ROWS).permute((1, 0))
        if FLAGS.W8A8:
            # Each K step has scales of its own, and so its own product. They are loaded while the WGMMA runs.
            unscaled = hopper.warpgroup_mma(w, x, gl.zeros_like(acc), use_acc=False, is_async=True)
            w_scale = _load_paired_scales(pipeline.weight_scale.index(NUM_CONSUMERS * stage + CONSUMER), acc_layout)
            w_scale = w_scale[:, None]
            x_scale = pipeline.x_scale.index(stage).slice(0, ROWS).load(gl.SliceLayout(0, acc_layout))
            scale = w_scale * x_scale[None, :]
            unscaled = hopper.warpgroup_mma_wait(0, [unscaled])
        elif FLAGS.BY_RUNS:
            w_scale = pipeline.weight_scale.index(NUM_CONSUMERS * stage + CONSUMER)
            global_scale = _global_scale(global_scales, columns, sizes, FLAGS)
            acc = mma_by_runs(acc, w, w_scale, global_scale, x, K, FLAGS.WEIGHT_FORMAT)
        elif FLAGS.WEIGHT_FORMAT != "plain":
            w_scale = pipeline.weight_scale.index(NUM_CONSUMERS * stage + CONSUMER)
            acc = _dequantizing_mma(acc, w, w_scale, global_scales, x, columns, k_start, sizes, FLAGS)
        else:
            acc = hopper.warpgroup_mma(w.permute((1, 0)) if FLAGS.TRANSPOSED else w, x, acc)
        release_stage(pipeline, state, k_start, K, FLAGS)
        if FLAGS.W8A8:
            acc += unscaled * scale
        state = advance(state, FLAGS)

    acc = gl.convert_layout(acc, accumulator_layout(ROWS, 16), assert_trivial=True)
    if FLAGS.FP4:
        acc *= fp4.ACCUMULATOR_SCALE
    if FLAGS.LORA_SLOTS > 0:
        acc = _expand_lora(acc, pipeline, lora_slot, CONSUMER, FLAGS)
        release_held_stage(pipeline, state, FLAGS)
    if FLAGS.LORA_STEPS > 0:
        for _ in range(FLAGS.LORA_STEPS):
            mbarrier.wait(pipeline.full.index(state.stage), state.phase)
            acc = _expand_lora(acc, pipeline, state.stage, CONSUMER, FLAGS)
            warpgroup_barrier()
            mbarrier.arrive(pipeline.empty.index(state.stage))
            state = advance(state, FLAGS)
    if outputs.bias_ptr is not None:
        acc += bias.to(gl.float32)[:, None]
    result = acc.to(gl.bfloat16)
    if FLAGS.TRANSPOSED and FLAGS.FP4:
        result = fp4.to_stored_order(result)
    n_block = NUM_CONSUMERS * tile.n_tile + CONSUMER
    store_swapped(result.permute(1, 0), outputs, tile.first_row, tile.num_rows, n_block, sizes.N, EVEN_FIRST, FLAGS)
    return state


@gluon.jit
def _load_global_scales(buffer):
    """Return the NVFP4 global scales of a weight's two parts, as scalars."""
    first, second = gl.split(buffer.load(gl.BlockedLayout([2], [32], [4], [0])).reshape(1, 2))
    return gl.max(first, 0), gl.max(second, 0)


@gluon.jit
def _global_scale(global_scales, stored_rows, sizes, FLAGS: gl.constexpr):
    """Return the global scale of each of the weight's `stored_rows`. Only NVFP4 has one."""
    scale = 1.0
    if FLAGS.WEIGHT_FORMAT == "nvfp4":
        scale = gl.where(stored_rows < sizes.part_rows, global_scales[0], global_scales[1])
    return scale


@gluon.jit
def _expand_lora(acc, pipeline, slot, CONSUMER: gl.constexpr, FLAGS: gl.constexpr):
    """Add one block of ranks of the LoRA expand to a swap-AB accumulator."""
    b, shrunk = lora_buffers(pipeline, slot, CONSUMER, FLAGS)
    b = b.permute((1, 0))
    # A quantized weight's columns are reordered when it is transposed, so B's are put in the same order.
    operand_layout: gl.constexpr = gl.DotOperandLayout(0, acc.type.layout, 2)
    if FLAGS.TRANSPOSED and FLAGS.FP4:
        b = b.load(fp4.to_stored_order(gl.full(b.shape, 0, gl.bfloat16, operand_layout)).type.layout)
        b = gl.convert_layout(fp4.to_wgmma_order(b), operand_layout, assert_trivial=True)
    elif FLAGS.TRANSPOSED and FLAGS.WEIGHT_FORMAT == "fp8":
        b = b.load(operand_layout).reshape(FLAGS.CONSUMER_N // 2, 2, shrunk.shape[1]).permute(1, 0, 2)
        b = gl.convert_layout(b.reshape(FLAGS.CONSUMER_N, shrunk.shape[1]), operand_layout)
    return hopper.warpgroup_mma(b, shrunk.slice(0, acc.shape[1]).permute((1, 0)), acc)


@gluon.jit
def _dequantizing_mma(acc, w, w_scale, global_scales, x, columns, k_start, sizes, FLAGS: gl.constexpr):
    """Add a stage's product to `acc`. Each DEQUANTIZE_K of the weight is dequantized while the WGMMA before it runs.

    None is left running at the end, because ptxas before 13.3 lets a loop's next step overwrite a running WGMMA's
    register operand (triton-lang/triton#11781).
    """
    LENGTH: gl.constexpr = FLAGS.DEQUANTIZE_K
    FORMAT: gl.constexpr = FLAGS.WEIGHT_FORMAT
    acc_layout: gl.constexpr = acc.type.layout
    layout: gl.constexpr = gl.DotOperandLayout(0, acc_layout, 2)
    for start in gl.static_range(0, FLAGS.BLOCK_K, LENGTH):
        global_scale = _global_scale(global_scales, k_start + start if FLAGS.TRANSPOSED else columns, sizes, FLAGS)
        if FORMAT == "fp8":
            operand = dequantize_fp8(
                w.slice(start, LENGTH, 0 if FLAGS.TRANSPOSED else 1), w_scale, acc_layout, FLAGS.TRANSPOSED
            )
        elif FLAGS.TRANSPOSED:
            operand = fp4.dequantize_transposed(w, w_scale, global_scale, sizes.N, start, LENGTH, layout, FORMAT)
        else:
            operand = fp4.dequantize(w, w_scale, global_scale, sizes.K, start, LENGTH, layout, FORMAT)
        acc = hopper.warpgroup_mma(operand, x.slice(start, LENGTH), acc, is_async=True)
        if start + LENGTH == FLAGS.BLOCK_K:
            acc = hopper.warpgroup_mma_wait(0, [acc])
        elif start > 0:
            acc = hopper.warpgroup_mma_wait(1, [acc])  # Frees the registers of the operand before.
    return acc


@gluon.jit
def dequantize_fp8(w, w_scale, acc_layout: gl.constexpr, TRANSPOSED: gl.constexpr):
    """Load an FP8 weight tile from shared memory into registers, as WGMMA's first operand in bf16.

    Shared memory transposes only 16 bits at a time. So a TRANSPOSED tile is held as int16 pairs of columns, and the
    result has the even columns first and then the odd ones. The epilogue interleaves them again.
    """
    operand_layout: gl.constexpr = gl.DotOperandLayout(0, acc_layout, 2)
    scale = w_scale.load(gl.SliceLayout(1, operand_layout))[:, None]
    if TRANSPOSED:
        even, odd = gl.inline_asm_elementwise(
            asm="{ .reg .b32 both; cvt.rn.f16x2.e4m3x2 both, $2; mov.b32 {$0, $1}, both; }",
            constraints="=h,=h,h",
            args=[w.permute((1, 0)).load(operand_layout)],
            dtype=(gl.float16, gl.float16),
            is_pure=True,
            pack=1,
        )
        even = (even.to(gl.float32) * scale).to(gl.bfloat16)
        odd = (odd.to(gl.float32) * scale).to(gl.bfloat16)
        stacked = gl.join(even, odd).permute(2, 0, 1).reshape(2 * even.shape[0], even.shape[1])
        result = gl.convert_layout(stacked, operand_layout, assert_trivial=True)
    else:
        result = (w.load(operand_layout).to(gl.float32) * scale).to(gl.bfloat16)
    return result


@gluon.jit
def _load_paired_scales(w_scale, acc_layout: gl.constexpr):
    """Load the scale of each of the weight's columns, for a swap-AB accumulator.

    A thread's columns come in pairs that are 8 apart, and so in one scale block. Using the first's scale for both shows
    the compiler that they are equal, which halves the products with x's scales.
    """
    COLUMNS: gl.constexpr = w_scale.shape[0]
    pairs = w_scale.load(gl.SliceLayout(1, acc_layout)).reshape(COLUMNS // 16, 2, 8)
    first, _ = gl.split(pairs.permute(0, 2, 1))
    repeated = gl.join(first, first).permute(0, 2, 1).reshape(COLUMNS)
    return gl.convert_layout(repeated, gl.SliceLayout(1, acc_layout), assert_trivial=True)


@gluon.jit
def _run_tile_unswapped(pipeline, outputs, sizes, state, lora_slot, tile, CONSUMER: gl.constexpr, FLAGS: gl.constexpr):
    """Compute and store 128 rows by 128 columns in W8A8, as two halves of 64 rows. Returns the next state."""
    gl.static_assert(FLAGS.LORA_STEPS == 0 and outputs.bias_ptr is None and FLAGS.ACTIVATION.layout != "interleaved")
    K = sizes.K
    upper = gl.zeros([64, 128], gl.float32, accumulator_layout(128, 32))
    lower = gl.zeros([64, 128], gl.float32, accumulator_layout(128, 32))
    for k_start in range(0, K, FLAGS.BLOCK_K):
        stage = state.stage
        mbarrier.wait(pipeline.full.index(stage), state.phase)
        w = pipeline.weight.index(NUM_CONSUMERS * stage + CONSUMER).permute((1, 0))
        w_scale = pipeline.weight_scale.index(NUM_CONSUMERS * stage + CONSUMER)
        x = pipeline.x.index(stage)
        x_scale = pipeline.x_scale.index(stage)
        upper = _scaled_mma(upper, x, w, x_scale, w_scale, 0, FLAGS.CONCATENATED)
        lower = _scaled_mma(lower, x, w, x_scale, w_scale, 64, FLAGS.CONCATENATED)
        release_stage(pipeline, state, k_start, K, FLAGS)
        state = advance(state, FLAGS)

    upper_left, upper_right = _finish_half(upper, pipeline, lora_slot, 0, CONSUMER, FLAGS)
    lower_left, lower_right = _finish_half(lower, pipeline, lora_slot, 64, CONSUMER, FLAGS)
    if FLAGS.LORA_SLOTS > 0:
        release_held_stage(pipeline, state, FLAGS)
    n_block = NUM_CONSUMERS * tile.n_tile + CONSUMER
    store_unswapped(upper_left, upper_right, outputs, tile.first_row, tile.num_rows, n_block, sizes.N, FLAGS)
    store_unswapped(lower_left, lower_right, outputs, tile.first_row + 64, tile.num_rows - 64, n_block, sizes.N, FLAGS)
    return state


@gluon.jit
def _scaled_mma(acc, x, w, x_scale, w_scale, FIRST_ROW: gl.constexpr, CONCATENATED: gl.constexpr):
    """Add one K step of 64 rows to `acc`. The 128 columns share a scale, or gate and up have one each."""
    row_layout: gl.constexpr = gl.SliceLayout(1, acc.type.layout)
    column_layout: gl.constexpr = gl.SliceLayout(0, acc.type.layout)
    unscaled = hopper.warpgroup_mma(x.slice(FIRST_ROW, 64), w, gl.zeros_like(acc), use_acc=False, is_async=True)
    left_scale = gl.max(w_scale.slice(0, 1).load(column_layout), 0)  # The maximum makes one element a scalar.
    row_scale = x_scale.slice(FIRST_ROW, 64).load(row_layout)[:, None]
    scale = left_scale * row_scale
    if CONCATENATED:
        right_scale = gl.max(w_scale.slice(64, 1).load(column_layout), 0)
        scale = gl.where(gl.arange(0, 128, column_layout)[None, :] < 64, scale, right_scale * row_scale)
    return acc + hopper.warpgroup_mma_wait(0, [unscaled]) * scale


@gluon.jit
def _finish_half(acc, pipeline, lora_slot, FIRST_ROW: gl.constexpr, CONSUMER: gl.constexpr, FLAGS: gl.constexpr):
    """Add the LoRA expand to `acc` [64, 128], and return its left and right 64 columns in bf16."""
    left, right = gl.split(acc.reshape(64, 2, 64).permute(0, 2, 1))
    left = _finish_block(left, pipeline, lora_slot, FIRST_ROW, 0, CONSUMER, FLAGS)
    right = _finish_block(right, pipeline, lora_slot, FIRST_ROW, 64, CONSUMER, FLAGS)
    return left, right


@gluon.jit
def _finish_block(
    acc,
    pipeline,
    lora_slot,
    FIRST_ROW: gl.constexpr,
    FIRST_COLUMN: gl.constexpr,
    CONSUMER: gl.constexpr,
    FLAGS: gl.constexpr,
):
    """Add the LoRA expand to `acc` [64, 64], and round it to bf16."""
    acc = gl.convert_layout(acc, accumulator_layout(64, 16), assert_trivial=True)
    if FLAGS.LORA_SLOTS > 0:
        b = pipeline.lora_b.index(NUM_CONSUMERS * lora_slot + CONSUMER).slice(FIRST_COLUMN, 64, 1)
        shrunk = pipeline.lora_shrunk.index(lora_slot).slice(FIRST_ROW, 64)
        # Adding -0.0 is a copy. Without it, ptxas ties the main loop's registers to this WGMMA's, and spills.
        acc = gl.inline_asm_elementwise("add.f32 $0, $1, 0f80000000;", "=f,f", [acc], gl.float32, is_pure=False, pack=1)
        acc = hopper.warpgroup_mma(shrunk, b, acc)
    return acc.to(gl.bfloat16)
