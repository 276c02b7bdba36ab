"""Launch a projection on the kernel that the selector chooses: its activation quantization, LoRA shrink and GEMM."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from ..moe.permute import SortedTokens
from ..operands import Activation, DeviceInfo, Lora, Projection, Weight
from ..quant.quant import quantize_activations
from .config import W8A8_ROLES, GemmConfig, GemmProblem, GemmRole, fuses_lora_shrink
from .grouped import grouped_gemm
from .hopper.support import has_hopper_layout
from .lora_shrink import shrink_launch
from .ready_counters import NO_COUNTERS, ReadyCounters
from .selector import GemmSelector
from .split_k import split_k_gemm


class GemmOutput(NamedTuple):
    """A projection's result, and what its backward pass needs if that was asked for."""

    out: Tensor
    preact: Tensor | None  # The activation's input.
    lora_shrunk: Tensor | None  # `scale * x @ a.T`


@cache
def _hopper() -> ModuleType:
    """Import the Hopper kernel. Gluon is experimental, so other GPUs do not depend on it."""
    from .hopper import kernel

    return kernel


def gemm_problem(
    role: GemmRole,
    m: int,
    dtype: torch.dtype,
    projection: Projection,
    activation: Activation | None,
    device_info: DeviceInfo,
) -> GemmProblem:
    """Describe a projection of `m` rows of `dtype`."""
    weight, _, bias = projection
    rank = projection.lora_rank
    hopper_layout = device_info.hopper and has_hopper_layout(weight)
    return GemmProblem(
        role, m, weight.shape, weight.format, weight.parts, dtype, rank, bias is not None, activation, hopper_layout
    )


def _num_rows(x: Tensor, sorted_tokens: SortedTokens | None) -> int:
    """Return a GEMM's M: the tokens of a dense layer, or the token-expert pairs."""
    return x.shape[0] if sorted_tokens is None else sorted_tokens.sorted_ids.shape[0]


def _already_finished() -> None:
    """The second phase of a GEMM that ran whole in the first."""


def _launch_shrink(
    role: GemmRole,
    x: Tensor,
    lora: Lora,
    out: Tensor,
    sorted_tokens: SortedTokens | None,
    main: GemmConfig,
    device_info: DeviceInfo,
    ready: ReadyCounters,
) -> None:
    """Launch the LoRA shrink for a GEMM with the config `main`."""
    m, rank = out.shape
    config, max_registers = shrink_launch(main, rank, x.itemsize, m / len(lora.a), role.dense)
    grouped_gemm(
        x,
        Weight(lora.a),
        out,
        sorted_tokens,
        config,
        device_info,
        gather=role.gather,
        out_scale=lora.scale,
        max_registers=max_registers,
        x_ready=ready.x,
        out_ready=ready.lora_shrunk,
    )


def begin_gemm(
    role: GemmRole,
    x: Tensor,
    projection: Projection,
    sorted_tokens: SortedTokens | None,
    config: GemmConfig,
    device_info: DeviceInfo,
    activation: Activation | None = None,
    save_for_backward: bool = False,
    ready: ReadyCounters = NO_COUNTERS,
) -> tuple[GemmOutput, Callable[[], None]]:
    """Launch a projection up to its LoRA shrink. Return its outputs, and the call that launches the rest.

    `lora_shrunk` is filled now, and `out` and `preact` by that call. `x` and the adapter must be contiguous. With no
    `sorted_tokens`, the layer is dense. Only the Hopper kernel takes `ready`.
    """
    weight, lora, bias = projection
    _, n, weight_columns = weight.shape
    if role.transposed:
        n = weight_columns
        bias = None
        lora = lora.transposed() if lora else None
    m = _num_rows(x, sorted_tokens)
    rank = projection.lora_rank
    out = x.new_empty(m, n // 2 if activation and activation.gated else n)
    # A gathering GEMM follows `moe_permute`, which does not write x.
    x_fp8 = quantize_activations(x, device_info, defer_wait=role.gather) if role.w8a8 else None

    if config.kernel == "split_k":
        lora_shrunk = x.new_empty(m, rank) if lora and save_for_backward else None
        split_k_gemm(x, projection, out, config, device_info, x_fp8=x_fp8, lora_shrunk=lora_shrunk)
        return GemmOutput(out, None, lora_shrunk), _already_finished

    preact = x.new_empty(m, n) if activation and save_for_backward else None
    fused_shrink = lora is not None and fuses_lora_shrink(config, weight.format, rank)
    lora_shrunk = None
    if lora and not fused_shrink:
        lora_shrunk = x.new_empty(m, rank)
        _launch_shrink(role, x, lora, lora_shrunk, sorted_tokens, config, device_info, ready)
    elif lora and save_for_backward:
        lora_shrunk = x.new_empty(m, rank)

    if config.kernel == "hopper":
        finish = partial(
            _hopper().hopper_gemm,
            x if x_fp8 is None else x_fp8,
            weight,
            out,
            sorted_tokens,
            config,
            device_info,
            gather=role.gather,
            transposed=role.transposed,
            activation=activation,
            bias=bias,
            lora_b=lora.b if lora else None,
            lora_shrunk=lora_shrunk,
            preact=preact,
            input_ready=ready.lora_shrunk if lora else ready.x,
            out_ready=ready.out,
        )
    else:
        finish = partial(
            grouped_gemm,
            x,
            weight,
            out,
            sorted_tokens,
            config,
            device_info,
            gather=role.gather,
            transposed=role.transposed,
            activation=activation,
            x_fp8=x_fp8,
            bias=bias,
            lora_a=lora.a if lora and fused_shrink else None,
            lora_b=lora.b if lora else None,
            lora_shrunk=lora_shrunk,
            lora_scale=lora.scale if lora else None,
            preact=preact,
            defer_wait=lora is not None and not fused_shrink,
        )
    output = GemmOutput(out, preact, lora_shrunk)
    if fused_shrink:
        finish()
        return output, _already_finished
    return output, finish


@dataclass(frozen=True)
class GemmDispatcher:
    """Runs the GEMMs of one layer shape on one device."""

    selector: GemmSelector
    device_info: DeviceInfo  # Of the GPU that runs them, even if the selector chooses as for another.
    fp8_activations: bool = False  # Run forward GEMMs over FP8 weights as W8A8.

    def select(
        self, role: GemmRole, m: int, dtype: torch.dtype, projection: Projection, activation: Activation | None = None
    ) -> GemmConfig:
        """Return the kernel and config for `m` rows of `dtype`."""
        return self.selector.select(gemm_problem(role, m, dtype, projection, activation, self.device_info))

    def role_for(self, role: GemmRole, projection: Projection) -> GemmRole:
        """Return `role`, or its W8A8 twin where the projection runs as that."""
        is_w8a8 = self.fp8_activations and projection.weight.format == "fp8" and not role.transposed
        return W8A8_ROLES[role.name] if is_w8a8 else role

    def run(
        self,
        role: GemmRole,
        x: Tensor,
        projection: Projection,
        sorted_tokens: SortedTokens | None = None,
        save_for_backward: bool = False,
    ) -> GemmOutput:
        """Select the config, and launch the whole of a projection that has no activation."""
        role = self.role_for(role, projection)
        config = self.select(role, _num_rows(x, sorted_tokens), x.dtype, projection)
        output, finish = begin_gemm(
            role, x, projection, sorted_tokens, config, self.device_info, save_for_backward=save_for_backward
        )
        finish()
        return output
