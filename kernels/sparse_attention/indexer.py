"""The indexer: pool keys into the paged KV cache, score the groups, and select the best. `operands.py` has the layout.

Scoring and selection do nothing for a query that attends to all its keys anyway.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..attention import kv_cache
from ..attention.kv_cache import AttentionMetadata, KVCachePool
from ..attention.kv_store import DTYPES, layer_start
from ..int_math import cdiv, next_power_of_2
from ..launch import gdc_wait_and_launch_dependents, launch, pdl_options
from ..operands import DeviceInfo
from .operands import IndexCacheSpec, Indexer, PackedGroups

BLOCK_SIZE = tl.constexpr(kv_cache.BLOCK_SIZE)
MAX_SCORES = 2**26  # Queries are scored in chunks of this many scores, so that memory is linear in the length.
SELECT_BLOCK = 1024
MAX_SPLITS = 16


@triton.jit
def _norm_and_rotate(x, paired, weight, cos, sin, column, pair, eps, HEAD_DIM: tl.constexpr):
    """Normalize the rows of `x`, and rotate each column with its `pair`, whose values are `paired`."""
    scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / HEAD_DIM + eps)
    x *= scale * (1 + tl.load(weight + column, column < HEAD_DIM, other=0.0).to(tl.float32))
    paired *= scale * (1 + tl.load(weight + pair, column < HEAD_DIM, other=0.0).to(tl.float32))
    rotated = x * cos.to(tl.float32) + tl.where(column < pair, -paired, paired) * sin.to(tl.float32)
    return tl.where(column == pair, x, rotated)


@triton.jit
def _load_either(new, stored, is_new, mask):
    """Load from this forward's inputs where `is_new`, and elsewhere from the cache."""
    from_cache = tl.load(stored, mask & ~is_new, other=0.0).to(tl.float32)
    return tl.where(is_new, tl.load(new, mask & is_new, other=0.0).to(tl.float32), from_cache)


@triton.jit(do_not_specialize=["layer_offset"])
def _store_keys_kernel(
    raw,
    cos,
    sin,
    query,
    query_weight,
    key_weight,
    pool_address,
    block_table,
    seq_lens,
    cu_seqlens_q,
    layer_offset,
    stride_block,
    stride_table,
    eps,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    CACHE_DTYPE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Write a token's queries and store its raw key. A group's last token also stores the pooled key.

    raw: [tokens, NUM_HEADS + 1, HEAD_DIM]. cos, sin: [tokens, ROTARY_DIM]. query: [tokens, NUM_HEADS, HEAD_DIM].
    Grid: (max_query_len, sequences). One program takes one token. It reads the cache only for the tokens of earlier
    forwards, so programs do not depend on each other.
    Synchronization: waits for the previous kernel (PDL) before it reads anything.
    """
    gdc_wait_and_launch_dependents(USE_PDL)
    seq = tl.program_id(1)
    first_token = tl.load(cu_seqlens_q + seq)
    end = tl.load(cu_seqlens_q + seq + 1)
    token = first_token.to(tl.int64) + tl.program_id(0)
    if token >= end:
        return
    column = tl.arange(0, BLOCK_DIM)[None, :]
    in_head = column < HEAD_DIM
    is_rotary = column < ROTARY_DIM
    pair = tl.where(is_rotary, (column + ROTARY_DIM // 2) % ROTARY_DIM, column)
    token_cos = tl.load(cos + token * ROTARY_DIM + column, is_rotary, other=0.0)
    token_sin = tl.load(sin + token * ROTARY_DIM + column, is_rotary, other=0.0)

    head = tl.arange(0, BLOCK_HEADS)[:, None]
    mask = (head < NUM_HEADS) & in_head
    raw_queries = raw + (token * (NUM_HEADS + 1) + head) * HEAD_DIM
    q = tl.load(raw_queries + column, mask, other=0.0).to(tl.float32)
    q_paired = tl.load(raw_queries + pair, mask, other=0.0).to(tl.float32)
    q = _norm_and_rotate(q, q_paired, query_weight, token_cos, token_sin, column, pair, eps, HEAD_DIM)
    tl.store(query + (token * NUM_HEADS + head) * HEAD_DIM + column, q, mask)

    position = tl.load(seq_lens + seq) - (end - token)
    block = tl.load(block_table + seq * stride_table + position // BLOCK_SIZE).to(tl.int64)
    slot = position % BLOCK_SIZE
    pooled_keys = layer_start(pool_address, layer_offset, CACHE_DTYPE) + block * stride_block
    stored_keys = pooled_keys + BLOCK_SIZE // GROUP_SIZE * HEAD_DIM
    stored_cos = stored_keys + BLOCK_SIZE * HEAD_DIM + slot // GROUP_SIZE * 2 * ROTARY_DIM + column
    stored_sin = stored_cos + ROTARY_DIM
    new_keys = raw + NUM_HEADS * HEAD_DIM
    key = tl.load(new_keys + token * (NUM_HEADS + 1) * HEAD_DIM + column, in_head)
    tl.store(stored_keys + slot * HEAD_DIM + column, key, in_head)
    if slot % GROUP_SIZE == 0:
        tl.store(stored_cos, token_cos, is_rotary)
        tl.store(stored_sin, token_sin, is_rotary)
    if slot % GROUP_SIZE == GROUP_SIZE - 1:
        back = tl.arange(0, GROUP_SIZE)[:, None]
        is_new = token - back >= first_token
        new = new_keys + (token - back) * (NUM_HEADS + 1) * HEAD_DIM
        stored = stored_keys + (slot - back) * HEAD_DIM
        k = tl.sum(_load_either(new + column, stored + column, is_new, in_head), 0, keep_dims=True)
        k_paired = tl.sum(_load_either(new + pair, stored + pair, is_new, in_head), 0, keep_dims=True)
        k = (k / GROUP_SIZE).to(CACHE_DTYPE).to(tl.float32)
        k_paired = (k_paired / GROUP_SIZE).to(CACHE_DTYPE).to(tl.float32)
        group_start = token - (GROUP_SIZE - 1) + tl.zeros_like(column)
        starts_here = group_start >= first_token
        group_cos = _load_either(cos + group_start * ROTARY_DIM + column, stored_cos, starts_here, is_rotary)
        group_sin = _load_either(sin + group_start * ROTARY_DIM + column, stored_sin, starts_here, is_rotary)
        k = _norm_and_rotate(k, k_paired, key_weight, group_cos, group_sin, column, pair, eps, HEAD_DIM)
        tl.store(pooled_keys + slot // GROUP_SIZE * HEAD_DIM + column, k, in_head)


@triton.jit(do_not_specialize=["layer_offset", "chunk_start", "chunk_end"])
def _score_kernel(
    query,
    scores,
    packed_keys,
    first_groups,
    pool_address,
    block_table,
    seq_lens,
    cu_seqlens_q,
    layer_offset,
    stride_block,
    stride_table,
    stride_scores,
    chunk_start,
    chunk_end,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    MAX_GROUPS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Score groups for the tokens `chunk_start` to `chunk_end`: the sum over heads of ReLU(query . pooled key).

    query: [tokens, NUM_HEADS, HEAD_DIM]. scores: fp32 [chunk's tokens, stride_scores]. The keys are `packed_keys`
    [groups, HEAD_DIM] from row `first_groups[sequence]`, or if that is None, in the cache.
    Grid: (query tiles, sequences, splits). One program takes BLOCK_M tokens of one sequence, and every `splits`-th tile
    of BLOCK_N groups. Scores past a token's own groups mean nothing.
    Synchronization: waits for the previous kernel (PDL) before it reads anything.
    """
    gdc_wait_and_launch_dependents(USE_PDL)
    seq = tl.program_id(1)
    seq_end = tl.load(cu_seqlens_q + seq + 1)
    begin = tl.maximum(tl.load(cu_seqlens_q + seq), chunk_start) + tl.program_id(0) * BLOCK_M
    end = tl.minimum(tl.minimum(seq_end, chunk_end), begin + BLOCK_M)
    num_groups = (tl.load(seq_lens + seq) - (seq_end - end)) // GROUP_SIZE
    if (begin >= end) | (num_groups <= MAX_GROUPS):
        return
    token = (begin + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    column = tl.arange(0, BLOCK_DIM)
    queries = query + token * NUM_HEADS * HEAD_DIM + column[None, :]
    query_mask = (token < end) & (column < HEAD_DIM)[None, :]
    for start in range(tl.program_id(2) * BLOCK_N, num_groups, tl.num_programs(2) * BLOCK_N):
        group = start + tl.arange(0, BLOCK_N)
        read_group = tl.minimum(group, num_groups - 1)
        if packed_keys is None:
            position = read_group * GROUP_SIZE
            block = tl.load(block_table + seq * stride_table + position // BLOCK_SIZE).to(tl.int64)
            keys = layer_start(pool_address, layer_offset, query.dtype.element_ty)
            offset = block * stride_block + position % BLOCK_SIZE // GROUP_SIZE * HEAD_DIM
        else:
            keys = packed_keys
            offset = (tl.load(first_groups + seq) + read_group).to(tl.int64) * HEAD_DIM
        k = tl.load(keys + offset[None, :] + column[:, None], (column < HEAD_DIM)[:, None], other=0.0)
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for head in range(NUM_HEADS):
            q = tl.load(queries + head * HEAD_DIM, query_mask, other=0.0)
            logits = tl.dot(q, k, input_precision="ieee")
            total += tl.where(logits > 0, logits, 0.0)  # NaN scores 0 too, so a score's bits order as it does.
        mask = (token < end) & (group < num_groups)[None, :]
        tl.store(scores + (token - chunk_start) * stride_scores + group[None, :], total, mask)


@triton.jit
def _load_bits(scores, group, num_groups):
    """Load scores as integers of the same order. Those past the end are -1, which is below all."""
    bits = tl.load(scores + group, group < num_groups, other=0.0).to(tl.int32, bitcast=True)
    return tl.where(group < num_groups, bits, -1)


@triton.jit
def _count_above(scores, num_groups, bound, BLOCK: tl.constexpr):
    counts = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, num_groups, BLOCK):
        counts += (_load_bits(scores, start + tl.arange(0, BLOCK), num_groups) > bound).to(tl.int32)
    return tl.sum(counts)


@triton.jit(do_not_specialize=["chunk_start", "chunk_end"])
def _select_kernel(
    scores,
    selection,
    seq_lens,
    cu_seqlens_q,
    stride_scores,
    chunk_start,
    chunk_end,
    GROUP_SIZE: tl.constexpr,
    MAX_GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Select each token's groups: find its MAX_GROUPS-th best score bit by bit, and list the groups that reach it.

    scores: as `_score_kernel` wrote them. selection: [tokens, MAX_GROUPS + 1].
    Grid: (queries of a sequence in the chunk, sequences). One program takes one token.
    Synchronization: waits for the scores (PDL) before it reads anything.
    """
    gdc_wait_and_launch_dependents(USE_PDL)
    seq = tl.program_id(1)
    seq_end = tl.load(cu_seqlens_q + seq + 1)
    token = tl.maximum(tl.load(cu_seqlens_q + seq), chunk_start) + tl.program_id(0)
    if token >= tl.minimum(seq_end, chunk_end):
        return
    num_groups = (tl.load(seq_lens + seq) - (seq_end - token) + 1) // GROUP_SIZE
    selected = selection + token.to(tl.int64) * (MAX_GROUPS + 1)
    if num_groups <= MAX_GROUPS:
        for first in range(0, MAX_GROUPS + 1, BLOCK):
            every = first + tl.arange(0, BLOCK)
            tl.store(selected + every, every, every <= MAX_GROUPS)
        return

    row = scores + (token - chunk_start).to(tl.int64) * stride_scores
    threshold = tl.zeros((), tl.int32)
    for bit in range(31):
        candidate = threshold | (2**30 >> bit)
        is_reached = _count_above(row, num_groups, candidate - 1, BLOCK) >= MAX_GROUPS
        threshold = tl.where(is_reached, candidate, threshold)
    # The places that the better groups leave go to the earliest of those at the threshold.
    ties_left = MAX_GROUPS - _count_above(row, num_groups, threshold, BLOCK)
    num_selected = tl.zeros((), tl.int32)
    for start in range(0, num_groups, BLOCK):
        group = start + tl.arange(0, BLOCK)
        bits = _load_bits(row, group, num_groups)
        ties = (bits == threshold).to(tl.int32)
        is_chosen = (bits > threshold) | ((bits == threshold) & (tl.cumsum(ties, 0) <= ties_left))
        chosen = is_chosen.to(tl.int32)
        tl.store(selected + num_selected + tl.cumsum(chosen, 0) - 1, group, is_chosen)
        ties_left -= tl.sum(ties)
        num_selected += tl.sum(chosen)
    tl.store(selected + MAX_GROUPS, num_groups)


def _cache_arguments(pool: KVCachePool, layer: IndexCacheSpec, metadata: AttentionMetadata) -> dict[str, Any]:
    return {
        "pool_address": pool.address,
        "block_table": metadata.block_table,
        "layer_offset": layer.offset,
        "stride_block": pool.block_bytes // layer.dtype.itemsize,
        "stride_table": metadata.block_table.stride(0),
    }


def store_keys(
    raw: Tensor,
    cos: Tensor,
    sin: Tensor,
    indexer: Indexer,
    pool: KVCachePool,
    layer: IndexCacheSpec,
    metadata: AttentionMetadata,
    *,
    device_info: DeviceInfo,
) -> Tensor:
    """Store the new tokens' keys, pool the groups that they complete, and return their queries.

    `raw` is [tokens, heads + 1, head_dim]: the projected queries, and then the key.
    """
    num_heads = raw.shape[1] - 1
    query = raw.new_empty(len(raw), num_heads, layer.head_dim)
    launch(_store_keys_kernel, metadata.max_query_len, len(metadata.seq_lens))(
        raw=raw.contiguous(),
        cos=cos.contiguous(),
        sin=sin.contiguous(),
        query=query,
        query_weight=indexer.query_weight,
        key_weight=indexer.key_weight,
        seq_lens=metadata.seq_lens,
        cu_seqlens_q=metadata.cu_seqlens_q,
        eps=indexer.eps,
        NUM_HEADS=num_heads,
        HEAD_DIM=layer.head_dim,
        ROTARY_DIM=layer.rotary_dim,
        GROUP_SIZE=indexer.group_size,
        CACHE_DTYPE=DTYPES[layer.dtype],
        BLOCK_HEADS=next_power_of_2(num_heads),
        BLOCK_DIM=next_power_of_2(layer.head_dim),
        **_cache_arguments(pool, layer, metadata),
        **pdl_options(device_info.hopper),
    )
    return query


def select_paged(
    query: Tensor,
    indexer: Indexer,
    pool: KVCachePool,
    layer: IndexCacheSpec,
    metadata: AttentionMetadata,
    *,
    device_info: DeviceInfo,
) -> Tensor:
    """Return the selection for `query` [tokens, heads, head_dim], among the pooled keys in the cache."""
    keys = {"packed_keys": None, "first_groups": None, **_cache_arguments(pool, layer, metadata)}
    max_seq_len = metadata.block_table.shape[1] * kv_cache.BLOCK_SIZE
    return _select(query, indexer, keys, metadata, max_seq_len, device_info)


def select_packed(query: Tensor, indexer: Indexer, groups: PackedGroups, *, device_info: DeviceInfo) -> Tensor:
    """Return the selection for `query` [tokens, heads, head_dim], among the pooled keys of packed sequences."""
    no_cache = {"pool_address": None, "block_table": None, "layer_offset": 0, "stride_block": 0, "stride_table": 0}
    keys = {"packed_keys": groups.keys.contiguous(), "first_groups": groups.first_groups, **no_cache}
    return _select(query, indexer, keys, groups, groups.max_seq_len, device_info)


def _select(
    query: Tensor,
    indexer: Indexer,
    keys: dict[str, Any],
    sequences: AttentionMetadata | PackedGroups,
    max_seq_len: int,
    device_info: DeviceInfo,
) -> Tensor:
    """`keys` are the score kernel's arguments that say where the keys are."""
    num_tokens, num_heads, head_dim = query.shape
    num_seqs = len(sequences.seq_lens)
    width = cdiv(max_seq_len, 16 * indexer.group_size) * 16  # A multiple of 16, or Triton would compile again.
    chunk = max(1, MAX_SCORES // width)
    scores = query.new_empty(min(chunk, num_tokens), width, dtype=torch.float32)
    selection = query.new_empty(num_tokens, indexer.max_groups + 1, dtype=torch.int32)
    block_dim = max(16, next_power_of_2(head_dim))
    block_n = 64
    while block_n > 16 and 3 * block_n * block_dim * query.itemsize > device_info.shared_memory:
        block_n //= 2
    block_m = 16 if sequences.max_query_len == 1 else block_n
    max_queries = min(chunk, sequences.max_query_len)
    num_splits = min(MAX_SPLITS, cdiv(width, block_n), cdiv(8 * device_info.num_sms, cdiv(len(scores), max_queries)))
    for start in range(0, num_tokens, chunk):
        common = {
            "scores": scores,
            "seq_lens": sequences.seq_lens,
            "cu_seqlens_q": sequences.cu_seqlens_q,
            "stride_scores": width,
            "chunk_start": start,
            "chunk_end": start + chunk,
            "GROUP_SIZE": indexer.group_size,
            "MAX_GROUPS": indexer.max_groups,
            **pdl_options(device_info.hopper),
        }
        launch(_score_kernel, cdiv(max_queries, block_m), num_seqs, num_splits)(
            query=query.contiguous(),
            NUM_HEADS=num_heads,
            HEAD_DIM=head_dim,
            BLOCK_M=block_m,
            BLOCK_N=block_n,
            BLOCK_DIM=block_dim,
            num_stages=2,
            **keys,
            **common,
        )
        launch(_select_kernel, max_queries, num_seqs)(selection=selection, BLOCK=SELECT_BLOCK, **common)
    return selection
