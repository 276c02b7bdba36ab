"""The kernel of decode: one query of each sequence attends over the paged KV cache.

Programs split a sequence's keys and leave their states to `merge.py` (flash-decoding). With cascade attention, other
programs of the same launch read a shared prefix once for a group of sequences.
"""

import triton
import triton.language as tl

from ..launch import gdc_launch_dependents, gdc_wait
from ..prefetch import CACHE_LINE_BYTES, prefetch_lines
from . import kv_cache, softmax
from .kv_store import BLOCK_SIZE, layer_start, store_head
from .paged_tile import load_queries, logits_and_values
from .softmax import hide_outside, softmax_finish, softmax_start, softmax_step
from .splits import divide_keys, fixed_split, num_visible_keys, program_keys, start_of_split

MAX_CASCADE_GROUP = tl.constexpr(kv_cache.MAX_CASCADE_GROUP)
NO_WINDOW = tl.constexpr(softmax.NO_WINDOW)


@triton.jit
def _prefetch_vectors(vectors, DIM: tl.constexpr, BLOCK: tl.constexpr):
    LINE: tl.constexpr = min(BLOCK, 8 * CACHE_LINE_BYTES // vectors.dtype.element_ty.primitive_bitwidth)
    prefetch_lines(vectors[:, None] + tl.minimum(tl.arange(0, BLOCK // LINE) * LINE, DIM - 1)[None, :])


@triton.jit
def _attend(
    query,
    out,
    partial_stats,
    sinks,
    selection,
    seq_lens,
    cache,
    table,
    first_token,
    num_tokens,
    tile,
    kv_head,
    begin,
    end,
    first_split,
    num_splits,
    stride_block,
    stride_query_token,
    stride_query_head,
    scale,
    softcap,
    window,
    max_splits,
    NUM_KV_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    GQA_RATIO: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
    STAGES: tl.constexpr,
    IS_MLA: tl.constexpr,
    NUM_SELECTED: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BATCH_INVARIANT: tl.constexpr,
    DIRECT_TABLE: tl.constexpr,
):
    """Attend with one tile of the heads of `num_tokens` sequences, over the keys from `begin` to `end`."""
    row = tile * BLOCK_M + tl.arange(0, BLOCK_M)
    row_valid = row < num_tokens * GQA_RATIO
    row = tl.minimum(row, num_tokens * GQA_RATIO - 1)
    token = (first_token + row // GQA_RATIO).to(tl.int64)
    head = kv_head * GQA_RATIO + row % GQA_RATIO
    vector = token * NUM_KV_HEADS * GQA_RATIO + head
    first = num_visible_keys(tl.load(seq_lens + token), NUM_SELECTED, GROUP_SIZE) - window
    queries = query + token * stride_query_token + head * stride_query_head
    q, q_latent = load_queries(queries, KEY_DIM, VALUE_DIM, BLOCK_KEY, BLOCK_VALUE, IS_MLA)
    column = tl.arange(0, BLOCK_VALUE)[None, :]
    for split in range(first_split, first_split + num_splits):
        # Not carried from the split before: Triton 3.6 drops a carried value that only bounds an inner loop.
        split_begin = tl.maximum(start_of_split(split), begin) if BATCH_INVARIANT else begin
        split_end = tl.minimum(start_of_split(split + 1), end) if BATCH_INVARIANT else end
        row_max, row_sum, acc = softmax_start(sinks, head, BLOCK_VALUE)
        for start in tl.range(split_begin, split_end, BLOCK_N, num_stages=STAGES):
            logits, v = logits_and_values(
                q,
                q_latent,
                start,
                end,
                selection,
                cache,
                table,
                stride_block,
                kv_head,
                scale,
                softcap,
                NUM_KV_HEADS,
                KEY_DIM,
                VALUE_DIM,
                BLOCK_VALUE,
                IS_MLA,
                GROUP_SIZE,
                BLOCK_N,
                DIRECT_TABLE,
            )
            key_position = start + tl.arange(0, BLOCK_N)[None, :]
            is_at_edge = (start + BLOCK_N > end) | (window < NO_WINDOW)
            logits = hide_outside(logits, -float("inf"), key_position, first[:, None], end - 1, is_at_edge)
            row_max, row_sum, acc = softmax_step(logits, v, row_max, row_sum, acc, BATCH_INVARIANT)
        partial = vector * max_splits + split
        if partial_stats is None:
            acc, _ = softmax_finish(row_max, row_sum, acc)
        else:
            tl.store(partial_stats + 2 * partial, row_max, row_valid)
            tl.store(partial_stats + 2 * partial + 1, row_sum, row_valid)
        tl.store(out + partial[:, None] * VALUE_DIM + column, acc, row_valid[:, None] & (column < VALUE_DIM))


@triton.jit(
    do_not_specialize=[
        "layer_offset",
        "window",
        "num_groups",
        "own_programs",
        "prefix_programs",
        "max_splits",
        "stores_kv",
    ]
)
def _decode_attention_kernel(
    query,
    key,
    value,
    out,
    partial_stats,
    sinks,
    selection,
    cascade_groups,
    prefix_lens,
    stride_query_token,
    stride_query_head,
    stride_key_token,
    stride_key_head,
    stride_value_token,
    stride_value_head,
    scale,
    softcap,
    window,
    num_groups,
    own_programs,
    prefix_programs,
    max_splits,
    stores_kv,
    pool_address,
    block_table,
    seq_lens,
    layer_offset,
    stride_block,
    stride_table,
    NUM_KV_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    CACHE_DTYPE: tl.constexpr,
    GQA_RATIO: tl.constexpr,
    OWN_M: tl.constexpr,
    OWN_STAGES: tl.constexpr,
    PREFIX_M: tl.constexpr,
    PREFIX_STAGES: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
    PREFETCH: tl.constexpr,
    IS_MLA: tl.constexpr,
    NUM_SELECTED: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BATCH_INVARIANT: tl.constexpr,
    DIRECT_TABLE: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Attend over a part of the keys, with an online softmax in base 2. With `stores_kv`, store the new ones first.

    query: [sequences, heads, KEY_DIM], or KEY_DIM + VALUE_DIM wide for MLA. key, value: as in `_store_kv_kernel`.
    out: each split's accumulator [sequences, heads, max_splits, VALUE_DIM]. partial_stats: [.., 2], its maximum and
    sum. If that is None, there is one split, which counts the `sinks` [heads] and writes the result.
    selection: [sequences, NUM_SELECTED] groups of GROUP_SIZE keys, or None.
    Grid: (num_groups * prefix_programs * tiles of PREFIX_M + sequences * own_programs * tiles of OWN_M) * NUM_KV_HEADS.
    A program takes a tile of the query heads of one KV head: a cascade group's over a part of its prefix, or one
    sequence's over a part of its other keys.
    Synchronization: reads the metadata and prefetches PREFETCH keys, and then waits for the previous kernel (PDL). The
    merge may start at once.
    """
    gdc_launch_dependents(USE_PDL)
    PREFIX_TILES: tl.constexpr = (MAX_CASCADE_GROUP * GQA_RATIO + PREFIX_M - 1) // PREFIX_M
    OWN_TILES: tl.constexpr = (GQA_RATIO + OWN_M - 1) // OWN_M
    kv_head = tl.program_id(0) % NUM_KV_HEADS
    index = tl.program_id(0) // NUM_KV_HEADS
    own_index = index - num_groups * prefix_programs * PREFIX_TILES
    tile = own_index % OWN_TILES
    program = own_index // OWN_TILES % own_programs
    seq = own_index // OWN_TILES // own_programs
    num_tokens = 1
    prefix_len = tl.zeros((), tl.int32)
    is_prefix = own_index < 0
    cache = layer_start(pool_address, layer_offset, CACHE_DTYPE)
    if cascade_groups is not None:
        if is_prefix:
            tile = index % PREFIX_TILES
            program = index // PREFIX_TILES % prefix_programs
            group = cascade_groups + 2 * (index // PREFIX_TILES // prefix_programs)
            seq = tl.load(group)
            num_tokens = tl.load(group + 1)
        if is_prefix & (tile * PREFIX_M >= num_tokens * GQA_RATIO):
            return
        prefix_len = tl.load(prefix_lens + seq)
    seq_len = tl.load(seq_lens + seq)
    num_keys = num_visible_keys(seq_len, NUM_SELECTED, GROUP_SIZE)
    prefix_len, prefix_size, own_begin, own_size = divide_keys(
        num_keys, prefix_len, window, own_programs, prefix_programs, BLOCK_N, BATCH_INVARIANT
    )
    if is_prefix:
        begin, end = program_keys(program, 0, prefix_len, prefix_size, BATCH_INVARIANT)
        first_split = program
    else:
        begin, end = program_keys(program, own_begin, num_keys, own_size, BATCH_INVARIANT)
        first_split = tl.cdiv(prefix_len, prefix_size) + program
    # Some program holds the last key of each sequence, so the launch as a whole always waits.
    if begin >= end:
        return
    if is_prefix & (window < NO_WINDOW):
        # Outside the fixed order, a split that all the windows have left still writes its state, which is empty.
        shortest = tl.min(tl.load(seq_lens + seq + tl.minimum(tl.arange(0, MAX_CASCADE_GROUP), num_tokens - 1)))
        begin = tl.maximum(begin, tl.maximum(shortest - window, 0) // BLOCK_N * BLOCK_N)
    num_splits = 1
    if BATCH_INVARIANT:
        first_split = fixed_split(begin)
        num_splits = tl.where(begin < end, fixed_split(end - 1) + 1 - first_split, 0)

    table = block_table + seq * stride_table
    new_block = cache + tl.load(table + (seq_len - 1) // BLOCK_SIZE).to(tl.int64) * stride_block
    if selection is not None:
        selection += seq.to(tl.int64) * NUM_SELECTED
    elif PREFETCH > 0:
        position = tl.minimum(begin + tl.arange(0, PREFETCH), end - 1)
        keys = cache + tl.load(table + position // BLOCK_SIZE).to(tl.int64) * stride_block
        vector = position % BLOCK_SIZE * NUM_KV_HEADS + kv_head
        _prefetch_vectors(keys + vector * KEY_DIM, KEY_DIM, BLOCK_KEY)
        _prefetch_vectors(keys + BLOCK_SIZE * NUM_KV_HEADS * KEY_DIM + vector * VALUE_DIM, VALUE_DIM, BLOCK_VALUE)
    gdc_wait(USE_PDL)
    if (stores_kv != 0) & (end == num_keys):
        key += seq * stride_key_token + kv_head * stride_key_head
        value += seq * stride_value_token + kv_head * stride_value_head
        store_head(
            key, value, new_block, seq_len - 1, kv_head, NUM_KV_HEADS, KEY_DIM, VALUE_DIM, BLOCK_KEY, BLOCK_VALUE
        )
        tl.debug_barrier()  # Other threads read it back.

    # The kernel holds one copy of the loop for each shape of tile.
    for IS_PREFIX in tl.static_range(1 if cascade_groups is None else 2):
        if is_prefix == (IS_PREFIX == 1):
            _attend(
                query,
                out,
                partial_stats,
                sinks,
                selection,
                seq_lens,
                cache,
                table,
                seq,
                num_tokens if IS_PREFIX else 1,
                tile,
                kv_head,
                begin,
                end,
                first_split,
                num_splits,
                stride_block,
                stride_query_token,
                stride_query_head,
                scale,
                softcap,
                window,
                max_splits,
                NUM_KV_HEADS,
                KEY_DIM,
                VALUE_DIM,
                GQA_RATIO,
                PREFIX_M if IS_PREFIX else OWN_M,
                BLOCK_N,
                BLOCK_KEY,
                BLOCK_VALUE,
                PREFIX_STAGES if IS_PREFIX else OWN_STAGES,
                IS_MLA,
                NUM_SELECTED,
                GROUP_SIZE,
                BATCH_INVARIANT,
                DIRECT_TABLE,
            )
