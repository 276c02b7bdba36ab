"""When a CUDA graph may stand in for some modules. No Python runs in one, and it draws no random numbers."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..kernels.operands import Lora
from ..layers.experts import IMPLEMENTATION, is_experts, kernel_activation
from ..layers.fused_attention import shares_keys_and_values
from ..layers.lora import LoraLinear, ParamWrapper
from ..layers.overrides import HFModule, has_known_forward
from ..layers.quantized_tensor import QuantizedTensor
from ..layers.recompute import checkpoint_function
from ..models.inspection import has_dropout


def all_modules(root: nn.Module) -> list[nn.Module]:
    """Return `root.modules()` breadth first, in a fraction of the time. A shared module may come twice."""
    found = [root]
    for module in found:
        if module._modules:
            found += [child for child in module._modules.values() if child is not None]
    return found


def fingerprint(modules: list[HFModule], lora_weights: Mapping[nn.Module, Lora]) -> list[Any]:
    """Return what a graph of these modules depends on: addresses, and which adapters apply at what scale.

    It is cheap enough to compare before each use.
    """
    guards: list[Any] = list(map(type, modules))
    for module in modules:
        if module._parameters or module._buffers:
            tensors = (*module._parameters.values(), *module._buffers.values())
            guards += [_address(tensor) for tensor in tensors if tensor is not None]
        if lora := lora_weights.get(module):
            guards.append((lora.a.data_ptr(), lora.b.data_ptr(), lora.a.shape, lora.scale))
        elif isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper):
            scaling = repr(getattr(module, "scaling", None))
            guards.append(
                (tuple(module.active_adapters), module.disable_adapters, getattr(module, "merged", False), scaling)
            )
    return guards


def _address(tensor: Tensor) -> int:
    return (tensor.stored.data if isinstance(tensor, QuantizedTensor) else tensor).data_ptr()


def checkpoints_plainly(layer: HFModule) -> bool:
    """Return whether the layer is under activation checkpointing, without offloading or a policy for what to keep."""
    function = checkpoint_function(layer) if layer.gradient_checkpointing and layer.training else None
    return isinstance(function, partial) and function.func is checkpoint and set(function.keywords) <= {"use_reentrant"}


def arguments_obstacle(tensors: list[Tensor], constants: list[Any], num_tokens: int) -> str | None:
    """Return why a graph cannot take a layer's arguments, or None. It takes plain values, and a row for each token."""
    if any(tensor.shape[:2] != (1, num_tokens) for tensor in tensors):
        return "they are passed a tensor that has no row for each token"
    for value in constants:
        if not (value is None or isinstance(value, int | float | str)):
            return f"they are passed a {type(value).__name__}"
    return None


def capture_obstacle(layer: HFModule, submodules: list[HFModule], dtype: torch.dtype) -> str | None:
    """Return why a decoder layer cannot be captured on hidden states of `dtype`, or None."""
    for name, weight in layer.named_parameters():
        if ".lora_" in name:
            continue
        if weight.requires_grad and layer.training:
            return "weights besides the adapters are trained"
        # Graphs run without autocast. Only a matmul would miss it: norms and routers cast their own weights.
        owner = layer.get_submodule(name.rpartition(".")[0])
        if weight.dtype != dtype and (isinstance(owner, nn.Linear) or is_experts(owner)):
            return "the weights differ in dtype"
    if layer.training and has_dropout(layer):
        return "they have dropout or jitter"
    for module in submodules:
        kind = type(module)
        if not has_known_forward(module):
            return f"they hold a {kind.__module__}.{kind.__name__} with a forward that is not known"
        if shares_keys_and_values(module):
            return "they share keys and values"
        if isinstance(module, BaseTunerLayer) and not _is_plain_lora(module):
            return "an adapter is not plain LoRA"
        if is_experts(module):
            on_our_kernels = kernel_activation(module) and module.config._experts_implementation == IMPLEMENTATION
            if not on_our_kernels or "expert_group" in vars(module):
                return "their experts do not run on this GPU's kernels alone"
    return None


def _is_plain_lora(module: BaseTunerLayer) -> bool:
    """Return whether the kernels add the layer's adapters, or they are switched off."""
    if isinstance(module, LoraLinear):
        return module.fusable() or (module.disable_adapters and not module.merged)
    return isinstance(module, ParamWrapper)
