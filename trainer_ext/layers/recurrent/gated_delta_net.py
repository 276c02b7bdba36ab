"""The gated delta net: projections, a short convolution, the gated delta rule and a gated norm for each head."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...kernels.recurrent.conv_ref import Conv
from ...kernels.recurrent.gated_norm_ref import GatedNorm
from ...kernels.recurrent.segments import Segments
from ...kernels.recurrent.slots_ref import SlotStates, StateSpec
from ...kernels.recurrent.state_update_ref import DeltaRuleWeights
from ...platforms import ops, recurrent_ops, scan_ops
from ..overrides import HFModule
from .gated_norm import can_fuse_norm
from .op import RecurrentOp, States, given_states


class GatedDeltaRuleOp(RecurrentOp):
    """From `qkv` [T, 2 key_dim + value_dim], and `a` and `b` [T, value heads], to [T, value heads, head_v_dim]."""

    def state_specs(self) -> tuple[StateSpec, ...]:
        module = self.module
        shape = module.num_v_heads, module.head_v_dim, module.head_k_dim
        return self._conv().state_spec(), StateSpec(shape, torch.float32)

    def parameters(self) -> list[Tensor]:
        return [*self._conv().parameters(), *self._weights()]

    def empty_output(self, *inputs: Tensor) -> Tensor:
        return inputs[0].new_empty(len(inputs[0]), self.module.num_v_heads, self.module.head_v_dim)

    def forward(
        self, segments: Segments, *inputs: Tensor, initial_states: States = (), output_final_states: bool = False
    ) -> tuple[Tensor, States]:
        qkv, a, b = inputs
        conv_state, state = initial_states or (None, None)
        parts, conv_state = recurrent_ops.causal_conv(
            qkv, self._conv(), self._widths(), segments, conv_state, output_final_states
        )
        q, k, v = self._by_head(*parts)
        weights = self._weights()

        def chunked() -> tuple[Tensor, Tensor | None]:
            return scan_ops.gated_delta_rule(q, k, v, *weights.gates(a, b), segments, state, output_final_states)

        if self.batch_invariant:
            out, final = scan_ops.batch_invariant_scan(
                q, k, v, a, b, weights, segments, state, output_final_states, chunked
            )
        else:
            out, final = chunked()
        return out, given_states(conv_state, final)

    def decode(self, states: tuple[SlotStates, ...], *inputs: Tensor) -> Tensor:
        qkv, a, b = inputs
        conv_states, rule_states = states
        qkv = recurrent_ops.causal_conv_update(qkv, self._conv(), conv_states)
        q, k, v = self._by_head(*qkv.split(list(self._widths()), 1))
        return recurrent_ops.delta_rule_update(q, k, v, a, b, self._weights(), rule_states, self.batch_invariant)

    def _conv(self) -> Conv:
        return Conv(self.module.conv1d.weight, self.module.conv1d.bias, silu=True)

    def _weights(self) -> DeltaRuleWeights:
        return DeltaRuleWeights(self.module.A_log, self.module.dt_bias)

    def _widths(self) -> tuple[int, int, int]:
        return self.module.key_dim, self.module.key_dim, self.module.value_dim

    def _by_head(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        key_heads = self.module.num_k_heads, -1
        return q.unflatten(1, key_heads), k.unflatten(1, key_heads), v.unflatten(1, (self.module.num_v_heads, -1))


def gated_delta_net(op: GatedDeltaRuleOp, recurrence: Callable[..., Tensor], x: Tensor) -> Tensor:
    module = op.module
    qkv, z, b, a = _project(module, x)
    out = recurrence(op, qkv, a, b)
    norm = module.norm
    if can_fuse_norm(norm):
        gated = GatedNorm(norm.weight, norm.variance_epsilon, module.head_v_dim, sigmoid=norm.activation == "sigmoid")
        out = recurrent_ops.gated_rms_norm(out.flatten(1), z, gated)
    else:
        out = norm(out.flatten(0, 1), z.reshape(-1, module.head_v_dim)).view(len(x), -1)
    return module.out_proj(out)


def _project(module: HFModule, x: Tensor) -> list[Tensor]:
    """Return qkv, z, b and a, each [T, width]."""
    if "in_proj_qkv" in module._modules:
        return ops.run_on_parallel_streams(x, module.in_proj_qkv, module.in_proj_z, module.in_proj_b, module.in_proj_a)
    # Two projections, whose outputs are interleaved by key head.
    qkvz, ba = ops.run_on_parallel_streams(x, module.in_proj_qkvz, module.in_proj_ba)
    key_heads = module.num_k_heads, -1
    value_width = module.value_dim // module.num_k_heads
    q, k, v, z = qkvz.unflatten(1, key_heads).split([module.head_k_dim] * 2 + [value_width] * 2, 2)
    b, a = ba.unflatten(1, key_heads).chunk(2, 2)
    return [torch.cat([q.flatten(1), k.flatten(1), v.flatten(1)], 1), z.flatten(1), b.flatten(1), a.flatten(1)]
