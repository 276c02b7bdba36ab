"""The streaming matmul's producer: it picks the tiles, and copies their operands into the ring."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from .ring_gluon import advance, by_rows, instruction

GROUP_M = gl.constexpr(8)
LINE = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
# Renamed after Triton 3.6.
_copy = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
_copy_box = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared


@gluon.jit
def _add(left, right):
    return left + right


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
    wide: gl.constexpr = by_rows(WIDTH, 16)
    r = gl.arange(0, BLOCK_R, gl.SliceLayout(1, wide))[:, None]
    for side in gl.static_range(2):
        n = _column(n_tile, side, gl.arange(0, WIDTH, gl.SliceLayout(0, wide)), N, WIDTH, GATED)
        n = gl.max_contiguous(gl.multiple_of(n, 8), 8)[None, :]
        at = b + expert.to(gl.int64) * rank * N + r * N + n
        _copy(bs.index(2 * slot + side), at, r < rank)
    narrow: gl.constexpr = by_rows(BLOCK_R, 16)
    row, real = _sources(None, first, count, 1, lows.shape[1], gl.SliceLayout(1, narrow))
    r = gl.arange(0, BLOCK_R, gl.SliceLayout(0, narrow))[None, :]
    _copy(lows.index(slot), low + row[:, None] * rank + r, real[:, None] & (r < rank))


@gluon.jit
def produce(
    ring, scales, adapter, weight, x, x_scales, scale, b, low, order, offsets, taken, rows, experts, top_k, N, K, rank,
    WIDTH: gl.constexpr, BLOCK_E: gl.constexpr, GATED: gl.constexpr, TRANSPOSED: gl.constexpr,
):  # fmt: skip
    """The first stage of a tile also carries its place. A tile of no rows ends the consumers."""
    ws, xs, places, full, empty = ring
    STAGES: gl.constexpr = xs.shape[0]
    BLOCK_M: gl.constexpr = xs.shape[1]
    BLOCK_K: gl.constexpr = xs.shape[2]
    x_layout: gl.constexpr = by_rows(BLOCK_K, xs.dtype.primitive_bitwidth)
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
            first, count = (
                gl.sum(gl.where(lane == expert, firsts, 0), 0),
                gl.sum(gl.where(lane == expert, counts, 0), 0),
            )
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
                    instruction("griddepcontrol.wait;")
                    _load_lora(adapter, b, low, slot, expert, first, count, n_tile, N, rank, GATED)
                    slot = (slot + 1) % adapter[1].shape[0]
            async_copy.mbarrier_arrive(full.index(stage), increment_count=False)
            stage, phase = advance(stage, phase, STAGES)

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
