"""What the producer and the consumers share: the kernel's flags, the shared-memory pipeline, and layouts."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

NUM_CONSUMERS = gl.constexpr(2)
# An FP8 weight has a scale for each block of this many rows and columns, and W8A8's x for this many columns of a row.
SCALE_BLOCK = gl.constexpr(128)

# Both were renamed after Triton 3.6. Under warp specialization, the barrier is for the calling warpgroup only.
warpgroup_barrier = getattr(gl, "barrier", None) or gl.thread_barrier
cp_async = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


class Flags(NamedTuple):
    """The kernel's compile-time variant."""

    WEIGHT_FORMAT: gl.constexpr  # "plain" (bf16), "fp8", "nvfp4" or "mxfp4"
    FP4: gl.constexpr  # It is one of the last two.
    W8A8: gl.constexpr  # x is FP8 too.
    ACTIVATION: gl.constexpr  # What the epilogue applies: an `Activation`.
    CONCATENATED: gl.constexpr  # Its gate and up are, so a tile takes matching columns of both.
    PLAIN_SWIGLU: gl.constexpr  # It is SwiGLU, with no clamp or other change.
    RAGGED: gl.constexpr  # N, K or a part of the weight ends within a tile or a scale block.
    TRANSPOSED: gl.constexpr  # The weight is [K, N], for an input gradient.
    BLOCK_M: gl.constexpr
    MIN_BLOCK_M: gl.constexpr  # The fewest rows that a consumer has a main loop for.
    CONSUMER_N: gl.constexpr  # One consumer's columns: half of a tile's.
    BLOCK_K: gl.constexpr
    DEQUANTIZE_K: gl.constexpr  # How much of a stage's K is dequantized at a time.
    BY_RUNS: gl.constexpr  # The main loop is that of `fp4_decode.py`.
    NUM_STAGES: gl.constexpr
    LORA_SLOTS: gl.constexpr  # See `Pipeline`. With LoRA, one of these two is 0, and without it both are.
    LORA_STEPS: gl.constexpr


class Sizes(NamedTuple):
    """The GEMM's sizes, whichever way the weight is stored."""

    N: gl.tensor
    K: gl.tensor
    part_rows: gl.tensor  # Stored rows in each part of the weight. None unless RAGGED or NVFP4.


class Pipeline(NamedTuple):
    """The ring buffers in shared memory. A stage holds one K step of one tile.

    The producer waits on a stage's `empty` barrier, fills it, and signals `full`. Both consumers wait on `full`, use
    the stage, and signal `empty`. In the buffers that have a share for each consumer, stage s of consumer c is at
    NUM_CONSUMERS * s + c. The LoRA operands are needed once a tile, so they have a shorter ring, of
    LORA_SLOTS. A rank too large for that takes LORA_STEPS more stages after the tile's K steps, and the LoRA buffers
    are then views of `weight` and `x`.
    """

    weight: gl.shared_memory_descriptor  # For each consumer, [CONSUMER_N, BLOCK_K] or its transpose.
    x: gl.shared_memory_descriptor  # [BLOCK_M, BLOCK_K], or BY_RUNS a row for each run of K.
    tile_info: gl.shared_memory_descriptor  # Four int32: the Tile, in the stage of its first K step.
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor
    weight_scale: gl.shared_memory_descriptor  # For each consumer. FP8: the scale of each column. FP4: see `fp4.py`.
    global_scale: gl.shared_memory_descriptor  # NVFP4 only. Those of both parts, in the stage of a tile's first K step.
    x_scale: gl.shared_memory_descriptor  # W8A8 only. [BLOCK_M]
    lora_b: gl.shared_memory_descriptor  # LoRA only. For each consumer, [BLOCK_R, CONSUMER_N].
    lora_shrunk: gl.shared_memory_descriptor  # LoRA only. [BLOCK_M, BLOCK_R]


class PipelineState(NamedTuple):
    """A warpgroup's place in the ring. `phase` is the barrier parity to wait for, and flips on each lap."""

    stage: gl.tensor
    phase: gl.tensor


class Tile(NamedTuple):
    """An output tile. Its rows belong to one expert."""

    first_row: gl.tensor
    num_rows: gl.tensor
    n_tile: gl.tensor
    expert: gl.tensor


@gluon.constexpr_function
def mma_shared_layout(columns, bits, rank=2):
    """Return the shared-memory layout that TMA and WGMMA use, with the widest swizzle that a row allows."""
    return gl.NVMMASharedLayout(min(128, columns * bits // 8), bits, rank)


@gluon.constexpr_function
def coalesced_layout(columns, bits):
    """Return a register layout for a warpgroup in which each thread moves 16 bytes of a row."""
    threads_per_row = min(32, columns * bits // 128)
    return gl.BlockedLayout([1, 128 // bits], [32 // threads_per_row, threads_per_row], [4, 1], [1, 0])


@gluon.constexpr_function
def accumulator_layout(columns, instruction_k):
    """Return the register layout of a warpgroup's WGMMA result. An instruction's K is 16 in bf16, and 32 in FP8."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, instruction_k])


@gluon.jit
def gdc_wait():
    """Wait for the previous kernel. `launch.py` has the rules of PDL."""
    gl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def gdc_launch_dependents():
    """Let the next kernel start."""
    gl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def consumer_columns(n_tile, consumer, lanes, N, FLAGS: gl.constexpr):
    """Map a consumer's own columns to those of N. If CONCATENATED, it has gate columns and then the same of up.

    Lanes past the end get the first eight columns, so that loads need no mask. Their results are never stored.
    """
    if FLAGS.CONCATENATED:
        HALF: gl.constexpr = FLAGS.CONSUMER_N // 2
        columns = (NUM_CONSUMERS * n_tile + consumer) * HALF + lanes % HALF
        if FLAGS.RAGGED:
            columns = gl.where(columns < N // 2, columns, lanes % 8)
        columns += lanes // HALF * (N // 2)
    else:
        columns = (NUM_CONSUMERS * n_tile + consumer) * FLAGS.CONSUMER_N + lanes
        if FLAGS.RAGGED:
            columns = gl.where(columns < N, columns, lanes % 8)
    return columns


@gluon.jit
def scale_row(row, part_rows):
    """Return a stored row's row of FP8 scales. The second part starts a block, even if the first ends within one."""
    return (
        gl.where(row < part_rows, row, row - part_rows + gl.cdiv(part_rows, SCALE_BLOCK) * SCALE_BLOCK) // SCALE_BLOCK
    )


@gluon.jit
def lora_buffers(pipeline, slot, CONSUMER: gl.constexpr, FLAGS: gl.constexpr):
    """Return a consumer's B and the shrunk rows in a LoRA slot or, with LORA_STEPS, at the start of a stage."""
    NUM_SLOTS: gl.constexpr = FLAGS.NUM_STAGES if FLAGS.LORA_STEPS > 0 else FLAGS.LORA_SLOTS
    B_STRIDE: gl.constexpr = pipeline.lora_b.shape[0] // (NUM_CONSUMERS * NUM_SLOTS)
    SHRUNK_STRIDE: gl.constexpr = pipeline.lora_shrunk.shape[0] // NUM_SLOTS
    b = pipeline.lora_b.index((NUM_CONSUMERS * slot + CONSUMER) * B_STRIDE)
    return b, pipeline.lora_shrunk.index(slot * SHRUNK_STRIDE)


@gluon.jit
def advance(state, FLAGS: gl.constexpr):
    """Return the state for the next stage."""
    wraps = state.stage == FLAGS.NUM_STAGES - 1
    return PipelineState(stage=gl.where(wraps, 0, state.stage + 1), phase=state.phase ^ wraps.to(gl.int32))


@gluon.jit
def release_stage(pipeline, state, k_start, K, FLAGS: gl.constexpr):
    """Give the current stage back to the producer, unless it is a tile's last and there are LoRA slots.

    The LoRA slots have no barriers. They are filled with the last stage, which is held until the expand has read them.
    """
    # One thread arrives for the warpgroup, so all its warps must be done with the stage.
    warpgroup_barrier()
    if FLAGS.LORA_SLOTS > 0:
        mbarrier.arrive(pipeline.empty.index(state.stage), pred=k_start + FLAGS.BLOCK_K < K)
    else:
        mbarrier.arrive(pipeline.empty.index(state.stage), pred=k_start < K)


@gluon.jit
def release_held_stage(pipeline, state, FLAGS: gl.constexpr):
    """Give back the stage that was held for LoRA, which is the one before `state`."""
    warpgroup_barrier()
    mbarrier.arrive(pipeline.empty.index(gl.where(state.stage == 0, FLAGS.NUM_STAGES, state.stage) - 1))
