"""Attention over the paged KV cache: choose the tiles, and launch the kernels of prefill or of decode."""

import math
from typing import Any

import torch
from torch import Tensor

from ..int_math import cdiv
from ..launch import pdl_options
from ..operands import DeviceInfo
from .kv_cache import BLOCK_SIZE, MAX_CASCADE_GROUP, AttentionMetadata, KeySelection, KVCachePool, LayerCacheSpec
from .kv_store import cache_arguments, new_kv_arguments, store_kv
from .merge import _merge_kernel
from .paged_decode import _decode_attention_kernel
from .paged_prefill import _prefill_attention_kernel
from .softmax import NO_WINDOW
from .splits import num_fixed_splits, order_options
from .tiles import PagedTiles, Tile, paged_tiles

PREFETCH_KEYS = 128  # The keys that a decode program fetches into L2 while the previous kernel still runs.
# The merge's heads in a program, and the splits that it loads together.
SMALL_BATCH_MERGE = 1, 16
LARGE_BATCH_MERGE = 4, 8
MAX_SMALL_BATCH_MERGE = 4  # Sequences. With more, one head to a program would take several waves.
MAX_MERGED_VALUES = 8192  # What a program loads together must fit in its registers.


def paged_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pool: KVCachePool,
    layer: LayerCacheSpec,
    metadata: AttentionMetadata,
    scale: float,
    window: int | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    selection: KeySelection | None = None,
    *,
    device_info: DeviceInfo,
    batch_invariant: bool = False,
) -> Tensor:
    """Store the new keys and values, and attend causally. Inputs and result are [tokens, heads, head_dim]."""
    query = query if query.stride(2) == 1 else query.contiguous()
    gqa_ratio = query.shape[1] // layer.num_kv_heads
    is_decode = metadata.max_query_len == 1
    new_kv = new_kv_arguments(key, value)
    cache = cache_arguments(pool, layer, metadata, device_info)
    # Under a selection, any program may be the one that reads the new key.
    stores_kv = is_decode and metadata.independent_rows and selection is None
    if not stores_kv:
        store_kv(new_kv, cache, metadata)
    arguments = {
        "query": query,
        "out": query.new_empty(*query.shape[:2], layer.value_dim),
        "sinks": sinks,
        "selection": selection.groups if selection else None,
        "stride_query_token": query.stride(0),
        "stride_query_head": query.stride(1),
        "scale": float(scale),
        "softcap": float(softcap) if softcap else None,
        "window": window or NO_WINDOW,
        "GQA_RATIO": gqa_ratio,
        "DIRECT_TABLE": device_info.hopper,
        "IS_MLA": layer.is_mla,
        "NUM_SELECTED": selection.groups.shape[1] if selection else 0,
        "GROUP_SIZE": selection.group_size if selection else 1,
        **cache,
        **order_options(batch_invariant),
    }
    # Under a selection no two tokens share their keys, so prefill takes decode's tile, and there is no cascade.
    decode_batch = len(metadata.seq_lens) if is_decode or selection else None
    tiles = paged_tiles(layer, gqa_ratio, query.itemsize, decode_batch, window, device_info, batch_invariant)
    if selection or metadata.cascade_groups is None:
        tiles = tiles._replace(prefix=None, prefix_splits=0)
    if is_decode:
        _decode(arguments | new_kv | {"stores_kv": int(stores_kv)}, metadata, tiles)
    else:
        _prefill(arguments, metadata, tiles.own)
    return arguments["out"]


def _prefill(arguments: dict[str, Any], metadata: AttentionMetadata, tile: Tile) -> None:
    if arguments["selection"] is None:
        num_tiles = cdiv(metadata.max_query_len * arguments["GQA_RATIO"], tile.outer)
    else:
        num_tiles = metadata.max_query_len * cdiv(arguments["GQA_RATIO"], tile.outer)
    _prefill_attention_kernel[num_tiles, arguments["NUM_KV_HEADS"], len(metadata.seq_lens)](
        **arguments,
        cu_seqlens_q=metadata.cu_seqlens_q,
        BLOCK_M=tile.outer,
        BLOCK_N=tile.inner,
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
    )


def _decode(arguments: dict[str, Any], metadata: AttentionMetadata, tiles: PagedTiles) -> None:
    out = arguments["out"]
    num_seqs, num_heads, value_dim = out.shape
    gqa_ratio = arguments["GQA_RATIO"]
    groups = metadata.cascade_groups if tiles.prefix else None
    num_groups = 0 if groups is None else len(groups)
    prefix = tiles.prefix or tiles.own
    max_splits = tiles.own_splits + tiles.prefix_splits
    if arguments["BATCH_INVARIANT"]:
        max_splits = num_fixed_splits(metadata.block_table.shape[1] * BLOCK_SIZE)
    splits = {
        "partial_stats": None,
        "prefix_lens": None if groups is None else metadata.prefix_lens,
        "own_programs": tiles.own_splits,
        "prefix_programs": max(1, tiles.prefix_splits),
        "max_splits": max_splits,
        "BLOCK_N": tiles.own.inner,
    }
    outputs = {}
    if max_splits > 1 or arguments["BATCH_INVARIANT"]:
        splits["partial_stats"] = out.new_empty(num_seqs, num_heads, max_splits, 2, dtype=torch.float32)
        outputs = {"out": out.new_empty(num_seqs, num_heads, max_splits, value_dim, dtype=torch.float32), "sinks": None}
    num_programs = num_groups * tiles.prefix_splits * cdiv(MAX_CASCADE_GROUP * gqa_ratio, prefix.outer)
    num_programs += num_seqs * tiles.own_splits * cdiv(gqa_ratio, tiles.own.outer)
    _decode_attention_kernel[(num_programs * arguments["NUM_KV_HEADS"],)](
        **(arguments | outputs),
        **splits,
        cascade_groups=groups,
        num_groups=num_groups,
        OWN_M=tiles.own.outer,
        OWN_STAGES=tiles.own.num_stages,
        PREFIX_M=prefix.outer,
        PREFIX_STAGES=prefix.num_stages,
        PREFETCH=PREFETCH_KEYS if arguments["USE_PDL"] else 0,
        num_warps=max(tiles.own.num_warps, prefix.num_warps),
    )
    if not outputs:
        return
    shared = "out", "sinks", "seq_lens", "window", "VALUE_DIM", "BLOCK_VALUE", "NUM_SELECTED", "GROUP_SIZE"
    # The variant for the other batch sizes is only compiled, so that no later step stalls for it.
    for large_batch in (False, True):
        block_heads, block_splits = LARGE_BATCH_MERGE if large_batch or not arguments["USE_PDL"] else SMALL_BATCH_MERGE
        block_heads = math.gcd(num_heads, block_heads)
        block_splits = min(block_splits, MAX_MERGED_VALUES // (block_heads * arguments["BLOCK_VALUE"]))
        _merge_kernel.run(
            outputs["out"],
            **{name: arguments[name] for name in shared},
            **splits,
            NUM_HEADS=num_heads,
            BLOCK_HEADS=block_heads,
            BLOCK_SPLITS=block_splits,
            grid=(num_heads // block_heads, num_seqs),
            warmup=large_batch != (num_seqs > MAX_SMALL_BATCH_MERGE),
            **order_options(arguments["BATCH_INVARIANT"]),
            **pdl_options(arguments["USE_PDL"]),
            **({"maxnreg": 128} if arguments["USE_PDL"] and not large_batch else {}),
        )
