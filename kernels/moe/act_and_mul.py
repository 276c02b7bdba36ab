"""A dense MLP's activation in one launch, with its backward pass. `operands.Activation` is the reference."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..finish_sum import load_row, split_stride
from ..int_math import cdiv
from ..launch import gdc_launch_dependents_and_wait, gdc_wait_and_launch_dependents, launch, pdl_options
from ..operands import Activation, DeviceInfo, needs_grad
from ..pending_sum import PendingSum
from .activation import activate

BLOCK_N = 1024
PENDING_BLOCK_N = 256


@triton.jit
def _act_and_mul_kernel(
    gate_ptr,  # [T, N], with rows `stride` apart
    up_ptr,  # The same, or None if ungated
    out_ptr,  # Output in forward, [T, N]
    grad_out_ptr,  # Input in backward, [T, N]. None selects forward.
    grad_gate_ptr,  # This and the next are the outputs in backward, [T, N].
    grad_up_ptr,
    N,
    stride,
    ACTIVATION: tl.constexpr,
    BLOCK_N: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Compute the activation in fp32, or the gradients of its inputs.

    Grid: (T, N blocks). One program handles BLOCK_N columns of one token. PDL: waits at the start.
    """
    gdc_wait_and_launch_dependents(USE_PDL)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask = columns < N
    gate = tl.load(gate_ptr + token * stride + columns, mask, other=0.0).to(tl.float32)
    up = gate
    if up_ptr is not None:
        up = tl.load(up_ptr + token * stride + columns, mask, other=0.0).to(tl.float32)
    value, d_gate, d_up = activate(gate, up, ACTIVATION)
    offsets = token * N + columns
    if grad_out_ptr is None:
        tl.store(out_ptr + offsets, value, mask)
    else:
        grad_out = tl.load(grad_out_ptr + offsets, mask, other=0.0).to(tl.float32)
        tl.store(grad_gate_ptr + offsets, grad_out * d_gate, mask)
        if up_ptr is not None:
            tl.store(grad_up_ptr + offsets, grad_out * d_up, mask)


def _launch(
    gate: Tensor,
    up: Tensor | None,
    activation: Activation,
    device_info: DeviceInfo,
    *,
    out: Tensor | None = None,
    grad_out: Tensor | None = None,
    grad_gate: Tensor | None = None,
    grad_up: Tensor | None = None,
) -> None:
    num_tokens, n = gate.shape
    launch(_act_and_mul_kernel, num_tokens, cdiv(n, BLOCK_N))(
        gate_ptr=gate,
        up_ptr=up,
        out_ptr=out,
        grad_out_ptr=grad_out,
        grad_gate_ptr=grad_gate,
        grad_up_ptr=grad_up,
        N=n,
        stride=gate.stride(0),
        ACTIVATION=activation,
        BLOCK_N=BLOCK_N,
        **pdl_options(device_info.hopper),
    )


def _forward(gate: Tensor, up: Tensor | None, activation: Activation, device_info: DeviceInfo) -> Tensor:
    out = gate.new_empty(gate.shape)
    _launch(gate, up, activation, device_info, out=out)
    return out


class _ActAndMul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor | None, activation: Activation, device_info: DeviceInfo) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.constants = activation, device_info
        return _forward(gate, up, activation, device_info)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        grad_gate = gate.new_empty(gate.shape)
        grad_up = None if up is None else torch.empty_like(grad_gate)
        _launch(gate, up, *ctx.constants, grad_out=grad_output.contiguous(), grad_gate=grad_gate, grad_up=grad_up)
        return grad_gate, grad_up, None, None


def act_and_mul(gate: Tensor, up: Tensor | None, activation: Activation, device_info: DeviceInfo) -> Tensor:
    """Apply the activation to `gate` and `up` [T, N], which may be the halves of one tensor. Ungated, `up` is None."""
    assert activation.gated == (up is not None)
    if gate.stride(1) != 1 or (up is not None and up.stride() != gate.stride()):
        gate = gate.contiguous()
        up = None if up is None else up.contiguous()
    if needs_grad(gate, up):
        return _ActAndMul.apply(gate, up, activation, device_info)
    return _forward(gate, up, activation, device_info)


@triton.jit
def _activate_pending_kernel(
    partials_ptr,  # [NUM_SPLITS, rows, N], or 2 * N wide under a gated activation
    out_ptr,  # [rows, N]
    N,
    split_stride,
    NUM_SPLITS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_N: tl.constexpr,
    USE_PDL: tl.constexpr,
):
    """Add up a projection's partial sums, and compute the activation in fp32.

    Grid: (rows, N blocks). One program handles BLOCK_N columns of one row. PDL: waits before its first load.
    """
    dtype: tl.constexpr = out_ptr.dtype.element_ty
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask = columns < N
    if ACTIVATION.layout == "interleaved":
        gate_ptrs = partials_ptr + 2 * (row * N + columns)
        up_ptrs = gate_ptrs + 1
    else:
        gate_ptrs = partials_ptr + (1 if ACTIVATION.layout == "ungated" else 2) * row * N + columns
        up_ptrs = gate_ptrs + N
    gdc_launch_dependents_and_wait(USE_PDL)
    gate = load_row(gate_ptrs, mask, split_stride, NUM_SPLITS, dtype)
    up = gate if ACTIVATION.layout == "ungated" else load_row(up_ptrs, mask, split_stride, NUM_SPLITS, dtype)
    value, _, _ = activate(gate, up, ACTIVATION)
    tl.store(out_ptr + row * N + columns, value, mask)


def activate_pending(preact: PendingSum, activation: Activation, device_info: DeviceInfo) -> Tensor:
    """Apply the activation to a contiguous projection that has both gate and up, without gradients."""
    num_splits, num_rows, width = preact.partials.shape
    n = width // 2 if activation.gated else width
    out = preact.partials.new_empty(num_rows, n, dtype=preact.dtype)
    launch(_activate_pending_kernel, num_rows, cdiv(n, PENDING_BLOCK_N))(
        partials_ptr=preact.partials,
        out_ptr=out,
        N=n,
        split_stride=split_stride(preact),
        NUM_SPLITS=num_splits,
        ACTIVATION=activation,
        BLOCK_N=PENDING_BLOCK_N,
        **pdl_options(device_info.hopper),
    )
    return out
