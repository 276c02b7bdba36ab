"""One decode step of the gated delta rule or of Mamba-2, on states in slots. `state_update_ref.py` is the reference.

`scan_ref.py` gives the recurrence and the letters of the shapes. The time goes to reading and writing the fp32 states,
once each. Like the scans, the kernel rounds nothing but its output.

Under `batch_invariant`, prefill and the update run this very kernel over their tokens, since the chunked scans round
their states to 16 bits for the tensor cores.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..int_math import cdiv, next_power_of_2
from ..launch import gdc_wait_and_launch_dependents, launch, pdl_options
from ..operands import DeviceInfo
from .scan_ref import L2_NORM_EPS
from .segments import Segments
from .slots import state_pointer
from .slots_ref import NO_SLOT, SlotStates
from .state_update_ref import DeltaRuleWeights, Mamba2Weights
from .strides import as_rows

TILE = {"BLOCK_V": 32, "num_warps": 4}
# One warp needs no barrier in the loop. Without fusion, no copy of the loop's body can round in a way of its own.
INVARIANT_OPTIONS = {"BLOCK_V": 8, "num_warps": 1, "enable_fp_fusion": False}


@triton.jit
def _softplus(x):
    small = tl.exp(-tl.abs(x))
    rounded = 1 + small
    # The last term gives back what rounding `1 + small` lost, which is most of a short time step.
    return tl.maximum(x, 0.0) + tl.log(rounded) + (small - (rounded - 1)) / rounded


@triton.jit
def _load_token(pointers, strides, token, k_mask, v_mask):
    """Return a token's query, key, value, time step and beta."""
    token = token.to(tl.int64)
    return (
        tl.load(pointers[0] + token * strides[0], k_mask, other=0.0),
        tl.load(pointers[1] + token * strides[1], k_mask, other=0.0),
        tl.load(pointers[2] + token * strides[2], v_mask, other=0.0),
        tl.load(pointers[3] + token * strides[3]),
        tl.load(pointers[4] + token * strides[4]),
    )


@triton.jit(
    do_not_specialize=["state_offset", "is_packed", "dt_stride", "beta_stride"],
    do_not_specialize_on_alignment=["dt_ptr", "beta_ptr", "sources_ptr", "targets_ptr", "cu_seqlens_ptr"],
)
def _state_update_kernel(
    query_ptr,  # [T, G, K]
    key_ptr,  # [T, G, K]
    value_ptr,  # [T, H, V]
    dt_ptr,  # [T, H], before its bias and softplus
    beta_ptr,  # [T, H] before its sigmoid. Mamba-2 does not use the values.
    A_log_ptr,  # [H]
    dt_bias_ptr,  # [H]
    D_ptr,  # [H] for Mamba-2, or None for the delta rule
    out_ptr,  # [T, H, V]
    sources_ptr,  # [rows] addresses. Each slot has an fp32 state [H, V, K] at `state_offset`. NO_SLOT gives zeros.
    targets_ptr,  # [rows] addresses for the final states, or NO_SLOT
    cu_seqlens_ptr,  # [rows + 1], read only if `is_packed`. None compiles for decode alone.
    is_packed,  # Otherwise each row is one token.
    state_offset,
    query_stride,
    key_stride,
    value_stride,
    dt_stride,
    beta_stride,
    dt_min,
    dt_max,
    H: tl.constexpr,
    G: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    EPS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Advance each row's state over its tokens, and read it with each token's query.

    Grid: (blocks of V, H, rows). One program keeps [BLOCK_V, K] of a head's state in registers. That block is
    contiguous, and needs nothing from the others. PDL: waits before its first load.
    """
    head = tl.program_id(1)
    row = tl.program_id(2)
    v_index = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)
    k_index = tl.arange(0, BLOCK_K)
    v_mask = v_index < V
    k_mask = k_index < K
    v_offsets = head * V + v_index
    k_offsets = head // (H // G) * K + k_index
    gdc_wait_and_launch_dependents(USE_PDL)
    source = tl.load(sources_ptr + row)
    target = tl.load(targets_ptr + row)
    first = row
    if cu_seqlens_ptr is None:
        end = row + 1
        if source == 0:
            tl.store(out_ptr + row * (H * V) + v_offsets, 0.0, v_mask)
            return
    else:
        first = tl.load(cu_seqlens_ptr + row, is_packed != 0, other=row)
        end = tl.load(cu_seqlens_ptr + row + 1, is_packed != 0, other=row + 1)
    state_offsets = v_offsets[:, None] * K + k_index[None, :]
    state_mask = v_mask[:, None] & k_mask[None, :]
    state_ptrs = state_pointer(source, state_offset, tl.float32) + state_offsets
    state = tl.load(state_ptrs, state_mask & (tl.full(state_mask.shape, source, tl.int64) != 0), other=0.0)
    pointers = query_ptr + k_offsets, key_ptr + k_offsets, value_ptr + v_offsets, dt_ptr + head, beta_ptr + head
    strides = query_stride, key_stride, value_stride, dt_stride, beta_stride
    inputs = _load_token(pointers, strides, first, k_mask, v_mask)
    A = -tl.exp(tl.load(A_log_ptr + head).to(tl.float32))
    dt_bias = tl.load(dt_bias_ptr + head).to(tl.float32)

    for step in range(end - first):
        token = first + step
        query, key, value, dt, beta = inputs
        inputs = _load_token(pointers, strides, tl.minimum(token + 1, end - 1), k_mask, v_mask)
        query = query.to(tl.float32)
        key = key.to(tl.float32)
        value = value.to(tl.float32)
        dt = _softplus(dt.to(tl.float32) + dt_bias)
        if D_ptr is None:
            query *= tl.rsqrt((tl.sum(query * query) + EPS) * K)
            key *= tl.rsqrt(tl.sum(key * key) + EPS)
            state *= tl.exp(A * dt)
            error = value - tl.sum(state * key[None, :], 1)
            state += (tl.sigmoid(beta.to(tl.float32)) * error)[:, None] * key[None, :]
        else:
            dt = tl.minimum(tl.maximum(dt, dt_min), dt_max)
            state = state * tl.exp(A * dt) + (dt * value)[:, None] * key[None, :]
        out = tl.sum(state * query[None, :], 1)
        if D_ptr is not None:
            out += tl.load(D_ptr + head).to(tl.float32) * value
        tl.store(out_ptr + token.to(tl.int64) * (H * V) + v_offsets, out, v_mask)
    if target != 0:
        tl.store(state_pointer(target, state_offset, tl.float32) + state_offsets, state, state_mask)


def _launcher(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dt: Tensor,
    beta: Tensor | None,
    weights: DeltaRuleWeights | Mamba2Weights,
    device_info: DeviceInfo,
    batch_invariant: bool,
) -> tuple[Tensor, Callable[..., None]]:
    """Return the output, and a function that fills it for the rows whose states are at `sources`."""
    _, num_heads, value_dim = value.shape
    _, num_key_heads, key_dim = key.shape
    if batch_invariant and (key_dim % 16 or value_dim % 16):
        # Triton compiles again for other alignments, and may then sum in another order.
        raise ValueError(f"`batch_invariant` takes recurrent heads in multiples of 16, not {key_dim} by {value_dim}.")
    out = value.new_empty(value.shape)
    query, key, value, dt = map(as_rows, (query, key, value, dt))
    beta = dt if beta is None else as_rows(beta)
    skip, (dt_min, dt_max) = (weights.D, weights.dt_limit) if isinstance(weights, Mamba2Weights) else (None, (0.0, 0.0))
    options = INVARIANT_OPTIONS if batch_invariant else TILE

    def run(sources: Tensor, targets: Tensor, state_offset: int = 0, cu_seqlens: Tensor | None = None) -> None:
        is_packed = cu_seqlens is not None
        if batch_invariant and not is_packed:  # An unused int32 pointer, so that one compiled kernel serves both.
            cu_seqlens = sources.view(torch.int32)
        launch(_state_update_kernel, cdiv(value_dim, options["BLOCK_V"]), num_heads, len(sources))(
            query_ptr=query,
            key_ptr=key,
            value_ptr=value,
            dt_ptr=dt,
            beta_ptr=beta,
            A_log_ptr=weights.A_log,
            dt_bias_ptr=weights.dt_bias,
            D_ptr=skip,
            out_ptr=out,
            sources_ptr=sources,
            targets_ptr=targets,
            cu_seqlens_ptr=cu_seqlens,
            is_packed=int(is_packed),
            state_offset=state_offset,
            query_stride=query.stride(0),
            key_stride=key.stride(0),
            value_stride=value.stride(0),
            dt_stride=dt.stride(0),
            beta_stride=beta.stride(0),
            dt_min=dt_min,
            dt_max=dt_max,
            H=num_heads,
            G=num_key_heads,
            K=key_dim,
            V=value_dim,
            EPS=L2_NORM_EPS,
            BLOCK_K=next_power_of_2(key_dim),
            **options,
            **pdl_options(device_info.hopper),
        )

    return out, run


def delta_rule_update(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    weights: DeltaRuleWeights,
    states: SlotStates,
    device_info: DeviceInfo,
    batch_invariant: bool = False,
) -> Tensor:
    """Advance each row's state by one token of the gated delta rule, and return the output [rows, H, V]."""
    out, run = _launcher(q, k, v, a, b, weights, device_info, batch_invariant)
    run(states.addresses, states.addresses, states.offset)
    return out


def mamba2_update(
    x: Tensor,
    B: Tensor,
    C: Tensor,
    dt: Tensor,
    weights: Mamba2Weights,
    states: SlotStates,
    device_info: DeviceInfo,
    batch_invariant: bool = False,
) -> Tensor:
    """Advance each row's state by one token of Mamba-2, and return the output [rows, H, V]."""
    out, run = _launcher(C, B, x, dt, None, weights, device_info, batch_invariant)
    run(states.addresses, states.addresses, states.offset)
    return out


def _addresses(states: Tensor) -> Tensor:
    """Return the address of each of contiguous states, as if it were a slot."""
    size = states[0].nbytes
    return torch.arange(states.data_ptr(), states.data_ptr() + len(states) * size, size, device=states.device)


def token_scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dt: Tensor,
    beta: Tensor | None,
    weights: DeltaRuleWeights | Mamba2Weights,
    segments: Segments,
    initial_state: Tensor | None,
    device_info: DeviceInfo,
) -> tuple[Tensor, Tensor]:
    """Return the outputs [T, H, V] and each segment's final state, in the bits of decode. They have no gradient.

    `dt` and `beta` are as the projections give them, and Mamba-2 has no `beta`. `initial_state` is [roots, H, V, K].
    """
    out, run = _launcher(query, key, value, dt, beta, weights, device_info, batch_invariant=True)
    final_state = value.new_empty(len(segments.lengths), *value.shape[1:], key.shape[2], dtype=torch.float32)
    targets = _addresses(final_state)
    roots = segments.num_roots
    if initial_state is None:
        sources = torch.full_like(targets[:roots], NO_SLOT)
    else:
        initial_state = initial_state.float().contiguous()
        sources = _addresses(initial_state)
    run(sources, targets, cu_seqlens=segments.cu_seqlens)
    if roots < len(targets):
        run(targets[segments.prefix_ids[roots:]], targets[roots:], cu_seqlens=segments.cu_seqlens[roots:])
    return out, final_state
