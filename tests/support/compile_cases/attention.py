from dataclasses import replace

import torch

from trainer_ext.kernels.attention.absorb import project_heads
from trainer_ext.kernels.attention.expand import expand_kv
from trainer_ext.kernels.attention.flash import flash_attention
from trainer_ext.kernels.attention.kv_cache import AttentionMetadata, KVCachePool, LayerCacheSpec
from trainer_ext.kernels.attention.paged import paged_attention
from trainer_ext.kernels.attention.tiles import varlen_tiles
from trainer_ext.kernels.attention.varlen import VarlenMetadata
from trainer_ext.kernels.operands import Lora
from trainer_ext.kernels.quant.quant_ref import E4M3

from . import empty


def launch_paged(found, heads, layer, **options):
    pool = KVCachePool(48 * layer.nbytes, empty(1, dtype=torch.int64))
    for query_len in (1, 512):
        metadata = AttentionMetadata(*(empty(*size, dtype=torch.int32) for size in ((8, 64), (8,), (9,))), query_len)
        if query_len == 1:
            groups = empty(4, 2, dtype=torch.int32)
            metadata = replace(metadata, cascade_groups=groups, prefix_lens=empty(8, dtype=torch.int32))
        query = empty(8 * query_len, heads, layer.key_dim + layer.value_dim if layer.is_mla else layer.key_dim)
        key, value = (empty(8 * query_len, layer.num_kv_heads, dim) for dim in (layer.key_dim, layer.value_dim))
        paged_attention(query, key, value, pool, layer, metadata, 0.1, device_info=found, **options)


def launch_varlen(found, heads, kv_heads, dim, **options):
    query, key, value = (empty(1024, count, dim).requires_grad_() for count in (heads, kv_heads, kv_heads))
    metadata = VarlenMetadata.build([512, 512], [None, 0], query.device)
    tiles = varlen_tiles(dim, 2, found, options.get("batch_invariant", False))
    output = flash_attention(query, key, value, metadata, 0.1, tiles=tiles, **options)
    output.backward(torch.empty_like(output))


def launch_kernels(found):
    if found.hopper:
        launch_paged(found, 32, LayerCacheSpec(0, 4, 128, 128, torch.bfloat16))
        launch_varlen(found, 64, 8, 64, sinks=empty(64), softcap=30.0)
        launch_paged(found, 32, LayerCacheSpec(0, 4, 128, 128, torch.bfloat16), batch_invariant=True)
        launch_varlen(found, 32, 4, 128, batch_invariant=True)
    launch_paged(found, 32, LayerCacheSpec(0, 4, 128, 128, E4M3 if found.native_fp8 else torch.bfloat16))
    launch_paged(found, 16, LayerCacheSpec(0, 2, 512, 512, torch.bfloat16))
    launch_paged(found, 20, LayerCacheSpec(0, 1, 64, 512, torch.bfloat16, is_mla=True))
    launch_varlen(found, 16, 8, 256)
    launch_varlen(found, 16, 2, 512)
    key, value = expand_kv(empty(1024, 20, 448).requires_grad_(), empty(1024, 1, 64), 192)
    torch.autograd.backward([key, value], [empty(1024, 20, 256)] * 2)
    lora = Lora(empty(20, 16, 192), empty(20, 16, 512), 2.0)
    project_heads(empty(64, 20, 256), empty(20, 192, 512).mT, lora, device_info=found)
