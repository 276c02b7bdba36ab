"""QK-norm and rotary position embedding (RoPE) in one kernel, with a backward pass. `rope_ref.py` is the reference."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from .finish_sum import load_row, split_stride
from .int_math import cdiv, next_power_of_2
from .launch import gdc_launch_dependents_and_wait, launch, pdl_options
from .operands import DeviceInfo, needs_grad
from .pending_sum import PendingSum
from .rms_norm import load_norm_scale
from .rms_norm_ref import Norm
from .rope_ref import Rotary

VALUES_PER_PROGRAM = 1024
PENDING_VALUES_PER_PROGRAM = 256  # Decode has few tokens, and several partial sums of each value.
# What a head's norm does. The kernel takes one of these for each of query, key and value.
NO_NORM = tl.constexpr(0)
PLAIN_NORM = tl.constexpr(1)
ZERO_CENTERED_NORM = tl.constexpr(2)


@triton.jit
def _load(ptrs, mask):
    return tl.load(ptrs, mask, other=0.0).to(tl.float32)


@triton.jit
def _rope_heads(
    x_ptr,
    grad_output_ptr,
    out_ptr,
    weight_ptr,
    cos_ptr,
    sin_ptr,
    token_stride,
    head_stride,
    eps,
    head_block,
    split_stride,
    NUM_SPLITS: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    NORM: tl.constexpr,
    NUM_PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    AT_END: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_REST: tl.constexpr,
):
    """Run the forward or backward pass on one block of this program's heads.

    A head is in three parts: the pairs' first members, their second members, and the rest, which is not rotated.
    """
    dtype: tl.constexpr = out_ptr.dtype.element_ty
    NUM_REST: tl.constexpr = HEAD_DIM - 2 * NUM_PAIRS
    PAIRS_START: tl.constexpr = NUM_REST if AT_END else 0
    REST_START: tl.constexpr = 0 if AT_END else 2 * NUM_PAIRS
    ZERO_CENTERED: tl.constexpr = NORM == ZERO_CENTERED_NORM
    token = tl.program_id(0).to(tl.int64)
    heads = head_block * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    x_rows = token * token_stride + heads.to(tl.int64) * head_stride
    rows = (token * NUM_HEADS + heads) * HEAD_DIM

    # Each head loads the angles and weights for itself. Broadcasting them later would go through shared memory.
    pairs = tl.broadcast_to(tl.arange(0, BLOCK_PAIRS)[None, :], (BLOCK_HEADS, BLOCK_PAIRS))
    pair_mask = (heads < NUM_HEADS) & (pairs < NUM_PAIRS)
    out_first = PAIRS_START + pairs
    out_second = out_first + NUM_PAIRS
    first = out_first
    second = out_second
    if INTERLEAVED:
        first = PAIRS_START + 2 * pairs
        second = first + 1
    rest = tl.broadcast_to(REST_START + tl.arange(0, BLOCK_REST)[None, :], (BLOCK_HEADS, BLOCK_REST))
    rest_mask = (heads < NUM_HEADS) & (rest < REST_START + NUM_REST)

    if NUM_PAIRS > 0:
        cos = _load(cos_ptr + pairs, pair_mask)
        sin = _load(sin_ptr + pairs, pair_mask)
    if x_ptr is not None:
        if NUM_PAIRS > 0:
            x1 = load_row(x_ptr + x_rows + first, pair_mask, split_stride, NUM_SPLITS, dtype)
            x2 = load_row(x_ptr + x_rows + second, pair_mask, split_stride, NUM_SPLITS, dtype)
        if NUM_REST > 0:
            x3 = load_row(x_ptr + x_rows + rest, rest_mask, split_stride, NUM_SPLITS, dtype)
    if NORM != NO_NORM:
        squares = 0.0
        if NUM_PAIRS > 0:
            scale1 = load_norm_scale(weight_ptr, first, pair_mask, ZERO_CENTERED)
            scale2 = load_norm_scale(weight_ptr, second, pair_mask, ZERO_CENTERED)
            squares += tl.sum(x1 * x1 + x2 * x2, 1, keep_dims=True)
        if NUM_REST > 0:
            scale3 = load_norm_scale(weight_ptr, rest, rest_mask, ZERO_CENTERED)
            squares += tl.sum(x3 * x3, 1, keep_dims=True)
        inv_rms = tl.rsqrt(squares / HEAD_DIM + eps)

    if grad_output_ptr is None:
        if NUM_PAIRS > 0:
            if NORM != NO_NORM:
                x1 = x1 * inv_rms * scale1
                x2 = x2 * inv_rms * scale2
            tl.store(out_ptr + rows + out_first, x1 * cos - x2 * sin, pair_mask)
            tl.store(out_ptr + rows + out_second, x2 * cos + x1 * sin, pair_mask)
        if NUM_REST > 0:
            if NORM != NO_NORM:
                x3 = x3 * inv_rms * scale3
            tl.store(out_ptr + rows + rest, x3, rest_mask)
    else:
        if NUM_PAIRS > 0:
            grad_first = _load(grad_output_ptr + rows + out_first, pair_mask)
            grad_second = _load(grad_output_ptr + rows + out_second, pair_mask)
            grad1 = grad_first * cos + grad_second * sin
            grad2 = grad_second * cos - grad_first * sin
        if NUM_REST > 0:
            grad3 = _load(grad_output_ptr + rows + rest, rest_mask)
        if NORM != NO_NORM:
            # RMSNorm's backward pass removes the gradient's component along the input.
            along_x = 0.0
            if NUM_PAIRS > 0:
                grad1 *= scale1
                grad2 *= scale2
                along_x += tl.sum(grad1 * x1 + grad2 * x2, 1, keep_dims=True)
            if NUM_REST > 0:
                grad3 *= scale3
                along_x += tl.sum(grad3 * x3, 1, keep_dims=True)
            along_x *= inv_rms * inv_rms / HEAD_DIM
            if NUM_PAIRS > 0:
                grad1 = (grad1 - x1 * along_x) * inv_rms
                grad2 = (grad2 - x2 * along_x) * inv_rms
            if NUM_REST > 0:
                grad3 = (grad3 - x3 * along_x) * inv_rms
        if NUM_PAIRS > 0:
            tl.store(out_ptr + rows + first, grad1, pair_mask)
            tl.store(out_ptr + rows + second, grad2, pair_mask)
        if NUM_REST > 0:
            tl.store(out_ptr + rows + rest, grad3, rest_mask)


@triton.jit
def _rope_kernel(
    q_ptr,  # [T, Q_HEADS, Q_DIM], with its own strides. Backward needs it only with a norm.
    q_grad_ptr,  # The output's gradient. None selects forward.
    q_out_ptr,  # The output or, in backward, the input's gradient.
    q_weight_ptr,  # The norm's weight, [Q_DIM], or None
    q_token_stride,
    q_head_stride,
    q_eps,
    k_ptr,  # The same for the key.
    k_grad_ptr,
    k_out_ptr,
    k_weight_ptr,
    k_token_stride,
    k_head_stride,
    k_eps,
    v_ptr,  # The same for the value, which is not rotated. It may have no heads.
    v_grad_ptr,
    v_out_ptr,
    v_weight_ptr,
    v_token_stride,
    v_head_stride,
    v_eps,
    cos_ptr,  # [T, NUM_PAIRS]
    sin_ptr,  # [T, NUM_PAIRS]
    cos_stride,
    sin_stride,
    split_stride,
    NUM_SPLITS: tl.constexpr,  # If over 1, the three inputs are partial sums, this many and `split_stride` apart.
    Q_HEADS: tl.constexpr,
    Q_DIM: tl.constexpr,
    Q_NORM: tl.constexpr,
    Q_BLOCK_REST: tl.constexpr,
    K_HEADS: tl.constexpr,
    K_DIM: tl.constexpr,
    K_NORM: tl.constexpr,
    K_BLOCK_REST: tl.constexpr,
    V_HEADS: tl.constexpr,
    V_DIM: tl.constexpr,
    V_NORM: tl.constexpr,
    V_BLOCK_REST: tl.constexpr,
    NUM_PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    AT_END: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Apply the heads' norms and RoPE, or their backward pass.

    Grid: (T, head blocks of the query + the key + the value). One program handles BLOCK_HEADS heads of one token.
    PDL: waits at the start.
    """
    gdc_launch_dependents_and_wait(USE_PDL)
    token = tl.program_id(0).to(tl.int64)
    cos_ptr += token * cos_stride
    sin_ptr += token * sin_stride
    q_block = tl.program_id(1)
    k_block = q_block - tl.cdiv(Q_HEADS, BLOCK_HEADS)
    v_block = k_block - tl.cdiv(K_HEADS, BLOCK_HEADS)
    if k_block < 0:
        _rope_heads(
            q_ptr, q_grad_ptr, q_out_ptr, q_weight_ptr, cos_ptr, sin_ptr, q_token_stride, q_head_stride, q_eps, q_block,
            split_stride, NUM_SPLITS,
            Q_HEADS, Q_DIM, Q_NORM, NUM_PAIRS, INTERLEAVED, AT_END, BLOCK_HEADS, BLOCK_PAIRS, Q_BLOCK_REST,
        )  # fmt: skip
    elif v_block < 0:
        _rope_heads(
            k_ptr, k_grad_ptr, k_out_ptr, k_weight_ptr, cos_ptr, sin_ptr, k_token_stride, k_head_stride, k_eps, k_block,
            split_stride, NUM_SPLITS,
            K_HEADS, K_DIM, K_NORM, NUM_PAIRS, INTERLEAVED, AT_END, BLOCK_HEADS, BLOCK_PAIRS, K_BLOCK_REST,
        )  # fmt: skip
    elif V_HEADS > 0:
        _rope_heads(
            v_ptr, v_grad_ptr, v_out_ptr, v_weight_ptr, cos_ptr, sin_ptr, v_token_stride, v_head_stride, v_eps, v_block,
            split_stride, NUM_SPLITS,
            V_HEADS, V_DIM, V_NORM, 0, False, False, BLOCK_HEADS, 1, V_BLOCK_REST,
        )  # fmt: skip


def _part_arguments(
    prefix: str, x: Tensor | None, grad: Tensor | None, out: Tensor | None, norm: Norm | None, num_pairs: int
) -> dict[str, Any]:
    """Return the kernel's arguments for the query, the key or the value."""
    token_stride, head_stride, _ = (0, 0, 0) if x is None else x.stride()
    _, num_heads, head_dim = (0, 0, 0) if out is None else out.shape
    kind = NO_NORM if norm is None else ZERO_CENTERED_NORM if norm.zero_centered else PLAIN_NORM
    capital = prefix.upper()
    return {
        f"{prefix}_ptr": x,
        f"{prefix}_grad_ptr": grad,
        f"{prefix}_out_ptr": out,
        f"{prefix}_weight_ptr": norm.weight if norm else None,
        f"{prefix}_token_stride": token_stride,
        f"{prefix}_head_stride": head_stride,
        f"{prefix}_eps": norm.eps if norm else 0.0,
        f"{capital}_HEADS": num_heads,
        f"{capital}_DIM": head_dim,
        f"{capital}_NORM": kind.value,
        f"{capital}_BLOCK_REST": next_power_of_2(max(1, head_dim - 2 * num_pairs)),
    }


def _launch_rope(
    inputs: Sequence[Tensor | None],
    grad_outputs: Sequence[Tensor] | None,
    rotary: Rotary,
    norms: Sequence[Norm | None],
    device_info: DeviceInfo,
    pending: PendingSum | None = None,
) -> tuple[Tensor, ...]:
    """Return the outputs or, given their gradients, those of the inputs, which may be `pending`'s first split."""
    dtype = pending.dtype if pending else None
    outputs = tuple(each.new_empty(each.shape, dtype=dtype) for each in grad_outputs or inputs if each is not None)
    num_tokens, _, query_dim = outputs[0].shape
    num_pairs = rotary.cos.shape[1]
    block_heads = max(1, (PENDING_VALUES_PER_PROGRAM if pending else VALUES_PER_PROGRAM) // next_power_of_2(query_dim))
    parts = _part_arguments("v", None, None, None, None, 0) if len(outputs) == 2 else {}
    for index, (prefix, out) in enumerate(zip("qkv", outputs, strict=False)):
        grad = grad_outputs[index] if grad_outputs else None
        parts |= _part_arguments(prefix, inputs[index], grad, out, norms[index], 0 if prefix == "v" else num_pairs)
    launch(_rope_kernel, num_tokens, sum(cdiv(out.shape[1], block_heads) for out in outputs))(
        **parts,
        cos_ptr=rotary.cos,
        sin_ptr=rotary.sin,
        cos_stride=rotary.cos.stride(0),
        sin_stride=rotary.sin.stride(0),
        split_stride=split_stride(pending) if pending else 0,
        NUM_SPLITS=len(pending.partials) if pending else 1,
        NUM_PAIRS=num_pairs,
        INTERLEAVED=rotary.interleaved,
        AT_END=rotary.at_end,
        BLOCK_HEADS=block_heads,
        BLOCK_PAIRS=next_power_of_2(num_pairs),
        num_warps=2,
        **pdl_options(device_info.hopper),
    )
    return outputs


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rotary: Rotary, norms: Sequence[Norm | None], device_info: DeviceInfo, *heads: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.constants = rotary, norms, device_info
        ctx.save_for_backward(*(x if norm else None for x, norm in zip(heads, norms, strict=True)))
        return _launch_rope(heads, None, *ctx.constants)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        grads = _launch_rope(ctx.saved_tensors, [each.contiguous() for each in grad_outputs], *ctx.constants)
        return None, None, None, *grads


def _with_dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def rope(
    heads: Sequence[Tensor], rotary: Rotary, norms: Sequence[Norm | None], device_info: DeviceInfo
) -> tuple[Tensor, ...]:
    """Apply each one's norm to query, key and an optional value, and RoPE to the first two. Gradients reach those."""
    heads = [_with_dense_rows(each) for each in heads]
    rotary = rotary._replace(cos=_with_dense_rows(rotary.cos), sin=_with_dense_rows(rotary.sin))
    if needs_grad(*heads):
        return _Rope.apply(rotary, norms, device_info, *heads)
    return _launch_rope(heads, None, rotary, norms, device_info)


def rope_pending(
    projected: PendingSum,
    widths: list[int],
    head_dim: int,
    rotary: Rotary,
    norms: Sequence[Norm | None],
    device_info: DeviceInfo,
) -> tuple[Tensor, ...]:
    """Apply `rope` to a query, key and value of these widths, side by side. If there are two, the key is the value."""
    parts = projected.partials[0].split(widths, 1)
    heads = [each.unflatten(1, (-1, head_dim)) for each in (*parts[:2], parts[-1])]
    rotary = rotary._replace(cos=_with_dense_rows(rotary.cos), sin=_with_dense_rows(rotary.sin))
    return _launch_rope(heads, None, rotary, norms, device_info, projected)
