"""The kernel of prefill: many queries of each sequence attend over the paged KV cache."""

import triton
import triton.language as tl

from ..launch import gdc_wait_and_launch_dependents
from .kv_store import layer_start
from .paged_tile import load_queries, logits_and_values
from .softmax import hide_outside, softmax_finish, softmax_merge, softmax_restart, softmax_start, softmax_step
from .splits import enters_next_split, num_visible_keys


@triton.jit(do_not_specialize=["layer_offset", "window"])
def _prefill_attention_kernel(
    query,
    out,
    sinks,
    selection,
    cu_seqlens_q,
    stride_query_token,
    stride_query_head,
    scale,
    softcap,
    window,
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
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
    IS_MLA: tl.constexpr,
    NUM_SELECTED: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BATCH_INVARIANT: tl.constexpr,
    DIRECT_TABLE: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Attend causally, with an online softmax in base 2.

    query: [tokens, heads, KEY_DIM], or KEY_DIM + VALUE_DIM wide for MLA. out: [tokens, heads, VALUE_DIM].
    sinks: [heads], or None.
    Grid: (query tiles, NUM_KV_HEADS, sequences). One program takes BLOCK_M (token, query head) pairs of one KV head.
    With `selection` [tokens, NUM_SELECTED], a tile holds one token, whose keys are those of its groups of GROUP_SIZE.
    Synchronization: waits for the KV store (PDL) before it reads anything.
    """
    gdc_wait_and_launch_dependents(USE_PDL)
    tile = tl.program_id(0)
    kv_head = tl.program_id(1)
    seq = tl.program_id(2)
    first_token = tl.load(cu_seqlens_q + seq)
    num_tokens = tl.load(cu_seqlens_q + seq + 1) - first_token
    seq_len = tl.load(seq_lens + seq)
    if selection is not None:
        TILES_PER_TOKEN: tl.constexpr = (GQA_RATIO + BLOCK_M - 1) // BLOCK_M
        num_later = num_tokens - 1 - tile // TILES_PER_TOKEN
        first_token += tile // TILES_PER_TOKEN
        num_tokens = (num_later >= 0).to(tl.int32)
        seq_len = num_visible_keys(seq_len - num_later, NUM_SELECTED, GROUP_SIZE)
        selection += first_token.to(tl.int64) * NUM_SELECTED
        tile %= TILES_PER_TOKEN
    if tile * BLOCK_M >= num_tokens * GQA_RATIO:
        return
    row = tile * BLOCK_M + tl.arange(0, BLOCK_M)
    row_valid = row < num_tokens * GQA_RATIO
    row = tl.minimum(row, num_tokens * GQA_RATIO - 1)
    token = (first_token + row // GQA_RATIO).to(tl.int64)
    head = kv_head * GQA_RATIO + row % GQA_RATIO
    position = (seq_len - num_tokens + row // GQA_RATIO)[:, None]
    first_position = seq_len - num_tokens + tile * BLOCK_M // GQA_RATIO
    last_position = tl.minimum(seq_len - num_tokens + ((tile + 1) * BLOCK_M - 1) // GQA_RATIO, seq_len - 1)
    queries = query + token * stride_query_token + head * stride_query_head
    q, q_latent = load_queries(queries, KEY_DIM, VALUE_DIM, BLOCK_KEY, BLOCK_VALUE, IS_MLA)

    total_max, total_sum, total = softmax_start(sinks, head, BLOCK_VALUE)
    row_max, row_sum, acc = softmax_start(None if BATCH_INVARIANT else sinks, head, BLOCK_VALUE)
    cache = layer_start(pool_address, layer_offset, CACHE_DTYPE)
    table = block_table + seq * stride_table
    begin = tl.maximum(first_position - window + 1, 0) // BLOCK_N * BLOCK_N
    for start in range(begin, last_position + 1, BLOCK_N):
        key_position = start + tl.arange(0, BLOCK_N)
        logits, v = logits_and_values(
            q,
            q_latent,
            start,
            last_position + 1,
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
        is_at_edge = (start + BLOCK_N - 1 > first_position) | (last_position - start >= window)
        logits = hide_outside(logits, -float("inf"), key_position[None, :], position - window + 1, position, is_at_edge)
        if BATCH_INVARIANT and enters_next_split(start, begin):
            total_max, total_sum, total = softmax_merge(total_max, total_sum, total, row_max, row_sum, acc)
            row_max = softmax_restart(row_max)
        row_max, row_sum, acc = softmax_step(logits, v, row_max, row_sum, acc, BATCH_INVARIANT)

    if BATCH_INVARIANT:
        row_max, row_sum, acc = softmax_merge(total_max, total_sum, total, row_max, row_sum, acc)
    output, _ = softmax_finish(row_max, row_sum, acc)
    column = tl.arange(0, BLOCK_VALUE)[None, :]
    vector = token * NUM_KV_HEADS * GQA_RATIO + head
    tl.store(out + vector[:, None] * VALUE_DIM + column, output, row_valid[:, None] & (column < VALUE_DIM))
