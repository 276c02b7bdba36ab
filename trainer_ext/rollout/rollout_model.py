"""The trainer's own model, in the state that rollouts need: no gradients, dropout or autocast."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..cuda_graphs.guards import all_modules
from ..kernels.operands import Lora
from ..layers.decoder_layer import fused_add_norm_obstacle
from ..layers.experts import expert_count, is_experts
from ..layers.lora import LoraLinear, ParamWrapper
from ..layers.overrides import HFModule, override_of
from ..log import log_once
from ..models.inspection import decoder_layers
from ..models.specs import spec_of


@dataclass(frozen=True)
class RolloutModel:
    """A model for the length of one rollout.

    Attributes:
        lora_weights: For the `ForwardBatch`.
        route_dtype: The smallest type that holds an expert's id.
    """

    base: PreTrainedModel
    modules: list[nn.Module]
    lora_weights: dict[nn.Module, Lora]
    route_dtype: torch.dtype

    def fusable_layers(self) -> list[nn.Module]:
        """Return the decoder layers if decode can fuse their adds with their norms, and otherwise none."""
        layers = decoder_layers(self.base)
        if not (spec_of(self.base.config).fused_add_norm and any(map(override_of, layers))):
            return []  # `patch_model` has said so.
        if reason := fused_add_norm_obstacle(layers):
            log_once(f"Decode does not fuse the residual adds with the norms, because {reason}.")
            return []
        return layers


LayerRunner = Callable[..., Tensor]


@contextmanager
def rollout_mode(model: PreTrainedModel, lora_buffers: dict[int, Lora]) -> Iterator[RolloutModel]:
    """Put the model in eval mode, and copy its adapters once into the layout that the kernels read.

    CUDA graphs hold the addresses in `lora_buffers`, so those are refreshed in place.
    """
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autocast(model.device.type, enabled=False))
        stack.enter_context(torch.accelerator.device_index(model.device.index))
        modules = all_modules(model)
        training = [module for module in modules if module.training]
        stack.callback(_set_training, training, True)
        _set_training(training, False)
        lora_weights: dict[nn.Module, Lora] = {}
        dtype = torch.float32 if model.device.type == "cpu" else model.dtype
        # PEFT's classes are abstract, which makes `isinstance` too slow to ask of every module.
        kinds = {kind for kind in set(map(type, modules)) if issubclass(kind, ParamWrapper | LoraLinear)}
        layers: list[HFModule] = [each for each in modules if type(each) in kinds]
        for index, layer in enumerate(layers):
            lora = layer.active_lora() if isinstance(layer, ParamWrapper) or layer.fusable() else None
            if lora:
                lora_buffers[index] = _copy_into(lora_buffers.get(index), lora, dtype)
                lora_weights[layer] = lora_buffers[index]
        num_experts = max((expert_count(module) for module in modules if is_experts(module)), default=0)
        yield RolloutModel(model, modules, lora_weights, torch.uint8 if num_experts <= 256 else torch.int16)


def _set_training(modules: list[nn.Module], mode: bool) -> None:
    for module in modules:
        vars(module)["training"] = mode  # `nn.Module.__setattr__` takes ten times as long.


def _copy_into(buffer: Lora | None, lora: Lora, dtype: torch.dtype) -> Lora:
    if buffer is None or (buffer.a.shape, buffer.a.device, buffer.a.dtype) != (lora.a.shape, lora.a.device, dtype):
        buffer = Lora(lora.a.new_empty(lora.a.shape, dtype=dtype), lora.b.new_empty(lora.b.shape, dtype=dtype), 0.0)
    return Lora(buffer.a.copy_(lora.a), buffer.b.copy_(lora.b), lora.scale)
