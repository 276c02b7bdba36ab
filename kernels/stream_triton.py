"""The matmul for Hopper, in Triton's Gluon dialect. It computes what `matmul_triton.py` does, for common shapes.

One program stays on each multiprocessor and takes tile after tile. Its producer warps stream operands through a ring
in shared memory, across the ends of tiles. Two groups of consumer warps each multiply half of a tile's columns, so one
keeps the tensor cores busy while the other decodes, scales or stores. The weight is their first operand, which lets an
expert's last tile be as narrow as its rows allow.
"""

from functools import cache

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from .operands import Weight
from .pairs_triton import Pairs
from .tiles import Chip, Tile, ring_stages

GROUP_M = gl.constexpr(8)
STORED_ROWS = gl.constexpr(32)
LINE = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
# Renamed after Triton 3.6.
_meet = getattr(gl, "barrier", None) or gl.thread_barrier
_copy = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
_copy_box = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared


@gluon.constexpr_function
def _swizzled(columns, bits, rank=2):
    return gl.NVMMASharedLayout(min(128, columns * bits // 8), bits, rank)


@gluon.constexpr_function
def _by_rows(columns, bits):
    """Each thread moves 16 bytes of a row."""
    lanes = min(32, columns * bits // 128)
    return gl.BlockedLayout([1, 128 // bits], [32 // lanes, lanes], [4, 1], [1, 0])


@gluon.jit
def _instruction(text: gl.constexpr):
    gl.inline_asm_elementwise(text + " // $0", "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _add(left, right):
    return left + right


@gluon.jit
def _advance(stage, phase, STAGES: gl.constexpr):
    last = stage == STAGES - 1
    return gl.where(last, 0, stage + 1), phase ^ last.to(gl.int32)


@gluon.jit
def _column(n_tile, side, lane, N, WIDTH: gl.constexpr, GATED: gl.constexpr):
    """The columns of one consumer's WIDTH. Gated, they are WIDTH / 2 of gate and the matching ones of up."""
    if GATED:
        column = (2 * n_tile + side) * (WIDTH // 2) + lane % (WIDTH // 2) + lane // (WIDTH // 2) * (N // 2)
    else:
        column = (2 * n_tile + side) * WIDTH + lane
    return column


@gluon.jit
def _sources(order, first, count, top_k, BLOCK_M: gl.constexpr, layout: gl.constexpr):
    lane = gl.arange(0, BLOCK_M, layout)
    row = first + gl.minimum(lane, count - 1)
    if order is not None:
        row = gl.load(order + row) // top_k
    return row.to(gl.int64), lane < count


@gluon.jit
def _load_lora(adapter, b, low, slot, expert, first, count, n_tile, N, rank, GATED: gl.constexpr):
    bs, lows = adapter
    BLOCK_R: gl.constexpr = bs.shape[1]
    WIDTH: gl.constexpr = bs.shape[2]
    wide: gl.constexpr = _by_rows(WIDTH, 16)
    r = gl.arange(0, BLOCK_R, gl.SliceLayout(1, wide))[:, None]
    for side in gl.static_range(2):
        n = _column(n_tile, side, gl.arange(0, WIDTH, gl.SliceLayout(0, wide)), N, WIDTH, GATED)
        n = gl.max_contiguous(gl.multiple_of(n, 8), 8)[None, :]
        at = b + expert.to(gl.int64) * rank * N + r * N + n
        _copy(bs.index(2 * slot + side), at, r < rank)
    narrow: gl.constexpr = _by_rows(BLOCK_R, 16)
    row, real = _sources(None, first, count, 1, lows.shape[1], gl.SliceLayout(1, narrow))
    r = gl.arange(0, BLOCK_R, gl.SliceLayout(0, narrow))[None, :]
    _copy(lows.index(slot), low + row[:, None] * rank + r, real[:, None] & (r < rank))


@gluon.jit
def _produce(
    ring, scales, adapter, weight, x, x_scales, scale, b, low, order, offsets, taken, rows, experts, top_k, N, K, rank,
    WIDTH: gl.constexpr, BLOCK_E: gl.constexpr, GATED: gl.constexpr, TRANSPOSED: gl.constexpr,
):  # fmt: skip
    """The first stage of a tile also carries its place. A tile of no rows ends the consumers."""
    ws, xs, places, full, empty = ring
    STAGES: gl.constexpr = xs.shape[0]
    BLOCK_M: gl.constexpr = xs.shape[1]
    BLOCK_K: gl.constexpr = xs.shape[2]
    x_layout: gl.constexpr = _by_rows(BLOCK_K, xs.dtype.primitive_bitwidth)
    n_tiles = N // (2 * WIDTH)
    tiles = gl.cdiv(rows, BLOCK_M) * n_tiles
    if offsets is not None:
        lane = gl.arange(0, BLOCK_E, gl.BlockedLayout([BLOCK_E // 32], [32], [4], [0]))
        firsts = gl.load(offsets + lane, lane < experts, other=0)
        counts = gl.load(offsets + lane + 1, lane < experts, other=0) - firsts
        own = gl.cdiv(counts, BLOCK_M) * n_tiles
        ends, tiles = gl.associative_scan(own, 0, _add), gl.sum(own, 0)

    tile, stage, phase, slot = gl.program_id(0), gl.to_tensor(0), gl.to_tensor(1), gl.to_tensor(0)
    while tile < tiles:
        expert, first, count, within = tile * 0, tile * 0, rows, tile
        if offsets is not None:
            expert = gl.sum((ends <= tile).to(gl.int32), 0)
            first, count = gl.sum(gl.where(lane == expert, firsts, 0), 0), gl.sum(gl.where(lane == expert, counts, 0), 0)
            within -= gl.sum(gl.where(lane < expert, own, 0), 0)
        # Tiles that run together cover GROUP_M row tiles, so that both operands are found in L2.
        group = within // (GROUP_M * n_tiles) * GROUP_M
        height = gl.minimum(gl.cdiv(count, BLOCK_M) - group, GROUP_M)
        within %= GROUP_M * n_tiles
        skipped, n_tile = (group + within % height) * BLOCK_M, within // height
        first, count = first + skipped, gl.minimum(count - skipped, BLOCK_M)
        source, real = _sources(order, first, count, top_k, BLOCK_M, gl.SliceLayout(1, x_layout))
        x_at = x + source[:, None] * K + gl.arange(0, BLOCK_K, gl.SliceLayout(0, x_layout))[None, :]
        if x_scales is not None:
            source, _ = _sources(order, first, count, top_k, BLOCK_M, LINE)
            x_scales_at = x_scales + source * (K // 128)

        for start in range(0, K, BLOCK_K):
            mbarrier.wait(empty.index(stage), phase)
            if start == 0:
                part = gl.arange(0, 4, LINE)
                places.index(stage).store(gl.where(part == 0, count, gl.where(part == 1, first, n_tile)))
            mbarrier.expect(full.index(stage), 2 * weight.block_type.nbytes)
            for side in gl.static_range(2):
                piece, target = 2 * n_tile + side, ws.index(2 * stage + side)
                if TRANSPOSED:
                    corner = [expert, start, piece * ws.shape[2]]
                else:
                    corner = [expert * weight.block_shape[0], piece * weight.block_shape[1], start]
                _copy_box(weight, corner, full.index(stage), target.reshape(weight.block_shape))
            _copy(xs.index(stage), x_at + start, real[:, None])
            if scale is not None:
                for side in gl.static_range(2):
                    block = _column(n_tile, side, gl.arange(0, scales[0].shape[1], LINE), N, WIDTH, GATED) // 128
                    at = start // 128 * (N // 128) + block if TRANSPOSED else block * (K // 128) + start // 128
                    at += expert * (N // 128) * (K // 128)
                    _copy(scales[0].index(2 * stage + side), scale + at)
            if x_scales is not None:
                _copy(scales[1].index(stage), x_scales_at + start // 128)
            if b is not None:  # noqa: SIM102
                if start + BLOCK_K == K:
                    _instruction("griddepcontrol.wait;")
                    _load_lora(adapter, b, low, slot, expert, first, count, n_tile, N, rank, GATED)
                    slot = (slot + 1) % adapter[1].shape[0]
            async_copy.mbarrier_arrive(full.index(stage), increment_count=False)
            stage, phase = _advance(stage, phase, STAGES)

        if taken is None:
            tile += gl.num_programs(0)
        else:
            # Tiles differ in cost, so each goes to the first program that is free. The last one rewinds the count.
            number = gl.atomic_add(taken, 1, sem="relaxed")
            gl.store(taken, 0, number == tiles - 1)
            tile = gl.num_programs(0) + number

    mbarrier.wait(empty.index(stage), phase)
    places.index(stage).store(gl.zeros([4], gl.int32, LINE))
    mbarrier.arrive(full.index(stage))
    async_copy.mbarrier_arrive(full.index(stage), increment_count=False)
    async_copy.commit_group()
    async_copy.wait_group(0)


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
def _silu(gate):
    """Without the care for subnormals, which would take most of the instructions."""
    return gate * gl.inline_asm_elementwise(
        "{ .reg .f32 t; ex2.approx.ftz.f32 t, $1; add.f32 t, t, 1.0; rcp.approx.ftz.f32 $0, t; }", "=f,f",
        [gate * -1.4426950408889634], gl.float32, is_pure=True, pack=1,
    )  # fmt: skip


@gluon.jit
def _store(result, pre, out, first, count, piece, N, GATED: gl.constexpr, INTERLEAVED: gl.constexpr):
    """[rows, columns], a few rows at a time: they pass through shared memory, which the ring has all but filled."""
    ROWS: gl.constexpr = result.shape[0]
    ALL: gl.constexpr = result.shape[1]
    WIDTH: gl.constexpr = ALL // 2 if GATED else ALL
    if ROWS > STORED_ROWS:
        upper, lower = gl.split(result.reshape(2, ROWS // 2, ALL).permute(1, 2, 0))
        _store(upper, pre, out, first, count, piece, N, GATED, INTERLEAVED)
        _store(lower, pre, out, first + ROWS // 2, count - ROWS // 2, piece, N, GATED, INTERLEAVED)
    else:
        layout: gl.constexpr = _by_rows(WIDTH, 16)
        staged = gl.allocate_shared_memory(gl.bfloat16, [ROWS, ALL], _swizzled(ALL // 2, 16), result)
        lane = gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None]
        n = piece * WIDTH + gl.arange(0, WIDTH, gl.SliceLayout(0, layout))[None, :]
        row, real = (first + lane).to(gl.int64), lane < count
        if GATED:
            half = gl.multiple_of(N // 2, 16)
            gate, up = staged.slice(0, WIDTH, 1).load(layout), staged.slice(WIDTH, WIDTH, 1).load(layout)
            if pre is not None:
                gl.store(pre + row * N + n, gate, real)
                gl.store(pre + row * N + half + n, up, real)
            gl.store(out + row * half + n, (_silu(gate.to(gl.float32)) * up.to(gl.float32)).to(gl.bfloat16), real)
        elif INTERLEAVED:
            halves: gl.constexpr = _by_rows(ALL // 2, 32)
            both = gl.join(staged.slice(0, ALL // 2, 1).load(halves), staged.slice(ALL // 2, ALL // 2, 1).load(halves))
            gl.store(out + row * N + n, gl.convert_layout(both.reshape(ROWS, ALL), layout, assert_trivial=True), real)
        else:
            gl.store(out + row * N + n, staged.load(layout), real)


@gluon.jit
def _multiply(
    ring, scales, adapter, pre, out, N, K, side, stage, phase, slot, first, count, n_tile,
    ROWS: gl.constexpr, WIDTH: gl.constexpr, GATED: gl.constexpr, TRANSPOSED: gl.constexpr,
):  # fmt: skip
    """One consumer's half of a tile of at most ROWS rows. Returns the ring's next stage and phase."""
    ws, xs, _, full, empty = ring
    ROUNDED: gl.constexpr = xs.dtype.primitive_bitwidth == 8
    INTERLEAVED: gl.constexpr = TRANSPOSED and len(scales) > 0
    mma: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, ROWS, 32 if ROUNDED else 16])
    total = gl.zeros([WIDTH, ROWS], gl.float32, mma)
    for start in range(0, K, xs.shape[2]):
        mbarrier.wait(full.index(stage), phase)
        w, x = ws.index(2 * stage + side), xs.index(stage).slice(0, ROWS).permute((1, 0))
        if ROUNDED:
            part = hopper.warpgroup_mma(w, x, gl.zeros_like(total), use_acc=False, is_async=True)
            by_column = scales[0].index(2 * stage + side).load(gl.SliceLayout(1, mma))
            by_row = scales[1].index(stage).slice(0, ROWS).load(gl.SliceLayout(0, mma))
            part = hopper.warpgroup_mma_wait(0, [part])
        elif len(scales) > 0:
            total = hopper.warpgroup_mma(_decoded(w, scales[0].index(2 * stage + side), mma, TRANSPOSED), x, total)
        else:
            total = hopper.warpgroup_mma(w.permute((1, 0)) if TRANSPOSED else w, x, total)
        _meet()
        # The adapter's tiles came with the last stage, which is held until they are used.
        mbarrier.arrive(empty.index(stage), pred=start + xs.shape[2] * len(adapter) // 2 < K)
        if ROUNDED:
            total += part * by_row[None, :] * by_column[:, None]
        stage, phase = _advance(stage, phase, xs.shape[0])

    if len(adapter) > 0:
        wide: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, ROWS, 16])
        b, low = adapter[0].index(2 * slot + side).permute((1, 0)), adapter[1].index(slot).slice(0, ROWS)
        if INTERLEAVED:
            lanes: gl.constexpr = gl.DotOperandLayout(0, wide, 2)
            b = b.load(lanes).reshape(WIDTH // 2, 2, low.shape[1]).permute(1, 0, 2).reshape(WIDTH, low.shape[1])
            b = gl.convert_layout(b, lanes)
        total = hopper.warpgroup_mma(b, low.permute((1, 0)), gl.convert_layout(total, wide, assert_trivial=True))
        _meet()
        mbarrier.arrive(empty.index(gl.where(stage == 0, xs.shape[0], stage) - 1))
    _store(total.to(gl.bfloat16).permute(1, 0), pre, out, first, count, 2 * n_tile + side, N, GATED, INTERLEAVED)
    return stage, phase


@gluon.jit
def _narrowest(
    ring, scales, adapter, pre, out, N, K, side, stage, phase, slot, first, count, n_tile,
    ROWS: gl.constexpr, LEAST: gl.constexpr, WIDTH: gl.constexpr, GATED: gl.constexpr, TRANSPOSED: gl.constexpr,
):  # fmt: skip
    if ROWS > LEAST and count <= ROWS // 2:
        stage, phase = _narrowest(
            ring, scales, adapter, pre, out, N, K, side, stage, phase, slot, first, count, n_tile, ROWS // 2, LEAST,
            WIDTH, GATED, TRANSPOSED,
        )  # fmt: skip
    else:
        stage, phase = _multiply(
            ring, scales, adapter, pre, out, N, K, side, stage, phase, slot, first, count, n_tile, ROWS, WIDTH, GATED,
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
def _consume(
    ring, scales, adapter, pre, out, N, K,
    SIDE: gl.constexpr, LEAST: gl.constexpr, WIDTH: gl.constexpr, GATED: gl.constexpr, TRANSPOSED: gl.constexpr,
):  # fmt: skip
    stage, phase, slot = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    first, count, n_tile = _place(ring, stage, phase)
    while count > 0:
        stage, phase = _narrowest(
            ring, scales, adapter, pre, out, N, K, SIDE, stage, phase, slot, first, count, n_tile, ring[1].shape[1],
            LEAST, WIDTH, GATED, TRANSPOSED,
        )  # fmt: skip
        if len(adapter) > 0:
            slot = (slot + 1) % adapter[1].shape[0]
        first, count, n_tile = _place(ring, stage, phase)


@gluon.jit(do_not_specialize=["rows", "top_k"])
def _stream(
    weight, x, x_scales, scale, b, low, pre, out, order, offsets, taken, rows, experts, top_k, N, K,
    RANK: gl.constexpr, BLOCK_M: gl.constexpr, LEAST_M: gl.constexpr, WIDTH: gl.constexpr, BLOCK_K: gl.constexpr,
    BLOCK_R: gl.constexpr, BLOCK_E: gl.constexpr, STAGES: gl.constexpr, SLOTS: gl.constexpr, GATED: gl.constexpr,
    TRANSPOSED: gl.constexpr, REGISTERS: gl.constexpr, PRODUCER_REGISTERS: gl.constexpr,
):  # fmt: skip
    """With an adapter, this starts beside the kernel that writes `low`, and waits for it only before reading that."""
    HIGH: gl.constexpr = weight.block_shape[0] * weight.block_shape[1]
    LONG: gl.constexpr = weight.block_shape[2]
    dtype: gl.constexpr = x.dtype.element_ty
    ws = gl.allocate_shared_memory(weight.dtype, [2 * STAGES, HIGH, LONG], _swizzled(LONG, weight.dtype.primitive_bitwidth))
    xs = gl.allocate_shared_memory(dtype, [STAGES, BLOCK_M, BLOCK_K], _swizzled(BLOCK_K, dtype.primitive_bitwidth))
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    ring = ws, xs, gl.allocate_shared_memory(gl.int32, [STAGES, 4], PLAIN), full, empty
    scales, adapter = (), ()
    if scale is not None:
        scales = (gl.allocate_shared_memory(gl.float32, [2 * STAGES, LONG if TRANSPOSED else WIDTH], PLAIN),)
    if x_scales is not None:
        scales = scales[0], gl.allocate_shared_memory(gl.float32, [STAGES, BLOCK_M], PLAIN)
    if b is not None:
        adapter = (
            gl.allocate_shared_memory(gl.bfloat16, [2 * SLOTS, BLOCK_R, WIDTH], _swizzled(WIDTH, 16)),
            gl.allocate_shared_memory(gl.bfloat16, [SLOTS, BLOCK_M, BLOCK_R], _swizzled(BLOCK_R, 16)),
        )
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), 129)  # The weights' bytes are announced once, and each producer thread copies.
        mbarrier.init(empty.index(stage), 2)
    hopper.fence_async_shared()
    if b is None:
        _instruction("griddepcontrol.wait;")
    _instruction("griddepcontrol.launch_dependents;")
    gl.warp_specialize(
        [
            (_consume, (ring, scales, adapter, pre, out, N, K, gl.constexpr(0), LEAST_M, WIDTH, GATED, TRANSPOSED)),
            (_consume, (ring, scales, adapter, pre, out, N, K, gl.constexpr(1), LEAST_M, WIDTH, GATED, TRANSPOSED)),
            (_produce, (
                ring, scales, adapter, weight, x, x_scales, scale, b, low, order, offsets, taken, rows, experts, top_k,
                N, K, RANK, WIDTH, BLOCK_E, GATED, TRANSPOSED,
            )),
        ],
        [4, 4], [REGISTERS, PRODUCER_REGISTERS],
    )  # fmt: skip


@cache
def _box_layout(columns: int, bits: int) -> gl.NVMMASharedLayout:
    return _swizzled(columns, bits, 3)


def stream(
    x: Tensor, x_scales: Tensor | None, weight: Weight, b: Tensor | None, low: Tensor | None, pre: Tensor | None,
    out: Tensor, pairs: Pairs | None, tile: Tile, chip: Chip, gather: bool, transposed: bool,
) -> None:  # fmt: skip
    """Fill `out`, and `pre` if it is given. With `x_scales`, `x` holds FP8 codes."""
    data, rows, depth, half = weight.data, len(out), x.shape[1], tile.n // 2
    experts, high, long = data.shape
    width = long if transposed else high
    if weight.format == "fp8":
        data = data.view(torch.int16 if transposed else torch.float8_e4m3fn)
    parts, long = width // out.shape[1], data.shape[2]
    box = [1, tile.k, half * long // width] if transposed else [parts, half // parts, tile.k]
    boxes = TensorDescriptor(
        data, [experts * parts, high // parts, long], [high // parts * long, long, 1], box,
        _box_layout(box[2], 8 * data.itemsize),
    )  # fmt: skip
    rank = 0 if b is None else b.shape[1]
    block_r = rank and max(16, 1 << (rank - 1).bit_length())
    stages, slots = ring_stages(tile, depth, weight.data.itemsize, x.itemsize, block_r, chip)
    most = (-(-rows // tile.m) if pairs is None else min(rows, rows // tile.m + experts)) * (width // tile.n)
    # A small tile leaves registers to the kernel that runs beside it.
    registers, consumer, producer = (112, 128, 80) if tile.m * tile.n <= 32 * 128 else (168, 208, 88)
    _stream[(min(most, chip.processors),)](
        boxes, x, x_scales, weight.scale, b, low, pre, out, pairs.order if pairs and gather else None,
        pairs and pairs.offsets, pairs and pairs.taken, rows, experts, pairs.top_k if pairs else 1, width, depth,
        rank, tile.m, max(16, tile.m // 4) if pairs else tile.m, half, tile.k, block_r,
        max(128, 1 << (experts - 1).bit_length()), stages, slots, parts == 2, transposed, consumer, producer,
        maxnreg=registers, launch_pdl=True,
    )  # fmt: skip
