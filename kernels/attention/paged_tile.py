"""What prefill and decode both do: load a tile of queries, and multiply it with one tile of the paged KV cache."""

import triton
import triton.language as tl

from .kv_store import BLOCK_SIZE
from .softmax import scaled_logits


@triton.jit
def load_queries(
    queries,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
    IS_MLA: tl.constexpr,
):
    """Load the queries at these pointers: the part for the keys, and that for the latent, which only MLA uses."""
    key_column = tl.arange(0, BLOCK_KEY)[None, :]
    q = tl.load(queries[:, None] + key_column, key_column < KEY_DIM, other=0.0)
    q_latent = q
    if IS_MLA:
        value_column = tl.arange(0, BLOCK_VALUE)[None, :]
        q_latent = tl.load(queries[:, None] + KEY_DIM + value_column, value_column < VALUE_DIM, other=0.0)
    return q, q_latent


@triton.jit
def logits_and_values(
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
    NUM_KV_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
    IS_MLA: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    DIRECT_TABLE: tl.constexpr,
):
    """Return the logits [BLOCK_M, BLOCK_N] of the keys from `start`, where a block begins, and their values.

    `table` points to the sequence's block table, and `selection` to the token's groups of keys, or is None.
    From `end` on, slots may hold NaN, so they are read as zeros.
    """
    FP8: tl.constexpr = cache.dtype.element_ty.primitive_bitwidth == 8
    index = tl.arange(0, BLOCK_N)
    is_stored = index < end - start
    if selection is None:
        block = tl.minimum(start // BLOCK_SIZE + index // BLOCK_SIZE, (end - 1) // BLOCK_SIZE)
        slot = index % BLOCK_SIZE
    else:
        index = tl.minimum(start + index, end - 1)
        position = tl.load(selection + index // GROUP_SIZE) * GROUP_SIZE + index % GROUP_SIZE
        block = position // BLOCK_SIZE
        slot = position % BLOCK_SIZE
    if DIRECT_TABLE and selection is None:
        # Triton would give a `tl.load` pipeline stages of its own, through shared memory. The table stays in L1.
        entries = (table + block).to(tl.int64)
        block_id = tl.inline_asm_elementwise("ld.global.b32 $0, [$1];", "=r,l", [entries], tl.int32, True, 1)
    else:
        block_id = tl.load(table + block)
    blocks = cache + block_id.to(tl.int64) * stride_block
    vector = slot * NUM_KV_HEADS + kv_head
    key_column = tl.arange(0, q.shape[1])[:, None]
    keys = (blocks + vector * KEY_DIM)[None, :] + key_column
    k = tl.load(keys, is_stored[None, :] & (key_column < KEY_DIM), other=0.0)
    products = tl.dot(q, k.to(q.dtype), input_precision="ieee")
    if FP8:
        scales = blocks + BLOCK_SIZE * NUM_KV_HEADS * (KEY_DIM + VALUE_DIM)
        key_scale = scales.to(tl.pointer_type(tl.float32)) + vector
        products *= tl.load(key_scale, is_stored, other=0.0)[None, :]
    value_column = tl.arange(0, BLOCK_VALUE)[None, :]
    values = (blocks + vector * VALUE_DIM)[:, None] + value_column + BLOCK_SIZE * NUM_KV_HEADS * KEY_DIM
    v = tl.load(values, is_stored[:, None] & (value_column < VALUE_DIM), other=0.0)
    if FP8:
        v = v.to(tl.float32) * tl.load(key_scale + BLOCK_SIZE * NUM_KV_HEADS, is_stored, other=0.0)[:, None]
    v = v.to(q.dtype)
    if IS_MLA:
        # Scaled apart, the two dots are not chained, and so get the same layout.
        products = products * scale + tl.dot(q_latent, tl.trans(v), input_precision="ieee") * scale
    return scaled_logits(products, 1.0 if IS_MLA else scale, softcap), v
