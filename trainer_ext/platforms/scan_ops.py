"""The chunked scans of recurrent layers, each sent to its kernels or its reference as in `ops.py`.

`kernels/recurrent/scan_ref.py` gives the recurrence and the letters of the shapes. States are fp32. `initial_state` is
[roots, H, V, K], or None for zeros, and the final states are [segments, H, V, K]. Every tensor gets its gradient.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..kernels.operands import needs_grad
from ..kernels.recurrent import scan_ref
from ..kernels.recurrent.segments import Segments
from ..kernels.recurrent.state_update_ref import DeltaRuleWeights, Mamba2Weights
from . import ops


def gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    segments: Segments,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Run the gated delta rule, and return its outputs [T, H, V] and the final states, if asked for.

    `query` and `key` are [T, G, K]. They are L2-normalized here, and the query is divided by sqrt(K). `value` is
    [T, H, V], and `log_decay` and `beta` are [T, H].
    """
    return _chunk_scan(query, key, value, log_decay, beta, None, initial_state, segments, output_final_state)


def mamba2(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    segments: Segments,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Run Mamba-2's selective scan, and return its outputs [T, H, V] and the final states, if asked for.

    `x` is [T, H, V], `dt` is [T, H] after its softplus and clamp, `B` and `C` are [T, G, K], and `A` and `D` are [H].
    """
    return _chunk_scan(C, B, x, dt.float() * A, dt, D, initial_state, segments, output_final_state)


class _WithValue(torch.autograd.Function):
    """Give `value` the gradient of `approximation`, which is the same function but for its rounding."""

    @staticmethod
    def forward(ctx: Any, approximation: Tensor, value: Tensor) -> Tensor:
        return value

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def batch_invariant_scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dt: Tensor,
    beta: Tensor | None,
    weights: DeltaRuleWeights | Mamba2Weights,
    segments: Segments,
    initial_state: Tensor | None,
    output_final_state: bool,
    chunked: Callable[[], tuple[Tensor, Tensor | None]],
) -> tuple[Tensor, Tensor | None]:
    """Return what `chunked`, one of the scans above, does, but in the bits of decode. It runs only for its gradients.

    `dt` and `beta` are as the projections give them, and Mamba-2 has no `beta`.
    """
    if not ops.uses_triton(value.device):
        return chunked()
    from ..kernels.recurrent.state_update import token_scan

    device_info = ops.kernel_device_info(value.device)
    with torch.accelerator.device_index(value.device.index):
        out, state = token_scan(query, key, value, dt, beta, weights, segments, initial_state, device_info)
    parameters = [each for each in weights if isinstance(each, Tensor)]
    if needs_grad(query, key, value, dt, beta, initial_state, *parameters):
        chunked_out, chunked_state = chunked()
        out = _WithValue.apply(chunked_out, out)
        if output_final_state:
            state = _WithValue.apply(chunked_state, state)
    return out, state if output_final_state else None


def _chunk_scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    skip: Tensor | None,
    initial_state: Tensor | None,
    segments: Segments,
    output_final_state: bool,
) -> tuple[Tensor, Tensor | None]:
    arguments = query, key, value, log_decay, beta, skip, initial_state, segments, output_final_state
    if not ops.uses_triton(value.device):
        return scan_ref.chunk_scan(*arguments)
    from ..kernels.recurrent.scan import chunk_scan as op

    with torch.accelerator.device_index(value.device.index):
        return op(*arguments, ops.kernel_device_info(value.device))
