"""FlashAttention over packed sequences in Triton: for Hopper, and for the sinks, caps and heads that torch's lacks.

Keys are read where they lie, so a shared prefix is never copied. The backward is one launch for the queries and one or
two for keys and values, each of which computes the probabilities again. So it needs no atomics.

In all the kernels, query and key are [tokens, heads or KV heads, KEY_DIM], and value is [tokens, KV heads, VALUE_DIM].
Their last axis is contiguous, and so is all of every other tensor. `lse` and `delta` are fp32 [tokens, heads].
`sinks`, `softcap` and `key_mask` may be None. `VarlenMetadata` describes `cu_seqlens` and `links`.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..int_math import cdiv
from ..launch import launch
from .softmax import (
    LOG2_E,
    NO_WINDOW,
    hide_outside,
    scaled_logits,
    softmax_finish,
    softmax_merge,
    softmax_restart,
    softmax_start,
    softmax_step,
)
from .splits import enters_next_split, order_options
from .tiles import Tile, VarlenTiles, padded_dim
from .varlen import KeyMask, VarlenMetadata

# This many heads run side by side, longest tiles first. More would balance better, but outgrow the L2 cache.
HEADS_IN_FLIGHT = 4
# For the keys' gradient, balance matters more: a shared prefix's tiles loop over the queries of a whole group.
GRAD_KEY_HEADS_IN_FLIGHT = 16
# With fewer KV heads, the keys' gradient has too few programs, so the query heads of a KV head are split among several.
MIN_GRAD_KEY_HEADS = 8
MIN_GRAD_KEY_HEADS_WITH_PREFIXES = 16
_SCALARS = ["num_segments", "window", "mask_words"]


@triton.jit
def _find_tile(cu_seqlens, num_segments, index, ROWS_PER_TOKEN: tl.constexpr, BLOCK: tl.constexpr):
    """Return the segment of tile `index`, and the tile's first row in it, which may lie past the segment's end.

    Segment i's tiles begin at `rows before it // BLOCK + i`, which leaves room for each segment's partial tile.
    """
    segment = -1
    for start in range(0, num_segments, 128):
        other = start + tl.arange(0, 128)
        first_tile = tl.load(cu_seqlens + other, other < num_segments, other=0) * ROWS_PER_TOKEN // BLOCK + other
        segment += tl.sum(((first_tile <= index) & (other < num_segments)).to(tl.int32))
    return segment, (index - segment - tl.load(cu_seqlens + segment) * ROWS_PER_TOKEN // BLOCK) * BLOCK


@triton.jit
def _span(cu_seqlens, segment):
    """Return a segment's first token and its length. Segment -1 is empty."""
    start = tl.load(cu_seqlens + tl.maximum(segment, 0))
    return start, tl.load(cu_seqlens + segment + 1) - start


@triton.jit
def _load_vectors(tensor, offsets, DIM: tl.constexpr, BLOCK: tl.constexpr):
    """Load [len(offsets), BLOCK], with zeros past DIM."""
    column = tl.arange(0, BLOCK)[None, :]
    pointers = tensor + offsets[:, None] + column
    return tl.load(pointers) if DIM == BLOCK else tl.load(pointers, column < DIM, other=0.0)


@triton.jit
def _store_vectors(tensor, vector, values, valid, DIM: tl.constexpr):
    column = tl.arange(0, values.shape[1])[None, :]
    tl.store(tensor + vector[:, None] * DIM + column, values, valid[:, None] & (column < DIM))


@triton.jit
def _is_selected(key_mask, mask_words, token, key_position, first_key, GROUP: tl.constexpr, BLOCK: tl.constexpr):
    """Read a `KeyMask` for the BLOCK keys from `first_key`. `token` and `key_position` broadcast to the tile."""
    group = key_position // GROUP
    words = tl.zeros(token.shape, tl.int32)
    for step in tl.static_range((BLOCK - 1) // (32 * GROUP) + 2):
        index = first_key // (32 * GROUP) + step
        word = tl.load(key_mask + token * mask_words + tl.minimum(index, mask_words - 1))
        words = tl.where(group // 32 == index, word, words)
    return (words >> (group % 32)) & 1 != 0


@triton.jit
def _grad_logits(logits, probs, grad_probs, delta, softcap):
    """Return the gradient of the scaled products. `logits` are capped, and in base 2."""
    grad = probs * (grad_probs - delta)
    if softcap is not None:
        tanh = logits * (1 / (softcap * LOG2_E))
        grad *= 1 - tanh * tanh
    return grad


@triton.jit(do_not_specialize=_SCALARS)
def _flash_query_kernel(
    query,
    key,
    value,
    out,
    lse,
    sinks,
    grad_out,
    delta,
    grad_query,
    key_mask,
    cu_seqlens,
    links,
    num_segments,
    mask_words,
    scale,
    softcap,
    window,
    stride_query_token,
    stride_query_head,
    stride_key_token,
    stride_key_head,
    stride_value_token,
    stride_value_head,
    NUM_HEADS: tl.constexpr,
    GQA_RATIO: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    MASK_GROUP: tl.constexpr,
    IN_FLIGHT: tl.constexpr,
    BLOCK_OUTER: tl.constexpr,
    BLOCK_INNER: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
    BATCH_INVARIANT: tl.constexpr = False,
):
    """Loop over the keys of a tile of queries: forward, or backward if there is a `grad_out`.

    The forward writes `out` and `lse`. The backward reads them, and writes `grad_query` and `delta`, which is the
    product of `out` and its gradient.
    Grid: (tiles * IN_FLIGHT, KV heads / IN_FLIGHT). One program takes BLOCK_OUTER (token, query head) pairs of one KV
    head of one segment. Its tiles of keys begin at multiples of BLOCK_INNER in the sequence, as the paged kernels' do.
    With BATCH_INVARIANT, the forward keeps the order of `splits.py`.
    """
    kv_head = (tl.program_id(1) * IN_FLIGHT + tl.program_id(0) % IN_FLIGHT).to(tl.int64)
    index = (tl.num_programs(0) - 1 - tl.program_id(0)) // IN_FLIGHT
    segment, first_row = _find_tile(cu_seqlens, num_segments, index, GQA_RATIO, BLOCK_OUTER)
    own_start, length = _span(cu_seqlens, segment)
    if first_row >= length * GQA_RATIO:
        return
    prefix_start, prefix_len = _span(cu_seqlens, tl.load(links + 3 * segment))
    row = first_row + tl.arange(0, BLOCK_OUTER)
    row_valid = row < length * GQA_RATIO
    row = tl.minimum(row, length * GQA_RATIO - 1)
    token = (own_start + row // GQA_RATIO).to(tl.int64)
    head = kv_head * GQA_RATIO + row % GQA_RATIO
    vector = token * NUM_HEADS + head
    position = (prefix_len + row // GQA_RATIO)[:, None]
    first_position = prefix_len + first_row // GQA_RATIO
    last_position = prefix_len + tl.minimum((first_row + BLOCK_OUTER - 1) // GQA_RATIO, length - 1)
    q = _load_vectors(query, token * stride_query_token + head * stride_query_head, KEY_DIM, BLOCK_KEY)
    if grad_out is None:
        total_max, total_sum, total = softmax_start(sinks, head, BLOCK_VALUE)
        row_max, row_sum, acc = softmax_start(None if BATCH_INVARIANT else sinks, head, BLOCK_VALUE)
    else:
        grad_o = _load_vectors(grad_out, vector * VALUE_DIM, VALUE_DIM, BLOCK_VALUE)
        o = _load_vectors(out, vector * VALUE_DIM, VALUE_DIM, BLOCK_VALUE)
        row_delta = tl.sum(o.to(tl.float32) * grad_o.to(tl.float32), 1)
        tl.store(delta + vector, row_delta, row_valid)
        row_lse = tl.load(lse + vector)
        acc = tl.zeros((BLOCK_OUTER, BLOCK_KEY), tl.float32)

    # The weights of a tile's vectors are its logits in the forward, and their gradient in the backward.
    HIDDEN: tl.constexpr = -float("inf") if grad_out is None else 0.0
    key += kv_head * stride_key_head
    value += kv_head * stride_value_head
    key_offset = tl.arange(0, BLOCK_INNER)
    begin = tl.maximum(first_position - window + 1, 0) // BLOCK_INNER * BLOCK_INNER
    for start in range(begin, last_position + 1, BLOCK_INNER):
        read_position = tl.minimum(start + key_offset, last_position)
        key_token = read_position + tl.where(read_position < prefix_len, prefix_start, own_start - prefix_len)
        k = _load_vectors(key, key_token.to(tl.int64) * stride_key_token, KEY_DIM, BLOCK_KEY)
        v = _load_vectors(value, key_token.to(tl.int64) * stride_value_token, VALUE_DIM, BLOCK_VALUE)
        products = tl.dot(q, tl.trans(k), input_precision="ieee")
        if grad_out is None:
            weights = scaled_logits(products, scale, softcap)
        else:
            grad_probs = tl.dot(grad_o, tl.trans(v), input_precision="ieee")
            logits = scaled_logits(products, scale, softcap)
            weights = _grad_logits(logits, tl.exp2(logits - row_lse[:, None]), grad_probs, row_delta[:, None], softcap)
        key_position = start + key_offset[None, :]
        is_at_edge = (start + BLOCK_INNER - 1 > first_position) | (last_position - start >= window)
        weights = hide_outside(weights, HIDDEN, key_position, position - window + 1, position, is_at_edge)
        if key_mask is not None:
            selected = _is_selected(key_mask, mask_words, token[:, None], key_position, start, MASK_GROUP, BLOCK_INNER)
            weights = tl.where(selected, weights, HIDDEN)
        if grad_out is None:
            if BATCH_INVARIANT and enters_next_split(start, begin):
                total_max, total_sum, total = softmax_merge(total_max, total_sum, total, row_max, row_sum, acc)
                row_max = softmax_restart(row_max)
            row_max, row_sum, acc = softmax_step(weights, v, row_max, row_sum, acc, BATCH_INVARIANT)
        else:
            acc = tl.dot(weights.to(k.dtype), k, acc, input_precision="ieee")

    if grad_out is None:
        if BATCH_INVARIANT:
            row_max, row_sum, acc = softmax_merge(total_max, total_sum, total, row_max, row_sum, acc)
        output, output_lse = softmax_finish(row_max, row_sum, acc)
        _store_vectors(out, vector, output, row_valid, VALUE_DIM)
        tl.store(lse + vector, output_lse, row_valid)
    else:
        _store_vectors(grad_query, vector, acc * scale, row_valid, KEY_DIM)


@triton.jit(do_not_specialize=_SCALARS)
def _flash_key_kernel(
    query,
    key,
    value,
    lse,
    grad_out,
    delta,
    grad_key,
    grad_value,
    key_mask,
    cu_seqlens,
    links,
    num_segments,
    mask_words,
    scale,
    softcap,
    window,
    stride_query_token,
    stride_query_head,
    stride_key_token,
    stride_key_head,
    stride_value_token,
    stride_value_head,
    NUM_HEADS: tl.constexpr,
    GQA_RATIO: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    MASK_GROUP: tl.constexpr,
    IN_FLIGHT: tl.constexpr,
    BLOCK_OUTER: tl.constexpr,
    BLOCK_INNER: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
):
    """Loop over the queries of a tile of keys, for the gradient of the keys, of the values, or of both.

    grad_key, grad_value: [tokens, NUM_HEADS / GROUP, dim], each the sum over GROUP query heads, or None.
    Grid: (tiles * IN_FLIGHT, NUM_HEADS / GROUP / IN_FLIGHT). One program takes BLOCK_OUTER keys of one segment, and
    GROUP query heads of that segment and then of each segment that it is the prefix of. Logits are [keys, queries].
    """
    group = (tl.program_id(1) * IN_FLIGHT + tl.program_id(0) % IN_FLIGHT).to(tl.int64)
    kv_head = group * GROUP // GQA_RATIO
    segment, first_key = _find_tile(cu_seqlens, num_segments, tl.program_id(0) // IN_FLIGHT, 1, BLOCK_OUTER)
    own_start, length = _span(cu_seqlens, segment)
    if first_key >= length:
        return
    key_offset = tl.arange(0, BLOCK_OUTER)
    last_key = tl.minimum(first_key + BLOCK_OUTER, length) - 1
    key_token = (own_start + tl.minimum(first_key + key_offset, last_key)).to(tl.int64)
    k = _load_vectors(key, key_token * stride_key_token + kv_head * stride_key_head, KEY_DIM, BLOCK_KEY)
    if grad_key is not None:
        v = _load_vectors(value, key_token * stride_value_token + kv_head * stride_value_head, VALUE_DIM, BLOCK_VALUE)
        grad_k = tl.zeros((BLOCK_OUTER, BLOCK_KEY), tl.float32)
    if grad_value is not None:
        grad_v = tl.zeros((BLOCK_OUTER, BLOCK_VALUE), tl.float32)

    _, prefix_len = _span(cu_seqlens, tl.load(links + 3 * segment))
    first_reader = tl.load(links + 3 * segment + 1)
    for step in range(first_reader - 1, tl.load(links + 3 * segment + 2)):
        is_own = step < first_reader
        reader = tl.where(is_own, segment, step)
        reader_start, reader_len = _span(cu_seqlens, reader)
        reader_len = tl.where(is_own | (tl.load(links + 3 * reader) == segment), reader_len, 0)
        lead = tl.where(is_own, 0, length) - first_key  # From the tile's first key to the reader's first token.
        end = tl.minimum(reader_len, last_key - first_key + window - lead) * GROUP
        for start in range(tl.maximum(-lead, 0) * GROUP, end, BLOCK_INNER):
            row = start + tl.arange(0, BLOCK_INNER)
            read_row = tl.minimum(row, end - 1)
            token = (reader_start + read_row // GROUP).to(tl.int64)
            head = group * GROUP + read_row % GROUP
            vector = token * NUM_HEADS + head
            q = _load_vectors(query, token * stride_query_token + head * stride_query_head, KEY_DIM, BLOCK_KEY)
            grad_o = _load_vectors(grad_out, vector * VALUE_DIM, VALUE_DIM, BLOCK_VALUE)
            products = tl.dot(k, tl.trans(q), input_precision="ieee")
            if grad_key is not None:
                grad_probs = tl.dot(v, tl.trans(grad_o), input_precision="ieee")
            logits = scaled_logits(products, scale, softcap)
            probs = tl.exp2(logits - tl.load(lse + vector)[None, :])
            if key_mask is not None:
                first = first_key + tl.where(is_own, prefix_len, 0)
                position = first + key_offset[:, None]
                selected = _is_selected(key_mask, mask_words, token[None, :], position, first, MASK_GROUP, BLOCK_OUTER)
                probs = tl.where(selected, probs, 0.0)
            if grad_key is not None:
                grad_logits = _grad_logits(logits, probs, grad_probs, tl.load(delta + vector)[None, :], softcap)
            last = tl.where(row < end, lead + row // GROUP, -1)[None, :]  # The last of these keys that a query sees.
            is_at_edge = (lead + start // GROUP < BLOCK_OUTER - 1) | (start + BLOCK_INNER > end)
            is_at_edge |= lead + (start + BLOCK_INNER - 1) // GROUP >= window
            if grad_value is not None:
                probs = hide_outside(probs, 0.0, key_offset[:, None], last - window + 1, last, is_at_edge)
            if grad_key is not None:
                grad_logits = hide_outside(grad_logits, 0.0, key_offset[:, None], last - window + 1, last, is_at_edge)
                grad_k = tl.dot(grad_logits.to(q.dtype), q, grad_k, input_precision="ieee")
            if grad_value is not None:
                grad_v = tl.dot(probs.to(q.dtype), grad_o, grad_v, input_precision="ieee")

    key_vector = key_token * (NUM_HEADS // GROUP) + group
    key_valid = first_key + key_offset <= last_key
    if grad_key is not None:
        _store_vectors(grad_key, key_vector, grad_k * scale, key_valid, KEY_DIM)
    if grad_value is not None:
        _store_vectors(grad_value, key_vector, grad_v, key_valid, VALUE_DIM)


class _Problem(NamedTuple):
    """What attention takes besides the tensors that have a gradient."""

    metadata: VarlenMetadata
    scale: float
    window: int | None
    softcap: float | None
    key_mask: KeyMask | None
    tiles: VarlenTiles
    batch_invariant: bool

    def arguments(self, query: Tensor, key: Tensor, value: Tensor) -> dict[str, Any]:
        """Return the arguments that all the launches share."""
        return {
            "query": query,
            "key": key,
            "value": value,
            "key_mask": self.key_mask.bits if self.key_mask else None,
            "cu_seqlens": self.metadata.cu_seqlens_q,
            "links": self.metadata.links,
            "num_segments": len(self.metadata.query_lens),
            "mask_words": self.key_mask.bits.shape[1] if self.key_mask else 0,
            "scale": float(self.scale),
            "softcap": float(self.softcap) if self.softcap else None,
            "window": self.window or NO_WINDOW,
            "stride_query_token": query.stride(0),
            "stride_query_head": query.stride(1),
            "stride_key_token": key.stride(0),
            "stride_key_head": key.stride(1),
            "stride_value_token": value.stride(0),
            "stride_value_head": value.stride(1),
            "NUM_HEADS": query.shape[1],
            "GQA_RATIO": query.shape[1] // key.shape[1],
            "KEY_DIM": key.shape[2],
            "VALUE_DIM": value.shape[2],
            "MASK_GROUP": self.key_mask.group if self.key_mask else 1,
            "BLOCK_KEY": padded_dim(key.shape[2]),
            "BLOCK_VALUE": padded_dim(value.shape[2]),
        }


def _tiling(
    tile: Tile, rows: int, num_segments: int, heads: int, max_in_flight: int
) -> tuple[tuple[int, int], dict[str, int]]:
    """Return the grid and the options of a launch over `rows` vectors of each of `heads`."""
    in_flight = math.gcd(heads, max_in_flight)
    options = {
        "IN_FLIGHT": in_flight,
        "BLOCK_OUTER": tile.outer,
        "BLOCK_INNER": tile.inner,
        "num_warps": tile.num_warps,
        "num_stages": tile.num_stages,
    }
    return ((rows // tile.outer + num_segments) * in_flight, heads // in_flight), options


def _launch_over_queries(tile: Tile, shared: dict[str, Any], **tensors: Tensor | None) -> None:
    num_tokens, num_kv_heads, _ = shared["key"].shape
    grid, options = _tiling(
        tile, num_tokens * shared["GQA_RATIO"], shared["num_segments"], num_kv_heads, HEADS_IN_FLIGHT
    )
    launch(_flash_query_kernel, *grid)(**shared, **tensors, **options)


def _key_and_value_gradients(problem: _Problem, shared: dict[str, Any], **tensors: Tensor) -> list[Tensor]:
    num_tokens, num_kv_heads, _ = shared["key"].shape
    tiles = problem.tiles
    min_heads = MIN_GRAD_KEY_HEADS if problem.metadata.key_indices is None else MIN_GRAD_KEY_HEADS_WITH_PREFIXES
    splits = math.gcd(shared["GQA_RATIO"], cdiv(min_heads, num_kv_heads))
    dtype = shared["key"].dtype
    grad_key, grad_value = (
        each.new_empty(num_tokens, num_kv_heads * splits, each.shape[2], dtype=torch.float32 if splits > 1 else dtype)
        for each in (shared["key"], shared["value"])
    )

    def run(tile: Tile, **outputs: Tensor | None) -> None:
        grid, options = _tiling(
            tile, num_tokens, shared["num_segments"], num_kv_heads * splits, GRAD_KEY_HEADS_IN_FLIGHT
        )
        launch(_flash_key_kernel, *grid)(**shared, **tensors, **outputs, **options, GROUP=shared["GQA_RATIO"] // splits)

    run(tiles.grad_key, grad_key=grad_key, grad_value=None if tiles.grad_value else grad_value)
    if tiles.grad_value:
        run(tiles.grad_value, grad_key=None, grad_value=grad_value)
    if splits == 1:
        return [grad_key, grad_value]
    return [each.unflatten(1, (num_kv_heads, splits)).sum(2).to(dtype) for each in (grad_key, grad_value)]


class _FlashAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, problem: _Problem) -> Tensor:
        out = query.new_empty(*query.shape[:2], value.shape[2])
        lse = query.new_empty(query.shape[:2], dtype=torch.float32)
        shared = problem.arguments(query, key, value) | order_options(problem.batch_invariant)
        _launch_over_queries(
            problem.tiles.forward, shared, out=out, lse=lse, sinks=sinks, grad_out=None, delta=None, grad_query=None
        )
        ctx.save_for_backward(query, key, value, sinks, out, lse)
        ctx.problem = problem
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, out, lse = ctx.saved_tensors
        tiles = ctx.problem.tiles
        shared = ctx.problem.arguments(query, key, value)
        delta = torch.empty_like(lse)
        tensors = {"lse": lse, "grad_out": grad_out.contiguous(), "delta": delta}
        grad_query = query.new_empty(query.shape)
        _launch_over_queries(tiles.grad_query, shared, out=out, sinks=None, grad_query=grad_query, **tensors)
        grad_key, grad_value = _key_and_value_gradients(ctx.problem, shared, **tensors)
        grad_sinks = None
        if ctx.needs_input_grad[3]:
            grad_sinks = -((sinks.float() - lse * math.log(2)).exp() * delta).sum(0).to(sinks.dtype)
        return grad_query, grad_key, grad_value, grad_sinks, None


def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    metadata: VarlenMetadata,
    scale: float,
    window: int | None = None,
    *,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    key_mask: KeyMask | None = None,
    tiles: VarlenTiles,
    batch_invariant: bool = False,
) -> Tensor:
    """Attend within each packed sequence. Inputs and result are [tokens, heads, head_dim], and `sinks` is [heads]."""
    query, key, value = (each if each.stride(2) == 1 else each.contiguous() for each in (query, key, value))
    problem = _Problem(metadata, scale, window, softcap, key_mask, tiles, batch_invariant)
    return _FlashAttention.apply(query, key, value, sinks, problem)
