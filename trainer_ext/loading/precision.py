"""Keep every trained weight in fp32. In 16 bits, most of an optimizer's updates are rounded away."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer


def upcast_trained_weights(model: PreTrainedModel) -> None:
    """Turn the trained 16-bit weights of a base model, which may hold adapters, into fp32 ones, in place.

    The frozen weights and the activations keep their dtype, unless the model's first weight is trained. That one
    sets `model.dtype`, so all of the model then becomes fp32.
    """
    first = next(model.parameters())
    if first.requires_grad and _is_16_bit(first):
        upcast_model(model)
        return
    adapters = set(getattr(model, "peft_config", ()))
    head = model.get_output_embeddings()
    head_modules = set() if head is None else set(head.modules())
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    blocks = {module: block for layer in layers for block in layer.children() for module in block.modules()}
    upcast = []
    casts: dict[nn.Module, _CastWeights] = {}
    for path, module in model.named_modules():
        for name, weight in module.named_parameters(recurse=False):
            parts = [*path.split("."), name]
            # A frozen copy, such as GRPO's reference, has to compute as the trained one does.
            if not _is_16_bit(weight) or not (weight.requires_grad or "modules_to_save" in parts):
                continue
            upcast.append(weight)
            if adapters.intersection(parts) and "modules_to_save" not in parts:
                continue  # PEFT's layers cast around their own factors.
            # Activation checkpointing recomputes a layer without its hooks, and with those of its blocks.
            if isinstance(module, nn.Embedding | GradientCheckpointingLayer):
                module.register_forward_hook(_CastOutput(first))
            elif module in head_modules and _is_uniformly_trained(module):
                module.register_forward_pre_hook(cast_input_to_weight)
            else:
                for scope in {blocks.get(module, module), module}:
                    casts.setdefault(scope, _CastWeights(first)).weights.append(weight)
    for weight in upcast:
        weight.data = weight.data.float()
    for module, cast in casts.items():
        module.register_forward_pre_hook(cast.enter)
        module.register_forward_hook(cast.leave, always_call=True)


def upcast_model(model: PreTrainedModel) -> None:
    """Turn all of a model into fp32, in place."""
    model.float()
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            module.config.dtype = torch.float32


def _is_16_bit(weight: Tensor) -> bool:
    return weight.dtype in (torch.bfloat16, torch.float16)


def _is_uniformly_trained(module: nn.Module) -> bool:
    return len({weight.requires_grad for weight in module.parameters(recurse=False)}) == 1


def cast_input_to_weight(head: nn.Linear, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Run the head in fp32, as the update does, which reads its weight directly."""
    return args[0].to(head.weight.dtype), *args[1:]


class _CastOutput:
    """Casts a module's result, such as the rows that an embedding looked up: far less work than casting its table.

    Like `_CastWeights`, it takes its dtype from a frozen weight, so that it follows `model.to`.
    """

    def __init__(self, frozen: Tensor) -> None:
        self.frozen = frozen

    def __call__(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        return output.to(self.frozen.dtype) if isinstance(output, Tensor) else output


class _CastWeights:
    """Shows a module's fp32 `weights` in the model's dtype during its forward. Their gradients come back in fp32.

    It also goes on the attention or MLP block around a weight, which may read it without calling its module. The casts
    are instance attributes, which hide the parameters from a forward and not from `state_dict` or the optimizer.
    """

    def __init__(self, frozen: Tensor) -> None:
        self.frozen = frozen
        self.weights: list[Tensor] = []
        self.shown: list[tuple[nn.Module, str]] = []

    def enter(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        # The weights are looked up on each call, since PEFT and our patches replace the modules that hold them.
        wanted = set(self.weights)
        for owner in module.modules():
            for name, weight in owner.named_parameters(recurse=False):
                if weight in wanted and name not in vars(owner):
                    vars(owner)[name] = weight.to(self.frozen.dtype)
                    self.shown.append((owner, name))

    def leave(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        while self.shown:
            owner, name = self.shown.pop()
            del vars(owner)[name]
