"""The producer warpgroup: it schedules the tiles, and copies their operands into the pipeline.

Weights come by TMA. The rows of x are gathered, which TMA cannot do on Hopper, so they and the small operands come by
`cp.async`. Past the end of N or K, TMA fills a weight tile with zeros.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, mbarrier, tma

from ..ready_counters import acquire
from .fp4 import WORD_COLUMNS
from .pipeline import (
    NUM_CONSUMERS,
    SCALE_BLOCK,
    PipelineState,
    Tile,
    advance,
    coalesced_layout,
    consumer_columns,
    cp_async,
    gdc_wait,
    lora_buffers,
    scale_row,
    warpgroup_barrier,
)

# Tiles that run together cover this many M tiles, so that both operands are found in L2.
GROUP_M = gl.constexpr(8)
# A vector with one element for each thread.
VECTOR_LAYOUT = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
# Renamed after Triton 3.6.
_tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared


class Inputs(NamedTuple):
    """The operands in global memory. The kernel's signature has their shapes."""

    weight_desc: tma.tensor_descriptor
    x_ptr: gl.tensor
    x_scale_ptr: gl.tensor
    weight_scale_ptr: gl.tensor
    global_scale_ptr: gl.tensor
    lora_b_ptr: gl.tensor
    lora_shrunk_ptr: gl.tensor
    ready_ptr: gl.tensor


class Routing(NamedTuple):
    """Which rows belong to which expert. A dense layer has None for the pointers."""

    sorted_ids_ptr: gl.tensor
    expert_offsets_ptr: gl.tensor
    tile_counter_ptr: gl.tensor
    M: gl.tensor
    num_experts: gl.tensor
    top_k: gl.tensor


@gluon.jit
def _add(left, right):
    return left + right


@gluon.jit
def _count_blocks(size, BLOCK: gl.constexpr, FLAGS: gl.constexpr):
    """Return how many blocks cover `size`."""
    return gl.cdiv(size, BLOCK) if FLAGS.RAGGED else size // BLOCK


@gluon.jit
def _input_rows(sorted_ids_ptr, top_k, tile, lanes):
    """Return the input row for each of a tile's `lanes`, and their mask. With `sorted_ids_ptr`, they are tokens."""
    rows = tile.first_row + gl.minimum(lanes, tile.num_rows - 1)
    if sorted_ids_ptr is not None:
        rows = gl.load(sorted_ids_ptr + rows) // top_k
    return rows.to(gl.int64), lanes < tile.num_rows


@gluon.jit
def _load_weight(pipeline, weight_desc, stage, expert, n_tile, k_start, FLAGS: gl.constexpr):
    """Start one TMA copy for each consumer, and tell the stage's barrier how many bytes to wait for."""
    mbarrier.expect(pipeline.full.index(stage), NUM_CONSUMERS * weight_desc.block_type.nbytes)
    for consumer in gl.static_range(NUM_CONSUMERS):
        n_block = NUM_CONSUMERS * n_tile + consumer
        buffer = pipeline.weight.index(NUM_CONSUMERS * stage + consumer)
        # The descriptor is [E * parts, stored rows of a part, stored columns].
        if FLAGS.TRANSPOSED:
            coordinates = [expert, k_start, n_block * weight_desc.block_shape[2]]
        else:
            k_element = k_start // (FLAGS.BLOCK_K // weight_desc.block_shape[2])  # An int32 holds eight 4-bit values.
            coordinates = [expert * weight_desc.block_shape[0], n_block * weight_desc.block_shape[1], k_element]
        _tma_load(weight_desc, coordinates, pipeline.full.index(stage), buffer.reshape(weight_desc.block_shape))


@gluon.jit
def _ragged_scale_offsets(expert, row, column, num_rows, num_columns, part_rows):
    """Return where the scale of a stored row and column is, in a weight whose last blocks may be partial."""
    scale_rows = scale_row(num_rows - 1, part_rows) + 1
    scale_columns = gl.cdiv(num_columns, SCALE_BLOCK)
    return (expert * scale_rows + scale_row(row, part_rows)) * scale_columns + column // SCALE_BLOCK


@gluon.jit
def _load_fp8_scales(pipeline, inputs, stage, expert, n_tile, k_start, sizes, FLAGS: gl.constexpr):
    """Start copying the block scale of each of the consumers' columns."""
    N = sizes.N
    K = sizes.K
    for consumer in gl.static_range(NUM_CONSUMERS):
        lanes = gl.arange(0, pipeline.weight_scale.shape[1], VECTOR_LAYOUT)
        columns = consumer_columns(n_tile, consumer, lanes, N, FLAGS)
        if FLAGS.RAGGED:
            if FLAGS.TRANSPOSED:
                offsets = _ragged_scale_offsets(expert, k_start, columns, K, N, sizes.part_rows)
            else:
                offsets = _ragged_scale_offsets(expert, columns, k_start, N, K, sizes.part_rows)
        else:
            n_blocks = columns // SCALE_BLOCK
            if FLAGS.TRANSPOSED:
                offsets = k_start // SCALE_BLOCK * (N // SCALE_BLOCK) + n_blocks
            else:
                offsets = n_blocks * (K // SCALE_BLOCK) + k_start // SCALE_BLOCK
            offsets += expert * (N // SCALE_BLOCK) * (K // SCALE_BLOCK)
        cp_async(pipeline.weight_scale.index(NUM_CONSUMERS * stage + consumer), inputs.weight_scale_ptr + offsets)


@gluon.jit
def _load_fp4_scales(pipeline, inputs, stage, tile, k_start, sizes, FLAGS: gl.constexpr):
    """Start copying the words of scales for each consumer's weight tile. Past the end of the weight they are zeros."""
    ROWS: gl.constexpr = pipeline.weight_scale.shape[1]
    WORDS: gl.constexpr = pipeline.weight_scale.shape[2]
    layout: gl.constexpr = gl.BlockedLayout([1, 1], [32 // WORDS, WORDS], [4, 1], [1, 0])
    lanes = gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None]
    num_rows = sizes.K if FLAGS.TRANSPOSED else sizes.N
    num_words = (sizes.N if FLAGS.TRANSPOSED else sizes.K) // WORD_COLUMNS
    for consumer in gl.static_range(NUM_CONSUMERS):
        words = gl.arange(0, WORDS, gl.SliceLayout(0, layout))[None, :]
        if FLAGS.TRANSPOSED:
            rows = k_start + lanes
            words += (NUM_CONSUMERS * tile.n_tile + consumer) * WORDS
        else:
            rows = consumer_columns(tile.n_tile, consumer, lanes, sizes.N, FLAGS)
            words += k_start // WORD_COLUMNS
        offsets = (tile.expert * num_rows + rows) * num_words + words
        if FLAGS.WEIGHT_FORMAT == "mxfp4":
            offsets >>= 1
        buffer = pipeline.weight_scale.index(NUM_CONSUMERS * stage + consumer)
        ptrs = inputs.weight_scale_ptr.to(gl.pointer_type(gl.int32)) + offsets
        if FLAGS.RAGGED:
            cp_async(buffer, ptrs, (rows < num_rows) & (words < num_words))
        else:
            cp_async(buffer, ptrs)


@gluon.jit
def _start_tile(pipeline, inputs, stage, tile, sizes, FLAGS: gl.constexpr):
    """Tell the consumers about a tile, in the stage of its first K step."""
    field = gl.arange(0, 4, VECTOR_LAYOUT)
    rows = gl.where(field == 0, tile.num_rows, tile.first_row)
    pipeline.tile_info.index(stage).store(gl.where(field < 2, rows, gl.where(field == 2, tile.n_tile, tile.expert)))
    if FLAGS.WEIGHT_FORMAT == "nvfp4":
        parts = gl.where(sizes.part_rows < (sizes.K if FLAGS.TRANSPOSED else sizes.N), 2, 1)
        part = gl.minimum(gl.arange(0, 2, VECTOR_LAYOUT), parts - 1)
        cp_async(pipeline.global_scale.index(stage), inputs.global_scale_ptr + tile.expert * parts + part)


@gluon.jit
def _load_lora(pipeline, inputs, slot, tile, first_rank, N, RANK: gl.constexpr, FLAGS: gl.constexpr):
    """Start copying a tile's operands for BLOCK_R ranks of the LoRA expand, padded with zeros."""
    BLOCK_R: gl.constexpr = pipeline.lora_b.shape[1]
    b_layout: gl.constexpr = coalesced_layout(FLAGS.CONSUMER_N, 16)
    ranks = first_rank + gl.arange(0, BLOCK_R, gl.SliceLayout(1, b_layout))[:, None]
    for consumer in gl.static_range(NUM_CONSUMERS):
        lanes = gl.arange(0, FLAGS.CONSUMER_N, gl.SliceLayout(0, b_layout))
        columns = consumer_columns(tile.n_tile, consumer, lanes, N, FLAGS)
        columns = gl.max_contiguous(gl.multiple_of(columns, 8), 8)[None, :]  # For copies of 16 bytes.
        b_ptrs = inputs.lora_b_ptr + tile.expert.to(gl.int64) * RANK * N + ranks * N + columns
        b, shrunk = lora_buffers(pipeline, slot, consumer, FLAGS)
        cp_async(b, b_ptrs, ranks < RANK)
    shrunk_layout: gl.constexpr = coalesced_layout(BLOCK_R, 16)
    rows, row_mask = _input_rows(None, 1, tile, gl.arange(0, FLAGS.BLOCK_M, gl.SliceLayout(1, shrunk_layout)))
    ranks = first_rank + gl.arange(0, BLOCK_R, gl.SliceLayout(0, shrunk_layout))[None, :]
    shrunk_ptrs = inputs.lora_shrunk_ptr + rows[:, None] * RANK + ranks
    mask = row_mask[:, None] & (ranks < RANK)
    if RANK % 2 == 0:
        cp_async(shrunk, shrunk_ptrs, mask)
    else:
        # `cp.async` needs rows that are aligned to 4 bytes. The stage's barrier does not track a plain store, so all
        # of it must be visible to WGMMA before any thread arrives.
        shrunk.store(gl.load(shrunk_ptrs, mask, other=0.0))
        fence_async_shared()
        warpgroup_barrier()


@gluon.jit
def _load_lora_steps(pipeline, inputs, state, tile, N, RANK: gl.constexpr, FLAGS: gl.constexpr):
    """Fill a stage with each block of ranks. Returns the pipeline's next state."""
    if inputs.ready_ptr is None:
        gdc_wait()  # For the LoRA shrink. The consumers store only after these stages, and so after this.
    for step in range(FLAGS.LORA_STEPS):
        mbarrier.wait(pipeline.empty.index(state.stage), state.phase)
        _load_lora(pipeline, inputs, state.stage, tile, step * pipeline.lora_b.shape[1], N, RANK, FLAGS)
        _finish_stage_without_weight(pipeline, state.stage)
        state = advance(state, FLAGS)
    return state


@gluon.jit
def _finish_stage_without_weight(pipeline, stage):
    mbarrier.arrive(pipeline.full.index(stage))  # In place of the arrival that announces the weight's bytes.
    async_copy.mbarrier_arrive(pipeline.full.index(stage), increment_count=False)


@gluon.jit
def _locate_tile(index, expert, expert_first_row, expert_rows, num_n_tiles, BLOCK_M: gl.constexpr):
    """Return an expert's tile number `index`."""
    first_m_tile = index // (GROUP_M * num_n_tiles) * GROUP_M
    group_size_m = gl.minimum(gl.cdiv(expert_rows, BLOCK_M) - first_m_tile, GROUP_M)
    index_in_group = index % (GROUP_M * num_n_tiles)
    earlier_rows = (first_m_tile + index_in_group % group_size_m) * BLOCK_M
    n_tile = index_in_group // group_size_m
    return Tile(expert_first_row + earlier_rows, gl.minimum(expert_rows - earlier_rows, BLOCK_M), n_tile, expert)


@gluon.jit
def _wait_for_expert(ready_ptr, expert, experts, sizes, BLOCK_E: gl.constexpr):
    """Spin until the inputs of all experts up to this one are written. Return the first whose inputs are not."""
    num_ready = gl.to_tensor(0)
    while num_ready <= expert:
        counts = gl.load(ready_ptr + experts, sizes > 0, other=0, volatile=True)
        num_ready = gl.min(gl.where(counts < sizes, experts, BLOCK_E), 0)
    acquire()
    return num_ready


@gluon.jit
def producer(pipeline, inputs, routing, sizes, RANK: gl.constexpr, BLOCK_E: gl.constexpr, FLAGS: gl.constexpr):
    """Fill the pipeline for one tile after another, and then send the consumers a tile of no rows to stop them."""
    BLOCK_M: gl.constexpr = FLAGS.BLOCK_M
    BLOCK_K: gl.constexpr = FLAGS.BLOCK_K
    GROUPED: gl.constexpr = routing.expert_offsets_ptr is not None
    N = sizes.N
    K = sizes.K
    X_COLUMNS: gl.constexpr = pipeline.x.shape[2]
    RUNS: gl.constexpr = BLOCK_K // X_COLUMNS  # The rows of the buffer that one of x takes.
    x_layout: gl.constexpr = coalesced_layout(X_COLUMNS, pipeline.x.dtype.primitive_bitwidth)
    num_n_tiles = _count_blocks(N, NUM_CONSUMERS * FLAGS.CONSUMER_N, FLAGS)
    num_tiles = gl.cdiv(routing.M, BLOCK_M) * num_n_tiles
    if GROUPED:
        # Each warp holds all the experts, so the sums over them need no shared memory.
        experts = gl.arange(0, BLOCK_E, gl.BlockedLayout([BLOCK_E // 32], [32], [4], [0]))
        first_rows = gl.load(routing.expert_offsets_ptr + experts, experts < routing.num_experts, other=0)
        end_rows = gl.load(routing.expert_offsets_ptr + experts + 1, experts < routing.num_experts, other=0)
        rows_per_expert = end_rows - first_rows
        tiles_per_expert = gl.cdiv(rows_per_expert, BLOCK_M) * num_n_tiles
        end_tiles = gl.associative_scan(tiles_per_expert, 0, _add)
        num_tiles = gl.sum(tiles_per_expert, 0)

    tile_id = gl.program_id(0)
    # On a new barrier, a wait for phase 1 returns at once, so the first lap finds every stage empty.
    state = PipelineState(stage=gl.to_tensor(0), phase=gl.to_tensor(1))
    lora_slot = gl.to_tensor(0)
    num_ready = gl.to_tensor(0)
    while tile_id < num_tiles:
        if GROUPED:
            expert = gl.sum((end_tiles <= tile_id).to(gl.int32), 0)
            expert_first_row = gl.sum(gl.where(experts == expert, first_rows, 0), 0)
            expert_rows = gl.sum(gl.where(experts == expert, rows_per_expert, 0), 0)
            index = tile_id - gl.sum(gl.where(experts < expert, tiles_per_expert, 0), 0)
            tile = _locate_tile(index, expert, expert_first_row, expert_rows, num_n_tiles, BLOCK_M)
        else:
            expert = gl.to_tensor(0)
            tile = _locate_tile(tile_id, expert, 0, routing.M, num_n_tiles, BLOCK_M)
        lanes = gl.arange(0, BLOCK_M * RUNS, gl.SliceLayout(1, x_layout))
        x_rows, row_mask = _input_rows(routing.sorted_ids_ptr, routing.top_k, tile, lanes // RUNS)
        offs_k = gl.arange(0, X_COLUMNS, gl.SliceLayout(0, x_layout))[None, :]
        if RUNS > 1:
            offs_k += (lanes % RUNS * X_COLUMNS)[:, None]
        x_ptrs = inputs.x_ptr + x_rows[:, None] * K + offs_k
        if FLAGS.W8A8:
            scale_rows, _ = _input_rows(
                routing.sorted_ids_ptr, routing.top_k, tile, gl.arange(0, BLOCK_M, VECTOR_LAYOUT)
            )
            x_scale_ptrs = inputs.x_scale_ptr + scale_rows * _count_blocks(K, SCALE_BLOCK, FLAGS)

        for k_start in range(0, K, BLOCK_K):
            stage = state.stage
            mbarrier.wait(pipeline.empty.index(stage), state.phase)
            if k_start == 0:
                _start_tile(pipeline, inputs, stage, tile, sizes, FLAGS)
            _load_weight(pipeline, inputs.weight_desc, stage, expert, tile.n_tile, k_start, FLAGS)
            if inputs.ready_ptr is not None and expert >= num_ready:  # The weight is on its way meanwhile.
                input_sizes = rows_per_expert * (RANK if RANK > 0 else K)
                num_ready = _wait_for_expert(inputs.ready_ptr, expert, experts, input_sizes, BLOCK_E)
            x_mask = row_mask[:, None]
            if FLAGS.RAGGED:
                x_mask = x_mask & (offs_k < K - k_start)  # A masked copy writes zeros.
            cp_async(pipeline.x.index(stage), x_ptrs + k_start, x_mask)
            if FLAGS.WEIGHT_FORMAT == "fp8":
                _load_fp8_scales(pipeline, inputs, stage, expert, tile.n_tile, k_start, sizes, FLAGS)
            elif FLAGS.FP4:
                _load_fp4_scales(pipeline, inputs, stage, tile, k_start, sizes, FLAGS)
            if FLAGS.W8A8:
                cp_async(pipeline.x_scale.index(stage), x_scale_ptrs + k_start // SCALE_BLOCK)
            if FLAGS.LORA_SLOTS > 0 and k_start + BLOCK_K >= K:
                if inputs.ready_ptr is None:
                    gdc_wait()  # For the LoRA shrink. The consumers store only after this stage, and so after this.
                _load_lora(pipeline, inputs, lora_slot, tile, 0, N, RANK, FLAGS)
                lora_slot = (lora_slot + 1) % FLAGS.LORA_SLOTS
            # Each thread arrives once its copies have landed.
            async_copy.mbarrier_arrive(pipeline.full.index(stage), increment_count=False)
            state = advance(state, FLAGS)
        if FLAGS.LORA_STEPS > 0:
            state = _load_lora_steps(pipeline, inputs, state, tile, N, RANK, FLAGS)

        if GROUPED:
            # Tiles differ in cost, so each goes to the first program that is free. There is one ticket for each
            # finished tile, so whoever draws the last can reset the counter for the next kernel.
            ticket = gl.atomic_add(routing.tile_counter_ptr, 1, sem="relaxed")
            gl.store(routing.tile_counter_ptr, 0, ticket == num_tiles - 1)
            tile_id = gl.num_programs(0) + ticket
        else:
            tile_id += gl.num_programs(0)

    mbarrier.wait(pipeline.empty.index(state.stage), state.phase)
    pipeline.tile_info.index(state.stage).store(gl.zeros([4], gl.int32, VECTOR_LAYOUT))
    _finish_stage_without_weight(pipeline, state.stage)
    async_copy.commit_group()
    async_copy.wait_group(0)
    if inputs.ready_ptr is not None:
        gdc_wait()
