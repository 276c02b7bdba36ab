"""The ops of attention, each sent to its kernel or its reference as in `ops.py`."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..kernels.attention import absorb_ref, expand_ref, paged_ref, varlen, varlen_ref
from ..kernels.attention.tiles import VarlenTiles, varlen_tiles
from ..kernels.operands import Lora
from ..log import log_once
from . import ops
from .capabilities import capability
from .device import detect

MAX_FLASH_HEAD_DIM = 256
MAX_CUDNN_HEAD_DIM = 128


def paged_attention(device: torch.device, batch_invariant: bool = False) -> Callable[..., Tensor]:
    """Return the function that stores keys and values in the paged KV cache, and attends over it."""
    if not ops.uses_triton(device):
        return paged_ref.paged_attention
    from ..kernels.attention import paged

    return partial(paged.paged_attention, device_info=ops.kernel_device_info(device), batch_invariant=batch_invariant)


def project_heads(x: Tensor, weight: Tensor, lora: Lora | None) -> Tensor:
    """Apply each head's own matrix and adapter, as `absorb_ref.project_heads` describes."""
    if not ops.uses_triton(x.device):
        return absorb_ref.project_heads(x, weight, lora)
    from ..kernels.attention import absorb

    return absorb.project_heads(x, weight, lora, device_info=ops.kernel_device_info(x.device))


def expand_kv(expanded: Tensor, rope_key: Tensor, nope_dim: int) -> tuple[Tensor, Tensor]:
    """Return MLA's keys and values, as `expand_ref.expand_kv` describes."""
    if not ops.uses_triton(expanded.device):
        return expand_ref.expand_kv(expanded, rope_key, nope_dim)
    from ..kernels.attention import expand

    with torch.accelerator.device_index(expanded.device.index):
        return expand.expand_kv(expanded, rope_key, nope_dim)


def varlen_kernel_tiles(query: Tensor, value: Tensor, batch_invariant: bool = False) -> VarlenTiles | None:
    """Return the tiles of our varlen kernels, or None if those do not run on these heads and their device."""
    if not ops.uses_triton(query.device):
        return None
    head_dim = max(query.shape[2], value.shape[2])
    return varlen_tiles(head_dim, query.itemsize, ops.kernel_device_info(query.device), batch_invariant)


def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    metadata: varlen.VarlenMetadata,
    scale: float,
    window: int | None,
    dropout: float,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    key_mask: varlen.KeyMask | None = None,
    batch_invariant: bool = False,
) -> Tensor:
    """Attend within each packed sequence. Inputs and result are [tokens, heads, head_dim]."""
    head_dim = query.shape[2]
    hardware = capability(detect(query.device))
    is_plain = sinks is None and not softcap and not key_mask and value.shape[2] <= head_dim and head_dim % 8 == 0
    tiles = None if dropout else varlen_kernel_tiles(query, value, batch_invariant)
    may_use_torch = hardware.flash_attention and not batch_invariant
    if may_use_torch and query.itemsize == 2 and is_plain and head_dim <= MAX_FLASH_HEAD_DIM:
        if value.shape[2] == head_dim <= MAX_CUDNN_HEAD_DIM and not dropout and varlen.suits_cudnn(metadata, window):
            return varlen.batched_attention(query, key, value, metadata, scale)
        # torch's FlashAttention-2 does not use Hopper's matrix instructions, so there ours is quicker.
        if not (hardware.hopper and tiles):
            return varlen.flash_attention(query, key, value, metadata, scale, window, dropout)
    if tiles:
        from ..kernels.attention import flash

        return flash.flash_attention(
            query,
            key,
            value,
            metadata,
            scale,
            window,
            sinks=sinks,
            softcap=softcap,
            key_mask=key_mask,
            tiles=tiles,
            batch_invariant=batch_invariant,
        )
    if not query.is_cpu:
        log_once(
            f"The update attends one sequence at a time, which is slower: no kernel takes its {query.dtype} heads of"
            f" {head_dim}{' with dropout' if dropout else ''} on this device."
        )
    dtype = query.dtype if hardware.bf16 else torch.promote_types(query.dtype, torch.float32)
    output = varlen_ref.looped_attention(
        query.to(dtype), key.to(dtype), value.to(dtype), metadata, scale, window, dropout, sinks, softcap, key_mask
    )
    return output.to(query.dtype)
