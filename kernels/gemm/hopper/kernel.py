"""A persistent, warp-specialized grouped GEMM for Hopper, with TMA and WGMMA, in Triton's Gluon dialect.

It computes what `grouped.py` does, for the cases in `support.py`. Each SM runs one program of three warpgroups,
or two with the smallest tiles.
The producer takes tile after tile and keeps a shared-memory pipeline full, across the ends of tiles. The two consumers
each take half of a tile's columns, so one keeps the tensor cores busy while the other dequantizes, scales or stores.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ...int_math import cdiv, next_power_of_2
from ...launch import launch
from ...moe.activation import NO_ACTIVATION
from ...moe.permute import SortedTokens, max_m_tiles
from ...operands import Activation, DeviceInfo, Weight
from ...quant.quant import QuantizedActivations
from ...quant.quant_ref import E4M3
from ..config import GemmConfig
from .consumer import consumer
from .epilogue import MAX_STAGED_ROWS, Outputs
from .fp4 import WORD_COLUMNS
from .fp4_decode import RUN
from .pipeline import (
    NUM_CONSUMERS,
    SCALE_BLOCK,
    Flags,
    Pipeline,
    Sizes,
    gdc_launch_dependents,
    gdc_wait,
    mma_shared_layout,
)
from .producer import Inputs, Routing, producer
from .support import (
    MAX_SLOT_RANK,
    MIN_BLOCK_E,
    has_aligned_sizes,
    has_hopper_layout,
    is_ragged,
    programs_per_sm,
    reorders_k,
)

# Allowed for what the compiler allocates besides our buffers.
SHARED_MEMORY_MARGIN = 256
UNSWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
# It was private in Triton 3.6.
HAS_PUBLIC_REINTERPRET = gl.constexpr(hasattr(gl.shared_memory_descriptor, "reinterpret"))


class RegisterBudget(NamedTuple):
    """Registers for each thread. All three warpgroups start with `at_launch`, and `setmaxnreg` then moves some from the
    producer to the consumers, so that 3 * at_launch = 2 * consumer + producer."""

    at_launch: int
    consumer: int
    producer: int


# 384 threads * 168 = 64,512 of an SM's 65,536 registers.
LARGE_TILE_REGISTERS = RegisterBudget(at_launch=168, consumer=208, producer=88)
# 384 * 112 = 43,008, which leaves room on the SM for the kernel that overlaps this one under PDL.
SMALL_TILE_REGISTERS = RegisterBudget(at_launch=112, consumer=128, producer=80)
MAX_SMALL_TILE_BLOCK_M = 32
# For two programs on an SM, by BLOCK_M.
HALF_SM_REGISTERS = {16: RegisterBudget(72, 72, 72), 32: RegisterBudget(80, 80, 80)}
# What the driver takes of an SM's shared memory for each further program.
RESERVED_SHARED_MEMORY = 1024
SWIGLU = Activation()
# The type in which a weight is copied, by format and transposition. Shared memory transposes 16 bits at a time.
COPY_DTYPES = {
    ("plain", False): torch.bfloat16,
    ("plain", True): torch.bfloat16,
    ("fp8", False): E4M3,
    ("fp8", True): torch.int16,
    ("nvfp4", False): torch.int32,
    ("nvfp4", True): torch.int16,
    ("mxfp4", False): torch.int32,
    ("mxfp4", True): torch.int16,
}
WEIGHT_BITS = {"plain": 16, "fp8": 8, "nvfp4": 4, "mxfp4": 4}


class PipelineDepth(NamedTuple):
    """The sizes of `Pipeline`'s rings. `Flags` has their meanings."""

    num_stages: int
    block_r: int  # The ranks in a LoRA slot or step.
    lora_slots: int
    lora_steps: int


@gluon.jit
def _view_as_bf16_tiles(buffer, ROWS: gl.constexpr, COLUMNS: gl.constexpr):
    """View a ring's memory as as many bf16 tiles of [ROWS, COLUMNS] as it holds."""
    COUNT: gl.constexpr = buffer.numel * buffer.dtype.primitive_bitwidth // (16 * ROWS * COLUMNS)
    if HAS_PUBLIC_REINTERPRET:
        view = buffer.reinterpret(gl.bfloat16, [COUNT, ROWS, COLUMNS], mma_shared_layout(COLUMNS, 16))
    else:
        view = buffer._reinterpret(gl.bfloat16, [COUNT, ROWS, COLUMNS], mma_shared_layout(COLUMNS, 16))
    return view


@gluon.jit(do_not_specialize=["save_preact", "M", "top_k"])
def _hopper_gemm_kernel(
    weight_desc,  # The TMA descriptor of [E, N, K], or with TRANSPOSED [E, K, N]
    x_ptr,  # [M, K], or [T, K] with sorted_ids_ptr. It is bf16, or E4M3 for W8A8.
    x_scale_ptr,  # For W8A8, [rows of x, K blocks]
    weight_scale_ptr,  # This and the next are as in operands.Weight.
    global_scale_ptr,
    bias_ptr,  # [E, N], or None
    lora_b_ptr,  # With LoRA, [E, RANK, N]
    lora_shrunk_ptr,  # With LoRA, [M, RANK]
    out_ptr,  # [M, N], or [M, N / 2] under a gated activation
    preact_ptr,  # Output with save_preact, [M, N]: the activation's input
    save_preact,  # Not a constant, so that rollouts and training share a compiled kernel.
    sorted_ids_ptr,  # [M] to gather x by token, or None
    expert_offsets_ptr,  # [E + 1], or None for a dense layer
    tile_counter_ptr,  # [1], or None for a dense layer
    input_ready_ptr,  # This and the next are optional: see ready_counters.py. It counts lora_shrunk, or without LoRA x.
    out_ready_ptr,
    M,
    num_experts,
    top_k,
    N,
    K,
    part_rows,  # Stored rows in each part of the weight. None unless RAGGED or NVFP4.
    WEIGHT_FORMAT: gl.constexpr,
    W8A8: gl.constexpr,
    ACTIVATION: gl.constexpr,
    PLAIN_SWIGLU: gl.constexpr,
    RAGGED: gl.constexpr,
    TRANSPOSED: gl.constexpr,
    RANK: gl.constexpr,  # 0 for no LoRA
    BLOCK_M: gl.constexpr,
    MIN_BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    BLOCK_K: gl.constexpr,
    DEQUANTIZE_K: gl.constexpr,
    BY_RUNS: gl.constexpr,
    BLOCK_R: gl.constexpr,
    BLOCK_E: gl.constexpr,
    NUM_STAGES: gl.constexpr,
    LORA_SLOTS: gl.constexpr,
    LORA_STEPS: gl.constexpr,
    CONSUMER_REGISTERS: gl.constexpr,
    PRODUCER_REGISTERS: gl.constexpr,
):
    """Compute `activation(x @ weight[e].T + lora_shrunk @ lora_b[e] + bias[e])` for the rows of each expert e.

    Grid: (no more programs than run at once,). A program starts on the tile of its own number, of BLOCK_M rows by
    BLOCK_N columns. It takes the next ones from the tile counter or, in a dense layer, by striding.
    Synchronization: the warpgroups meet only at the barriers of `Pipeline`.
    PDL: waits at the start. With LoRA it overlaps the shrink, and the producer waits just before it loads that result.
    With `input_ready_ptr` the producer waits at its end, so that this kernel cannot end before the previous one.
    """
    CONSUMER_N: gl.constexpr = BLOCK_N // NUM_CONSUMERS
    FLAGS: gl.constexpr = Flags(
        WEIGHT_FORMAT=WEIGHT_FORMAT,
        FP4=WEIGHT_FORMAT == "nvfp4" or WEIGHT_FORMAT == "mxfp4",
        W8A8=W8A8,
        ACTIVATION=ACTIVATION,
        CONCATENATED=ACTIVATION.layout == "concatenated",
        PLAIN_SWIGLU=PLAIN_SWIGLU,
        RAGGED=RAGGED,
        TRANSPOSED=TRANSPOSED,
        BLOCK_M=BLOCK_M,
        MIN_BLOCK_M=MIN_BLOCK_M,
        CONSUMER_N=CONSUMER_N,
        BLOCK_K=BLOCK_K,
        DEQUANTIZE_K=DEQUANTIZE_K,
        BY_RUNS=BY_RUNS,
        NUM_STAGES=NUM_STAGES,
        LORA_SLOTS=LORA_SLOTS,
        LORA_STEPS=LORA_STEPS,
    )

    # `_pipeline_depth` counts the bytes of these buffers.
    BOX_ROWS: gl.constexpr = weight_desc.block_shape[0] * weight_desc.block_shape[1]
    BOX_COLUMNS: gl.constexpr = weight_desc.block_shape[2]
    x_dtype: gl.constexpr = x_ptr.dtype.element_ty
    weight_layout: gl.constexpr = mma_shared_layout(BOX_COLUMNS, weight_desc.dtype.primitive_bitwidth)
    X_COLUMNS: gl.constexpr = RUN if BY_RUNS else BLOCK_K
    x_layout: gl.constexpr = mma_shared_layout(X_COLUMNS, x_dtype.primitive_bitwidth)
    weight = gl.allocate_shared_memory(
        weight_desc.dtype, [NUM_CONSUMERS * NUM_STAGES, BOX_ROWS, BOX_COLUMNS], weight_layout
    )
    x = gl.allocate_shared_memory(x_dtype, [NUM_STAGES, BLOCK_M * BLOCK_K // X_COLUMNS, X_COLUMNS], x_layout)
    full = gl.allocate_shared_memory(gl.int64, [NUM_STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [NUM_STAGES, 1], mbarrier.MBarrierLayout())
    tile_info = gl.allocate_shared_memory(gl.int32, [NUM_STAGES, 4], UNSWIZZLED)
    weight_scale = ()
    global_scale = ()
    x_scale = ()
    lora_b = ()
    lora_shrunk = ()
    if WEIGHT_FORMAT == "fp8":
        # A transposed tile is held as pairs of columns, with a scale for each pair.
        NUM_SCALES: gl.constexpr = BOX_COLUMNS if TRANSPOSED else CONSUMER_N
        weight_scale = gl.allocate_shared_memory(gl.float32, [NUM_CONSUMERS * NUM_STAGES, NUM_SCALES], UNSWIZZLED)
    elif FLAGS.FP4:
        # K is contiguous either way, so that a thread loads the scales of adjacent K at once.
        NUM_WORDS: gl.constexpr = (CONSUMER_N if TRANSPOSED else BLOCK_K) // WORD_COLUMNS
        scale_layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0, 1] if TRANSPOSED else [1, 0])
        weight_scale = gl.allocate_shared_memory(
            gl.int32, [NUM_CONSUMERS * NUM_STAGES, BOX_ROWS, NUM_WORDS], scale_layout
        )
    if WEIGHT_FORMAT == "nvfp4":
        global_scale = gl.allocate_shared_memory(gl.float32, [NUM_STAGES, 2], UNSWIZZLED)
    if W8A8:
        x_scale = gl.allocate_shared_memory(gl.float32, [NUM_STAGES, BLOCK_M], UNSWIZZLED)
    if LORA_STEPS > 0:
        lora_b = _view_as_bf16_tiles(weight, BLOCK_R, CONSUMER_N)
        lora_shrunk = _view_as_bf16_tiles(x, BLOCK_M, BLOCK_R)
    elif LORA_SLOTS > 0:
        lora_b = gl.allocate_shared_memory(
            gl.bfloat16, [NUM_CONSUMERS * LORA_SLOTS, BLOCK_R, CONSUMER_N], mma_shared_layout(CONSUMER_N, 16)
        )
        lora_shrunk = gl.allocate_shared_memory(
            gl.bfloat16, [LORA_SLOTS, BLOCK_M, BLOCK_R], mma_shared_layout(BLOCK_R, 16)
        )
    pipeline = Pipeline(weight, x, tile_info, full, empty, weight_scale, global_scale, x_scale, lora_b, lora_shrunk)

    for stage in gl.static_range(NUM_STAGES):
        # One arrival announces the weight's bytes, and each of the producer's 128 threads arrives for its own copies.
        mbarrier.init(full.index(stage), 1 + 128)
        mbarrier.init(empty.index(stage), NUM_CONSUMERS)
    hopper.fence_async_shared()  # So that TMA sees the initialized barriers.
    if RANK == 0 and input_ready_ptr is None:
        gdc_wait()
    gdc_launch_dependents()

    outputs = Outputs(out_ptr, preact_ptr, save_preact, bias_ptr, out_ready_ptr)
    inputs = Inputs(
        weight_desc,
        x_ptr,
        x_scale_ptr,
        weight_scale_ptr,
        global_scale_ptr,
        lora_b_ptr,
        lora_shrunk_ptr,
        input_ready_ptr,
    )
    sizes = Sizes(N, K, part_rows)
    routing = Routing(sorted_ids_ptr, expert_offsets_ptr, tile_counter_ptr, M, num_experts, top_k)
    # The first function runs on the kernel's own four warps, with the registers that the other two leave.
    gl.warp_specialize(
        [
            (consumer, (pipeline, outputs, sizes, gl.constexpr(0), FLAGS)),
            (consumer, (pipeline, outputs, sizes, gl.constexpr(1), FLAGS)),
            (producer, (pipeline, inputs, routing, sizes, RANK, BLOCK_E, FLAGS)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[CONSUMER_REGISTERS, PRODUCER_REGISTERS],
    )


@lru_cache(maxsize=256)
def _pipeline_depth(
    config: GemmConfig, k: int, weight_bits: int, x_itemsize: int, rank: int, shared_memory: int
) -> PipelineDepth:
    """Return as many of the config's stages as fit in shared memory, and how the LoRA operands get there."""
    m = config.block_m
    n = config.block_n
    block_r = max(16, next_power_of_2(rank)) if rank else 0
    lora_steps = 0
    if rank > MAX_SLOT_RANK:
        block_r = min(block_r, config.block_k * weight_bits // 16)  # As much of B as fits in place of the weight.
        lora_steps = cdiv(rank, block_r)
    operand_bytes = (n * weight_bits // 8 + m * x_itemsize) * config.block_k
    scale_bytes = 4 * n * config.block_k // WORD_COLUMNS.value + 8 if weight_bits == 4 else 4 * (m + n)
    control_bytes = 4 * 4 + 2 * 8  # The tile info and two barriers.
    stage_bytes = operand_bytes + scale_bytes + control_bytes
    lora_slot_bytes = 2 * block_r * (m + n)
    epilogue_bytes = 2 * MAX_STAGED_ROWS.value * n
    for num_stages in range(config.num_stages, 1, -1):
        # One slot for each tile whose last stage can be in the ring at the same time.
        lora_slots = cdiv(num_stages, cdiv(k, config.block_k)) if rank and not lora_steps else 0
        total = num_stages * stage_bytes + lora_slots * lora_slot_bytes + epilogue_bytes + SHARED_MEMORY_MARGIN
        if total <= shared_memory:
            break
    return PipelineDepth(num_stages, block_r, lora_slots, lora_steps)


def _dequantize_k(config: GemmConfig, format: str) -> int:
    """Return how much of a stage's K is dequantized at a time: less where registers are short."""
    if WEIGHT_BITS[format] == 4:
        return 32 if config.block_n == 256 else 64
    if (config.block_m, config.block_n, config.block_k) == (128, 256, 128):
        return 32
    return 64 if programs_per_sm(config) == 2 else config.block_k


@dataclass(frozen=True)
class _Address:
    """All that a TMA descriptor asks of a tensor. Unlike a tensor, it keeps no memory alive in the cache below."""

    value: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.value


@lru_cache(maxsize=4096)
def _weight_descriptor(
    address: int, shape: tuple[int, int, int], format: str, parts: int, transposed: bool, block_n: int, block_k: int
) -> TensorDescriptor:
    """Return a weight's TMA descriptor, whose box is one consumer's share of a stage.

    It views the weight as [E * parts, rows of a part, columns], so that one box takes both gate and up.
    """
    num_experts, rows, columns = shape
    consumer_n = block_n // NUM_CONSUMERS.value
    part_rows = rows // parts
    dtype = COPY_DTYPES[format, transposed]
    packing = 8 * dtype.itemsize // WEIGHT_BITS[format]
    columns //= packing
    box = [1, block_k, consumer_n // packing] if transposed else [parts, consumer_n // parts, block_k // packing]
    return TensorDescriptor(
        base=_Address(address, dtype),
        shape=[num_experts * parts, part_rows, columns],
        strides=[part_rows * columns, columns, 1],
        block_shape=box,
        layout=mma_shared_layout(box[2], 8 * dtype.itemsize, 3),
    )


def hopper_gemm(
    x: Tensor | QuantizedActivations,
    weight: Weight,
    out: Tensor,
    sorted_tokens: SortedTokens | None,
    config: GemmConfig,
    device_info: DeviceInfo,
    *,
    gather: bool = False,
    transposed: bool = False,
    activation: Activation | None = None,
    bias: Tensor | None = None,
    lora_b: Tensor | None = None,
    lora_shrunk: Tensor | None = None,
    preact: Tensor | None = None,
    input_ready: Tensor | None = None,
    out_ready: Tensor | None = None,
) -> None:
    """Launch the Hopper GEMM to fill `out`, and `preact` if it is given. The kernel's signature has the shapes.

    With LoRA, the previous kernel must write none of the inputs but `lora_shrunk`, and what `input_ready` covers.
    """
    x_data, x_scale = x if isinstance(x, QuantizedActivations) else (x, None)
    data = weight.data
    num_experts, weight_rows, weight_columns = weight.shape
    m = out.shape[0]
    n, k = (weight_columns, weight_rows) if transposed else (weight_rows, weight_columns)
    rank = 0 if lora_b is None else lora_b.shape[1]
    w8a8 = x_scale is not None
    activation = activation or NO_ACTIVATION
    part_rows = weight_rows // weight.parts
    ragged = is_ragged(weight.shape, weight.parts, transposed, config.block_n) or k % config.block_k != 0

    # The kernel would give a wrong result for these without any error, so they are checked apart from `supports`.
    assert has_hopper_layout(weight), "The Hopper GEMM cannot read this weight"
    assert weight.scale is not None or data.dtype == torch.bfloat16, "The Hopper GEMM reads plain weights only in bf16"
    assert out.dtype == torch.bfloat16, "The Hopper GEMM computes only in bf16"
    assert has_aligned_sizes(weight.shape, weight.format, weight.parts, activation), (
        "The Hopper GEMM cannot mask these sizes"
    )
    if transposed:
        assert activation == NO_ACTIVATION and not w8a8 and bias is None, (
            "The transposed Hopper GEMM has no activation, W8A8 or bias"
        )
    if weight.format == "fp8":
        assert SCALE_BLOCK.value % config.block_k == 0, "A K step would span two scale blocks"
        assert not transposed or weight.parts == 1 or part_rows % config.block_k == 0, "A K step would span two parts"
    elif weight.format == "mxfp4" and not transposed:
        assert config.block_k % (2 * WORD_COLUMNS.value) == 0, "A K step would start within a word of scales"

    programs = programs_per_sm(config)
    shared_memory = device_info.shared_memory
    registers = SMALL_TILE_REGISTERS if config.block_m <= MAX_SMALL_TILE_BLOCK_M else LARGE_TILE_REGISTERS
    min_block_m = max(16, config.block_m // 4)
    if programs == 2:
        shared_memory = (shared_memory - RESERVED_SHARED_MEMORY) // 2
        registers = HALF_SM_REGISTERS[config.block_m]
        min_block_m = 8
    depth = _pipeline_depth(config, k, WEIGHT_BITS[weight.format], x_data.itemsize, rank, shared_memory)
    max_tiles = max_m_tiles(m, config.block_m, sorted_tokens) * cdiv(n, config.block_n)
    launch(_hopper_gemm_kernel, min(max_tiles, programs * device_info.num_sms))(
        weight_desc=_weight_descriptor(
            data.data_ptr(), weight.shape, weight.format, activation.parts, transposed, config.block_n, config.block_k
        ),
        x_ptr=x_data,
        x_scale_ptr=x_scale,
        weight_scale_ptr=weight.scale,
        global_scale_ptr=weight.global_scale,
        bias_ptr=bias,
        lora_b_ptr=lora_b,
        lora_shrunk_ptr=lora_shrunk,
        out_ptr=out,
        preact_ptr=out if preact is None else preact,
        save_preact=0 if preact is None else 1,
        sorted_ids_ptr=sorted_tokens.sorted_ids if sorted_tokens and gather else None,
        expert_offsets_ptr=sorted_tokens.expert_offsets if sorted_tokens else None,
        tile_counter_ptr=sorted_tokens.tile_counter if sorted_tokens else None,
        input_ready_ptr=input_ready,
        out_ready_ptr=out_ready,
        M=m,
        num_experts=num_experts,
        top_k=sorted_tokens.top_k if sorted_tokens else 1,
        N=n,
        K=k,
        part_rows=part_rows if ragged or weight.format == "nvfp4" else None,
        WEIGHT_FORMAT=weight.format,
        W8A8=w8a8,
        ACTIVATION=activation,
        PLAIN_SWIGLU=activation == SWIGLU,
        RAGGED=ragged,
        TRANSPOSED=transposed,
        RANK=rank,
        BLOCK_M=config.block_m,
        # Every expert ends in a partly filled tile. A dense layer has one, which is not worth more main loops.
        MIN_BLOCK_M=min_block_m if sorted_tokens else config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_K=config.block_k,
        DEQUANTIZE_K=_dequantize_k(config, weight.format),
        BY_RUNS=reorders_k(config),
        BLOCK_R=depth.block_r,
        BLOCK_E=max(MIN_BLOCK_E, next_power_of_2(num_experts)),
        NUM_STAGES=depth.num_stages,
        LORA_SLOTS=depth.lora_slots,
        LORA_STEPS=depth.lora_steps,
        CONSUMER_REGISTERS=registers.consumer,
        PRODUCER_REGISTERS=registers.producer,
        maxnreg=registers.at_launch,
        launch_pdl=True,
    )
