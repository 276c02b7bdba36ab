"""The matmul for Hopper, in Triton's Gluon dialect. It computes what `matmul_triton.py` does, for common shapes.

One program stays on each multiprocessor and takes tile after tile. Its producer warps stream operands through a ring
in shared memory, across the ends of tiles. Two groups of consumer warps each multiply half of a tile's columns, so one
keeps the tensor cores busy while the other decodes, scales or stores. The weight is their first operand, which lets an
expert's last tile be as narrow as its rows allow.
"""

from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from .consume_gluon import consume
from .launch_triton import launch
from .operands import Weight
from .pairs_triton import Pairs
from .produce_gluon import produce
from .ring_gluon import instruction, swizzled
from .tiles import Chip, Tile, ring_stages

PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit(do_not_specialize=["keep", "rows", "top_k"])
def _stream(
    weight, x, x_scales, scale, b, low, out, pre, keep, order, offsets, taken, rows, experts, top_k, N, K,
    RANK: gl.constexpr, BLOCK_M: gl.constexpr, LEAST_M: gl.constexpr, WIDTH: gl.constexpr, BLOCK_K: gl.constexpr,
    BLOCK_R: gl.constexpr, BLOCK_E: gl.constexpr, STAGES: gl.constexpr, SLOTS: gl.constexpr, GATED: gl.constexpr,
    TRANSPOSED: gl.constexpr, REGISTERS: gl.constexpr, PRODUCER_REGISTERS: gl.constexpr,
):  # fmt: skip
    """With an adapter, this starts beside the kernel that writes `low`, and waits for it only before reading that."""
    HIGH: gl.constexpr = weight.block_shape[0] * weight.block_shape[1]
    LONG: gl.constexpr = weight.block_shape[2]
    dtype: gl.constexpr = x.dtype.element_ty
    ws = gl.allocate_shared_memory(
        weight.dtype, [2 * STAGES, HIGH, LONG], swizzled(LONG, weight.dtype.primitive_bitwidth)
    )
    xs = gl.allocate_shared_memory(dtype, [STAGES, BLOCK_M, BLOCK_K], swizzled(BLOCK_K, dtype.primitive_bitwidth))
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    ring = ws, xs, gl.allocate_shared_memory(gl.int32, [STAGES, 4], PLAIN), full, empty
    scales, adapter, outputs = (), (), (out, pre, keep)
    if scale is not None:
        by_column = gl.allocate_shared_memory(gl.float32, [2 * STAGES, LONG if TRANSPOSED else WIDTH], PLAIN)
        scales = (by_column,)  # type: ignore[assignment]
    if x_scales is not None:
        scales = by_column, gl.allocate_shared_memory(gl.float32, [STAGES, BLOCK_M], PLAIN)  # type: ignore[assignment]
    if b is not None:
        adapter = (  # type: ignore[assignment]
            gl.allocate_shared_memory(gl.bfloat16, [2 * SLOTS, BLOCK_R, WIDTH], swizzled(WIDTH, 16)),
            gl.allocate_shared_memory(gl.bfloat16, [SLOTS, BLOCK_M, BLOCK_R], swizzled(BLOCK_R, 16)),
        )
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), 129)  # The weights' bytes are announced once, and each producer thread copies.
        mbarrier.init(empty.index(stage), 2)
    hopper.fence_async_shared()
    if b is None:
        instruction("griddepcontrol.wait;")
    instruction("griddepcontrol.launch_dependents;")
    gl.warp_specialize(
        [
            (consume, (ring, scales, adapter, outputs, N, K, gl.constexpr(0), LEAST_M, WIDTH, GATED, TRANSPOSED)),
            (consume, (ring, scales, adapter, outputs, N, K, gl.constexpr(1), LEAST_M, WIDTH, GATED, TRANSPOSED)),
            (produce, (
                ring, scales, adapter, weight, x, x_scales, scale, b, low, order, offsets, taken, rows, experts, top_k,
                N, K, RANK, WIDTH, BLOCK_E, GATED, TRANSPOSED,
            )),
        ],
        [4, 4], [REGISTERS, PRODUCER_REGISTERS],
    )  # fmt: skip


@dataclass(frozen=True)
class _Address:
    """All that a descriptor asks of a tensor. Unlike a tensor, it keeps no memory alive in the cache below."""

    value: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.value


@lru_cache(maxsize=4096)
def _boxes(
    address: int, dtype: torch.dtype, shape: torch.Size, item: int, parts: int, half: int, k: int, transposed: bool
) -> TensorDescriptor:
    """The weights as [experts * parts, rows, columns] of `dtype`, cut into one consumer's share of a stage."""
    packing = dtype.itemsize // item
    high, long = shape[1] // parts, shape[2] // packing
    box = [1, k, half // packing] if transposed else [parts, half // parts, k]
    sizes, layout = [shape[0] * parts, high, long], swizzled(box[2], 8 * dtype.itemsize, 3)
    return TensorDescriptor(_Address(address, dtype), sizes, [high * long, long, 1], box, layout)


def stream(
    x: Tensor, x_scales: Tensor | None, weight: Weight, b: Tensor | None, low: Tensor | None, pre: Tensor | None,
    out: Tensor, pairs: Pairs | None, tile: Tile, chip: Chip, gather: bool, transposed: bool,
) -> None:  # fmt: skip
    """Fill `out`, and `pre` if it is given. With `x_scales`, `x` holds FP8 codes."""
    data, rows, depth, half = weight.data, out.shape[0], x.shape[1], tile.n // 2
    experts, width = data.shape[0], data.shape[2 if transposed else 1]
    parts = width // out.shape[1]
    dtype = data.dtype if weight.format == "plain" else torch.int16 if transposed else torch.float8_e4m3fn
    boxes = _boxes(data.data_ptr(), dtype, data.shape, data.itemsize, parts, half, tile.k, transposed)
    rank = 0 if b is None else b.shape[1]
    block_r = rank and max(16, 1 << (rank - 1).bit_length())
    stages, slots = ring_stages(tile, depth, data.itemsize, x.itemsize, block_r, chip)
    most = (-(-rows // tile.m) if pairs is None else min(rows, rows // tile.m + experts)) * (width // tile.n)
    # A small tile leaves registers to the kernel that runs beside it.
    registers, consumer, producer = (112, 128, 80) if tile.m <= 32 else (168, 208, 88)
    launch(_stream, min(most, chip.processors))(
        boxes, x, x_scales, weight.scale, b, low, out, out if pre is None else pre, int(pre is not None),
        pairs.order if pairs and gather else None, pairs and pairs.offsets, pairs and pairs.taken, rows, experts,
        pairs.top_k if pairs else 1, width, depth,
        rank, tile.m, max(16, tile.m // 4) if pairs else tile.m, half, tile.k, block_r,
        max(128, 1 << (experts - 1).bit_length()), stages, slots, parts == 2, transposed, consumer, producer,
        maxnreg=registers, launch_pdl=True,
    )  # fmt: skip
