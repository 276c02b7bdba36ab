"""Our entry in transformers' experts registry."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.integrations import moe

from ..backends import ops
from ..formats.tensor import QuantisedTensor, rounds_activations, stored_weight
from ..kernels.moe import fused_moe_ref
from ..kernels.operands import Activation, Lora, Projection
from ..messages import say_once
from .peers import ALONE, Peers

IMPLEMENTATION = "trainer_ext"


class Recorded(NamedTuple):
    """For a layer that goes into CUDA graphs. The experts skip the rows that `padding` [tokens, 1] marks.

    `before_output` is called between what their backward needs and what only their output does.
    """

    padding: Tensor
    before_output: Callable[[], None] | None = None


_recorded: ContextVar[Recorded | None] = ContextVar("recorded", default=None)


@contextmanager
def recorded(how: Recorded | None) -> Iterator[None]:
    token = _recorded.set(how)
    try:
        yield
    finally:
        _recorded.reset(token)


def is_experts(module: nn.Module) -> bool:
    """Whether the module takes its forward from the registry."""
    return "is_concatenated" in vars(module) and "has_gate" in vars(module)


def experts_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    return ((name, module) for name, module in model.named_modules() if is_experts(module))


def weight_names(module: nn.Module) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def peers_of(model: nn.Module) -> Peers:
    """The processes that divide the experts of a model, or of one layer."""
    return next((vars(module).get("peers", ALONE) for _, module in experts_modules(model)), ALONE)


def expert_count(module: nn.Module) -> int:
    """Those in other processes included."""
    return len(module.get_parameter("down_proj")) * peers_of(module).size


def fused_activation(module: nn.Module) -> Activation | None:
    """The module's activation if the kernels fuse it. A gate of the family's own is never taken for SwiGLU."""
    gate, act = type(module)._apply_gate, getattr(module, "act_fn", None)  # type: ignore[attr-defined]
    if module.has_post_expert_norm:
        return None
    if not module.has_gate:
        return Activation("relu2") if type(act).__name__ == "ReLUSquaredActivation" else None
    if gate is moe._default_apply_gate:
        return Activation("swiglu") if isinstance(act, nn.SiLU | SiLUActivation) else None
    if gate.__qualname__ == "GptOssExperts._apply_gate":
        return Activation("clamped", float(module.alpha), float(module.limit))  # type: ignore[arg-type]
    return None


def experts_forward(
    self: nn.Module, x: Tensor, ids: Tensor, weights: Tensor, adapters: dict[str, Lora] | None = None
) -> Tensor:
    """`adapters`, by parameter name, come from the wrappers in `lora.py`."""
    own = partial(_own_experts, self, adapters or {})
    if peers := vars(self).get("peers"):
        return peers.exchange(own, len(self.get_parameter("down_proj")), x, ids, weights)
    return own(x, ids, weights)


def _own_experts(self: nn.Module, adapters: dict[str, Lora], x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    names = weight_names(self)
    base = [getattr(self, name) for name in names]
    biases = [getattr(self, f"{name}_bias") if self.has_bias else None for name in names]
    trained = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in base + biases)
    if trained and not adapters and not any(isinstance(weight, QuantisedTensor) for weight in base):
        say_once("The expert weights themselves are trained, so the update uses transformers' experts function.")
        return moe.auto_experts_forward(self, x, ids, weights)

    up, down = (
        Projection(stored_weight(weight, bool(self.is_transposed)), adapters.get(name), bias)
        for name, weight, bias in zip(names, base, biases, strict=True)
    )
    rows, activation, rounded = x.to(base[0].dtype), fused_activation(self), rounds_activations(base[0])
    with torch.autocast(x.device.type, enabled=False):
        if activation and not trained:
            if how := _recorded.get():
                ids = ids.masked_fill(how.padding, len(base[0]))
            return ops.fused_moe(rows, ids, weights, up, down, activation, rounded, how and how.before_output).to(
                x.dtype
            )
        reason = "its own weights or biases are trained" if trained else "the kernels do not fuse its activation"
        say_once(f"{type(self).__name__} runs on a slower PyTorch loop, because {reason}.")
        gate = self._apply_gate if self.has_gate else self.act_fn
        finish = self._apply_post_expert_norm if self.has_post_expert_norm else None
        return fused_moe_ref.fused_moe(rows, ids, weights, up, down, gate, rounded, finish).to(x.dtype)  # type: ignore[arg-type]


def use_our_experts(model: nn.Module) -> None:
    moe.ExpertsInterface.register(IMPLEMENTATION, experts_forward)
    # The model's own setter skips classes whose source file it cannot read, and would do so silently.
    found = dict(experts_modules(model))
    for name, module in found.items():
        module.config._experts_implementation_internal = IMPLEMENTATION  # type: ignore[union-attr]
        # A Hub kernel in place of a block's forward would read the weights itself, and skip the adapters.
        for owner in (module, model.get_submodule(name.replace(".base_layer", "").rpartition(".")[0])):
            if not hasattr(owner, "_hf_hook"):
                vars(owner).pop("forward", None)
    if not found and any("expert" in name for name, _ in model.named_parameters()):
        say_once(f"{type(model).__name__} is not in transformers' experts registry, so its own slower experts run.")
