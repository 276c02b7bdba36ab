"""Find a layer's part of the paged KV cache, and write new keys and values into it. `kv_cache.py` has the layout."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import gdc_launch_dependents, gdc_wait, pdl_options
from ..operands import DeviceInfo
from . import kv_cache
from .kv_cache import AttentionMetadata, KVCachePool, LayerCacheSpec
from .tiles import padded_dim

BLOCK_SIZE = tl.constexpr(kv_cache.BLOCK_SIZE)
DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


@triton.jit
def layer_start(pool_address, layer_offset, CACHE_DTYPE: tl.constexpr):
    """Return a pointer to the layer's part of block 0."""
    return tl.multiple_of((tl.load(pool_address) + layer_offset).to(tl.pointer_type(CACHE_DTYPE)), 16)


@triton.jit
def _store_vector(vector, target, scale_target, DIM: tl.constexpr):
    """Write one key or value. For FP8, scale it so that its largest element is E4M3's."""
    column = tl.arange(0, vector.shape[0])
    if target.dtype.element_ty.primitive_bitwidth == 8:
        scale = tl.maximum(tl.max(tl.abs(vector.to(tl.float32))), 1e-30) / 448.0
        tl.store(scale_target, scale)
        vector = (vector / scale).to(tl.float8e4nv)
    tl.store(target + column, vector, column < DIM)


@triton.jit
def store_head(
    key,
    value,
    block,
    position,
    kv_head,
    NUM_KV_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
):
    """Copy one head of one token, from the pointers `key` and `value`, to the layer's part of its `block`."""
    k = tl.load(key + tl.arange(0, BLOCK_KEY), tl.arange(0, BLOCK_KEY) < KEY_DIM, other=0.0)
    v = tl.load(value + tl.arange(0, BLOCK_VALUE), tl.arange(0, BLOCK_VALUE) < VALUE_DIM, other=0.0)
    vector = position % BLOCK_SIZE * NUM_KV_HEADS + kv_head
    values = block + BLOCK_SIZE * NUM_KV_HEADS * KEY_DIM
    key_scale = (values + BLOCK_SIZE * NUM_KV_HEADS * VALUE_DIM).to(tl.pointer_type(tl.float32)) + vector
    _store_vector(k, block + vector * KEY_DIM, key_scale, KEY_DIM)
    _store_vector(v, values + vector * VALUE_DIM, key_scale + BLOCK_SIZE * NUM_KV_HEADS, VALUE_DIM)


@triton.jit(do_not_specialize=["layer_offset"])
def _store_kv_kernel(
    key,
    value,
    cu_seqlens_q,
    stride_key_token,
    stride_key_head,
    stride_value_token,
    stride_value_head,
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
    BLOCK_KEY: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Write the new keys and values into their blocks.

    key, value: [tokens, NUM_KV_HEADS, KEY_DIM or VALUE_DIM]. `stride_block` is a block's size in cache elements.
    Grid: (max_query_len, sequences, NUM_KV_HEADS). One program stores one head of one token.
    Synchronization: reads the metadata, and then waits for the previous kernel (PDL). Attention may start at once.
    """
    gdc_launch_dependents(USE_PDL)
    seq = tl.program_id(1)
    kv_head = tl.program_id(2)
    token = tl.load(cu_seqlens_q + seq).to(tl.int64) + tl.program_id(0)
    end = tl.load(cu_seqlens_q + seq + 1)
    if token >= end:
        return
    position = tl.load(seq_lens + seq) - (end - token)
    block_id = tl.load(block_table + seq * stride_table + position // BLOCK_SIZE).to(tl.int64)
    block = layer_start(pool_address, layer_offset, CACHE_DTYPE) + block_id * stride_block
    key += token * stride_key_token + kv_head * stride_key_head
    value += token * stride_value_token + kv_head * stride_value_head
    gdc_wait(USE_PDL)
    store_head(key, value, block, position, kv_head, NUM_KV_HEADS, KEY_DIM, VALUE_DIM, BLOCK_KEY, BLOCK_VALUE)


def cache_arguments(
    pool: KVCachePool, layer: LayerCacheSpec, metadata: AttentionMetadata, device_info: DeviceInfo
) -> dict[str, Any]:
    """Return the arguments through which a kernel finds the layer's keys and values."""
    return {
        "pool_address": pool.address,
        "block_table": metadata.block_table,
        "seq_lens": metadata.seq_lens,
        "layer_offset": layer.offset,
        "stride_block": pool.block_bytes // layer.dtype.itemsize,
        "stride_table": metadata.block_table.stride(0),
        "NUM_KV_HEADS": layer.num_kv_heads,
        "KEY_DIM": layer.key_dim,
        "VALUE_DIM": layer.value_dim,
        "CACHE_DTYPE": tl.float8e4nv if layer.dtype.itemsize == 1 else DTYPES[layer.dtype],
        "BLOCK_KEY": padded_dim(layer.key_dim),
        "BLOCK_VALUE": padded_dim(layer.value_dim),
        **pdl_options(device_info.hopper),
    }


def new_kv_arguments(key: Tensor, value: Tensor) -> dict[str, Any]:
    """Return the arguments for the new keys and values, which are [tokens, heads, head_dim]."""
    key, value = (each if each.stride(2) == 1 else each.contiguous() for each in (key, value))
    return {
        "key": key,
        "value": value,
        "stride_key_token": key.stride(0),
        "stride_key_head": key.stride(1),
        "stride_value_token": value.stride(0),
        "stride_value_head": value.stride(1),
    }


def store_kv(new_kv: dict[str, Any], cache: dict[str, Any], metadata: AttentionMetadata) -> None:
    """Write the new keys and values into their blocks, given the results of the two functions above."""
    grid = metadata.max_query_len, len(metadata.seq_lens), cache["NUM_KV_HEADS"]
    _store_kv_kernel[grid](cu_seqlens_q=metadata.cu_seqlens_q, num_warps=1, **new_kv, **cache)
