"""The Mamba-2 mixer: one projection, a short convolution, the selective scan and a gated norm for each group."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...kernels.recurrent.conv_ref import Conv
from ...kernels.recurrent.gated_norm_ref import GatedNorm
from ...kernels.recurrent.segments import Segments
from ...kernels.recurrent.slots_ref import SlotStates, StateSpec
from ...kernels.recurrent.state_update_ref import Mamba2Weights
from ...platforms import recurrent_ops, scan_ops
from .gated_norm import can_fuse_norm
from .op import RecurrentOp, States, given_states


class Mamba2Op(RecurrentOp):
    """From `xBC` [T, conv_dim] and `dt` [T, heads] to [T, heads, head_dim].

    Decode limits the time step as the scan does. transformers' own decode does not, and so samples from another policy
    than the one that it trains.
    """

    def state_specs(self) -> tuple[StateSpec, ...]:
        module = self.module
        shape = module.num_heads, module.head_dim, module.ssm_state_size
        return self._conv().state_spec(), StateSpec(shape, torch.float32)

    def parameters(self) -> list[Tensor]:
        return [*self._conv().parameters(), self.module.A_log, self.module.dt_bias, self.module.D]

    def empty_output(self, *inputs: Tensor) -> Tensor:
        return inputs[0].new_empty(len(inputs[0]), self.module.num_heads, self.module.head_dim)

    def forward(
        self, segments: Segments, *inputs: Tensor, initial_states: States = (), output_final_states: bool = False
    ) -> tuple[Tensor, States]:
        xBC, dt = inputs
        conv_state, state = initial_states or (None, None)
        parts, conv_state = recurrent_ops.causal_conv(
            xBC, self._conv(), self._widths(), segments, conv_state, output_final_states
        )
        x, B, C = self._by_head(*parts)
        weights = self._weights()

        def chunked() -> tuple[Tensor, Tensor | None]:
            step = weights.time_step(dt)
            return scan_ops.mamba2(x, step, weights.A(), B, C, weights.D, segments, state, output_final_states)

        if self.batch_invariant:
            out, final = scan_ops.batch_invariant_scan(
                C, B, x, dt, None, weights, segments, state, output_final_states, chunked
            )
        else:
            out, final = chunked()
        return out, given_states(conv_state, final)

    def decode(self, states: tuple[SlotStates, ...], *inputs: Tensor) -> Tensor:
        xBC, dt = inputs
        conv_states, ssm_states = states
        xBC = recurrent_ops.causal_conv_update(xBC, self._conv(), conv_states)
        x, B, C = self._by_head(*xBC.split(list(self._widths()), 1))
        return recurrent_ops.mamba2_update(x, B, C, dt, self._weights(), ssm_states, self.batch_invariant)

    def _conv(self) -> Conv:
        return Conv(self.module.conv1d.weight, self.module.conv1d.bias, silu=True)

    def _weights(self) -> Mamba2Weights:
        module = self.module
        low, high = module.time_step_limit or (0, torch.inf)
        return Mamba2Weights(module.A_log, module.dt_bias, module.D, (float(low), float(high)))

    def _widths(self) -> tuple[int, int, int]:
        state_width = self.module.n_groups * self.module.ssm_state_size
        return self.module.intermediate_size, state_width, state_width

    def _by_head(self, x: Tensor, B: Tensor, C: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        groups = self.module.n_groups, -1
        return x.unflatten(1, (self.module.num_heads, -1)), B.unflatten(1, groups), C.unflatten(1, groups)


def mamba2_mixer(op: Mamba2Op, recurrence: Callable[..., Tensor], x: Tensor) -> Tensor:
    module = op.module
    gate, xBC, dt = module.in_proj(x).split([module.intermediate_size, module.conv_dim, module.num_heads], 1)
    out = recurrence(op, xBC, dt).flatten(1)
    norm = module.norm
    if can_fuse_norm(norm):
        gated = GatedNorm(norm.weight, norm.variance_epsilon, norm.group_size, gate_first=True)
        out = recurrent_ops.gated_rms_norm(out, gate, gated)
    else:
        out = norm(out, gate)
    return module.out_proj(out.to(x.dtype))
