"""The ops of recurrent layers, apart from their scans, each sent to its kernel or its reference as in `ops.py`."""

import torch
from torch import Tensor

from ..kernels.operands import needs_grad
from ..kernels.recurrent import conv_ref, gated_norm_ref, slots_ref, state_update_ref
from ..kernels.recurrent.conv_ref import Conv
from ..kernels.recurrent.gated_norm_ref import GatedNorm
from ..kernels.recurrent.segments import Segments
from ..kernels.recurrent.slots_ref import SlotStates
from ..kernels.recurrent.state_update_ref import DeltaRuleWeights, Mamba2Weights
from ..log import log_once
from . import ops


def read_slots(states: SlotStates) -> Tensor:
    """Return a copy of the states, [rows, *shape]. A row without a slot gets zeros, as a new sequence does."""
    if not ops.uses_triton(states.addresses.device):
        return slots_ref.read_slots(states)
    from ..kernels.recurrent.slots import read_slots as op

    with torch.accelerator.device_index(states.addresses.device.index):
        return op(states)


def write_slots(states: SlotStates, values: Tensor) -> None:
    """Store `values` [rows, *shape] in the slots of the rows that have one."""
    if not ops.uses_triton(values.device):
        return slots_ref.write_slots(states, values)
    from ..kernels.recurrent.slots import write_slots as op

    with torch.accelerator.device_index(values.device.index):
        return op(states, values)


def causal_conv(
    x: Tensor,
    conv: Conv,
    widths: tuple[int, ...],
    segments: Segments,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
) -> tuple[tuple[Tensor, ...], Tensor | None]:
    """Convolve `x` [T, channels]. Return the output split into `widths`, and each segment's final state if asked to."""
    if ops.uses_triton(x.device):
        has_states = initial_state is not None or output_final_state
        if not (needs_grad(conv.weight, conv.bias) or (has_states and needs_grad(x, initial_state))):
            from ..kernels.recurrent.conv import causal_conv as op

            with torch.accelerator.device_index(x.device.index):
                return op(x, conv, widths, segments, initial_state, output_final_state)
        log_once("The convolutions run in PyTorch, which is slower, because their weights or states need gradients.")
    return conv_ref.causal_conv(x, conv, widths, segments, initial_state, output_final_state)


def causal_conv_update(x: Tensor, conv: Conv, states: SlotStates) -> Tensor:
    """Convolve one more token of each row, `x` [rows, channels], and shift it into the row's state."""
    if not ops.uses_triton(x.device):
        return conv_ref.causal_conv_update(x, conv, states)
    from ..kernels.recurrent.conv_update import causal_conv_update as op

    with torch.accelerator.device_index(x.device.index):
        return op(x, conv, states, ops.kernel_device_info(x.device))


def delta_rule_update(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    weights: DeltaRuleWeights,
    states: SlotStates,
    batch_invariant: bool = False,
) -> Tensor:
    """Advance each row's state by one token of the gated delta rule, and return the output."""
    if not ops.uses_triton(v.device):
        return state_update_ref.delta_rule_update(q, k, v, a, b, weights, states)
    from ..kernels.recurrent.state_update import delta_rule_update as op

    with torch.accelerator.device_index(v.device.index):
        return op(q, k, v, a, b, weights, states, ops.kernel_device_info(v.device), batch_invariant)


def mamba2_update(
    x: Tensor,
    B: Tensor,
    C: Tensor,
    dt: Tensor,
    weights: Mamba2Weights,
    states: SlotStates,
    batch_invariant: bool = False,
) -> Tensor:
    """Advance each row's state by one token of Mamba-2, and return the output."""
    if not ops.uses_triton(x.device):
        return state_update_ref.mamba2_update(x, B, C, dt, weights, states)
    from ..kernels.recurrent.state_update import mamba2_update as op

    with torch.accelerator.device_index(x.device.index):
        return op(x, B, C, dt, weights, states, ops.kernel_device_info(x.device), batch_invariant)


def gated_rms_norm(x: Tensor, gate: Tensor, norm: GatedNorm) -> Tensor:
    """Apply a gated RMSNorm with a frozen weight to [T, channels]."""
    if not ops.uses_triton(x.device):
        return gated_norm_ref.gated_rms_norm(x, gate, norm)
    from ..kernels.recurrent.gated_norm import gated_rms_norm as op

    with torch.accelerator.device_index(x.device.index):
        return op(x, gate, norm, ops.kernel_device_info(x.device))
