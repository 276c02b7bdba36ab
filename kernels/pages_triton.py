"""Attention over paged keys and values, for prefill and decode. `pages.py` has the layout and the twin."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import gdc_launch_dependents, gdc_wait, gdc_wait_and_launch_dependents, pdl_options
from .operands import DeviceInfo
from .pages import BUNDLE, LayerPages, PagedRows, Pool
from .pages import PAGE as PAGE_TOKENS

PAGE = tl.constexpr(PAGE_TOKENS)
MOST_SPLITS, FEW_ROWS = 16, 64
LOG2_E = tl.constexpr(1.4426950408889634)
DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


@triton.jit
def _place(table, shared, position):
    """The page and the slot within it of a row's `position`."""
    slot = tl.where(position < shared, position, position + tl.cdiv(shared, PAGE) * PAGE - shared)
    return tl.load(table + slot // PAGE).to(tl.int64), slot % PAGE


@triton.jit
def _layer_start(address, offset, STORED: tl.constexpr):
    return tl.multiple_of((tl.load(address) + offset).to(tl.pointer_type(STORED)), 16)


@triton.jit
def _store_vector(source, target, scale_at, WIDTH: tl.constexpr, BLOCK: tl.constexpr, FP8: tl.constexpr):
    column = tl.arange(0, BLOCK)
    vector = tl.load(source + column, column < WIDTH, other=0.0)
    if FP8:
        size = tl.maximum(tl.max(tl.abs(vector.to(tl.float32))), 1e-30) / 448.0
        tl.store(scale_at, size)
        vector = (vector / size).to(tl.float8e4nv)
    tl.store(target + column, vector, column < WIDTH)


@triton.jit(do_not_specialize=["offset"])
def _store(
    key, value, address, table, shared, lengths, starts, offset, page_bytes, table_width,
    key_token, key_head, value_token, value_head,
    HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, BLOCK: tl.constexpr, STORED: tl.constexpr,
    USE_PDL: tl.constexpr,
):  # fmt: skip
    """One program stores one head of one new token."""
    gdc_wait_and_launch_dependents(USE_PDL)
    row, head = tl.program_id(1), tl.program_id(2)
    token, end = tl.load(starts + row).to(tl.int64) + tl.program_id(0), tl.load(starts + row + 1)
    if token >= end:
        return
    page, slot = _place(table + row * table_width, tl.load(shared + row), tl.load(lengths + row) - (end - token))
    SIZE: tl.constexpr = STORED.primitive_bitwidth // 8
    vector = slot * HEADS + head
    keys = _layer_start(address, offset, STORED) + page * (page_bytes // SIZE)
    values = keys + PAGE * HEADS * KEY
    scales = (values + PAGE * HEADS * VALUE).to(tl.pointer_type(tl.float32)) + vector
    _store_vector(key + token * key_token + head * key_head, keys + vector * KEY, scales, KEY, BLOCK, SIZE == 1)
    value += token * value_token + head * value_head
    _store_vector(value, values + vector * VALUE, scales + PAGE * HEADS, VALUE, BLOCK, SIZE == 1)


@triton.jit
def _shared_split(shared, splits):
    """The shared tokens that one program reads. With fewer than 128, its result would be as large as they are."""
    return tl.maximum(tl.cdiv(shared, 64 * splits) * 64, 128)


@triton.jit(do_not_specialize=["offset", "window", "splits", "slots"])
def _attend(
    query, out, split_totals, sinks, bundles, bundled, address, table, shared, lengths, starts, offset, page_items,
    table_width, query_token, query_head, scale, window, splits, slots,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, STORED: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_KEY: tl.constexpr, BLOCK_VALUE: tl.constexpr,
    LATENT: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """One program takes BLOCK_M (token, query head) pairs of one key head of one row, over one split of its keys.

    With `split_totals`, `out` is [tokens, heads, slots, VALUE] and each split leaves its log2-sum-exp there.
    With `bundles`, it takes a run of rows over their shared keys, and fills the last slots. That launch
    follows the one for the rows' other keys, and runs beside it.
    """
    dtype: tl.constexpr = query.dtype.element_ty
    FP8: tl.constexpr = STORED.primitive_bitwidth == 8
    block, split = tl.program_id(0) // splits, tl.program_id(0) % splits
    head, row = tl.program_id(1), tl.program_id(2)
    EARLY: tl.constexpr = USE_PDL and bundles is not None
    gdc_wait(USE_PDL and not EARLY)
    gdc_launch_dependents(USE_PDL)
    if bundles is None:
        first = tl.load(starts + row)
        new = tl.load(starts + row + 1) - first
    else:
        first, new = tl.load(bundles + 2 * row), tl.load(bundles + 2 * row + 1)
        row = first
    # Whatever follows takes this launch's end for the end of the one before, so one program always waits.
    if tl.program_id(0) + head + tl.program_id(2) + new == 0:
        gdc_wait(EARLY)
    if block * BLOCK_M >= new * GROUP:
        return
    pair = block * BLOCK_M + tl.arange(0, BLOCK_M)
    valid = pair < new * GROUP
    pair = tl.minimum(pair, new * GROUP - 1)
    token, own_head = (first + pair // GROUP).to(tl.int64), head * GROUP + pair % GROUP
    position = tl.load(lengths + row) - new + pair // GROUP
    if bundles is not None:
        position = pair * 0 + tl.load(bundled + row) - 1
    key_column, value_column = tl.arange(0, BLOCK_KEY), tl.arange(0, BLOCK_VALUE)
    queries = query + (token * query_token + own_head * query_head)[:, None]
    q = tl.load(queries + key_column[None, :], (key_column < KEY)[None, :], other=0.0)
    if LATENT:
        latent_q = tl.load(queries + KEY + value_column[None, :], (value_column < VALUE)[None, :], other=0.0)

    begin, end = tl.maximum(tl.min(position) - window + 1, 0) // BLOCK_N * BLOCK_N, tl.max(position) + 1
    if bundles is not None:
        share = _shared_split(end, splits)
    else:
        if bundled is not None:
            begin = tl.load(bundled + row)
        share = tl.cdiv(tl.cdiv(end - begin, BLOCK_N), splits) * BLOCK_N
    begin += split * share
    end = tl.minimum(end, begin + share)
    if bundles is not None:
        if begin >= end:
            return
        split += slots - splits
    peak, total = tl.full((BLOCK_M,), -1e30, tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    if sinks is not None:
        peak = tl.where(split == 0, tl.load(sinks + own_head).to(tl.float32) * LOG2_E, peak)
        total += (split == 0).to(tl.float32)
    mixed = tl.zeros((BLOCK_M, BLOCK_VALUE), tl.float32)
    pool, shared_count = _layer_start(address, offset, STORED), tl.load(shared + row)
    for start in range(begin, end, BLOCK_N):
        past = start + tl.arange(0, BLOCK_N)
        # Past the end, read the last token again: unwritten slots may hold NaN.
        page, slot = _place(table + row * table_width, shared_count, tl.minimum(past, end - 1))
        base, vector = page * page_items, slot * HEADS + head
        keys = pool + (base + vector * KEY)[None, :] + key_column[:, None]
        k = tl.load(keys, (key_column < KEY)[:, None], other=0.0)
        scores = tl.dot(q, k.to(dtype), input_precision="ieee") * (scale * LOG2_E)
        if FP8:
            scales = (pool + base + PAGE * HEADS * (KEY + VALUE)).to(tl.pointer_type(tl.float32)) + vector
            scores *= tl.load(scales)[None, :]
        values = pool + (base + PAGE * HEADS * KEY + vector * VALUE)[:, None] + value_column[None, :]
        v = tl.load(values, (value_column < VALUE)[None, :], other=0.0)
        if FP8:
            v = v.to(tl.float32) * tl.load(scales + PAGE * HEADS)[:, None]
        if LATENT:
            scores += tl.dot(latent_q, tl.trans(v.to(dtype)), input_precision="ieee") * (scale * LOG2_E)
        distance = position[:, None] - past[None, :]
        scores = tl.where((distance >= 0) & (distance < window), scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shares, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total, peak = total * decay + tl.sum(shares, 1), new_peak
        mixed = tl.dot(shares.to(dtype), v.to(dtype), mixed * decay[:, None], input_precision="ieee")

    gdc_wait(EARLY)
    at, total = (token * HEADS * GROUP + own_head) * slots + split, tl.maximum(total, 1e-30)
    mask = valid[:, None] & (value_column < VALUE)[None, :]
    tl.store(out + at[:, None] * VALUE + value_column[None, :], mixed / total[:, None], mask)
    if split_totals is not None:
        tl.store(split_totals + at, peak + tl.log2(total), valid)


@triton.jit(do_not_specialize=["splits", "slots"])
def _merge(
    parts, split_totals, bundled, out, splits, slots,
    HEADS: tl.constexpr, VALUE: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
):  # fmt: skip
    """One program weighs the splits of BLOCK_H heads of one token."""
    gdc_wait_and_launch_dependents(USE_PDL)
    first = tl.program_id(0).to(tl.int64) * BLOCK_H
    vector, split = first + tl.arange(0, BLOCK_H)[:, None, None], tl.arange(0, BLOCK_S)[None, :, None]
    column = tl.arange(0, BLOCK)[None, None, :]
    if bundled is not None:
        shared = tl.load(bundled + first // HEADS)
        splits += tl.cdiv(shared, _shared_split(shared, slots - splits))
    peak, total = tl.full((BLOCK_H, 1, 1), -1e30, tl.float32), tl.zeros((BLOCK_H, 1, 1), tl.float32)
    mixed = tl.zeros((BLOCK_H, 1, BLOCK), tl.float32)
    for start in range(0, splits, BLOCK_S):
        at, taken = vector * slots + start + split, start + split < splits
        values = tl.load(parts + at * VALUE + column, taken & (column < VALUE), other=0.0)
        totals = tl.load(split_totals + at, taken, other=-float("inf"))
        new_peak = tl.maximum(peak, tl.max(totals, 1, keep_dims=True))
        shares, decay = tl.exp2(totals - new_peak), tl.exp2(peak - new_peak)
        peak, total = new_peak, total * decay + tl.sum(shares, 1, keep_dims=True)
        mixed = mixed * decay + tl.sum(values * shares, 1, keep_dims=True)
    tl.store(out + vector * VALUE + column, mixed / total, column < VALUE)


def paged_attention(
    query: Tensor, key: Tensor, value: Tensor, pool: Pool, layer: LayerPages, rows: PagedRows,
    scale: float, window: int | None = None, sinks: Tensor | None = None, *, device_info: DeviceInfo,
) -> Tensor:  # fmt: skip
    """Store the new keys and values, and attend causally. Inputs and result are [tokens, heads, width]."""
    query, key, value = (t if t.stride(2) == 1 else t.contiguous() for t in (query, key, value))
    (tokens, query_heads, _), count = query.shape, len(rows.lengths)
    group = query_heads // layer.heads
    block_key, block_value = (max(16, triton.next_power_of_2(w)) for w in (layer.key_width, layer.value_width))
    where = pool.address, rows.table, rows.shared, rows.lengths, rows.starts, layer.offset
    stored = tl.float8e4nv if layer.dtype.itemsize == 1 else DTYPES[layer.dtype]
    shape = {"HEADS": layer.heads, "KEY": layer.key_width, "VALUE": layer.value_width, "STORED": stored}
    overlap = pdl_options(device_info.hopper)
    _store[rows.most_new, count, layer.heads](
        key, value, *where, pool.page_bytes, rows.table.stride(0), *key.stride()[:2], *value.stride()[:2],
        **shape, BLOCK=max(block_key, block_value), num_warps=1, **overlap,
    )  # fmt: skip

    decoding, token_bytes = rows.most_new == 1, (block_key + block_value) * query.itemsize
    tallest, block_n = 16 if token_bytes > 1024 else 64, 64
    while block_n > 16 and (3 * block_n + tallest) * token_bytes > device_info.shared_memory:
        block_n //= 2
    # Programs split the keys: few rows could not fill the chip, and more would leave its last wave half empty.
    own_programs, shared_programs = (1024, 64) if count > FEW_ROWS else (256, 128)
    splits = min(MOST_SPLITS, triton.cdiv(own_programs, count * layer.heads)) if decoding else 1
    # Nothing is gained where one row's heads fill a program, and a window soon leaves the prompt behind.
    bundles = rows.bundles if 2 * group <= tallest and not window else None
    shared_splits = (
        0 if bundles is None else min(MOST_SPLITS, triton.cdiv(shared_programs * BUNDLE, count * layer.heads))
    )
    bundled, slots = None if bundles is None else rows.bundled, splits + shared_splits
    out = query.new_empty(tokens, query_heads, layer.value_width)
    parts, split_totals = out, None
    if slots > 1:
        parts = query.new_empty(tokens, query_heads, slots, layer.value_width, dtype=torch.float32)
        split_totals = query.new_empty(tokens, query_heads, slots, dtype=torch.float32)

    def attend(runs: Tensor | None, items: int, most_new: int, block_m: int, ways: int, stages: int = 3) -> None:
        _attend[triton.cdiv(most_new * group, block_m) * ways, layer.heads, items](
            query, parts, split_totals, sinks if runs is None else None, runs, bundled, *where,
            pool.page_bytes // layer.dtype.itemsize, rows.table.stride(0), *query.stride()[:2], scale, window or 2**30,
            ways, slots, **shape, GROUP=group, BLOCK_M=block_m, BLOCK_N=block_n, BLOCK_KEY=block_key,
            BLOCK_VALUE=block_value, LATENT=layer.latent, num_stages=stages, **overlap,
        )  # fmt: skip

    # Reading the page table takes stages too: only five keep a second block of keys in flight.
    deep = decoding and device_info.hopper and token_bytes <= 512 and layer.dtype.itemsize == 2
    attend(None, count, rows.most_new, 16 if decoding else tallest, splits, 5 if deep else 3)
    if bundles is not None:
        block_m = min(tallest, max(16, triton.next_power_of_2(BUNDLE * group)))
        attend(bundles, len(bundles), BUNDLE, block_m, shared_splits)
    # The variant for the other batch sizes is only compiled, so that no later step stalls for it.
    for many in (False, True) if slots > 1 else ():
        block_h, block_s = (math.gcd(query_heads, 4), 4) if many else (1, 8)
        _merge.run(
            parts, split_totals, bundled, out, splits, slots, query_heads, layer.value_width, block_h, block_s,
            block_value, num_warps=block_h, **overlap, grid=(tokens * query_heads // block_h,),
            warmup=many != (count > FEW_ROWS),
        )  # fmt: skip
    return out
