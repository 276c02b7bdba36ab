"""Put a model's decoder layers under FSDP2, each as soon as its weights are read."""

from typing import Any

import torch
from torch import distributed as dist
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from ..errors import InputError
from ..layers.quantized_tensor import QuantizedTensor
from .fsdp_layers import Codes, Shard

DEFERRED_READS = (
    "_unread_weights"  # On a model: (module, function) pairs, each of which reads one weight of the module.
)


def fsdp_units(model: Any) -> list[Any]:
    """Every forward runs each of these once, as FSDP needs. A vision tower's layers are not among them."""
    layers: list[Any] = []
    inside: set[nn.Module] = set()
    for module in model.get_decoder().modules():
        named = type(module).__name__ in (model._no_split_modules or ())
        if module not in inside and (named or isinstance(module, GradientCheckpointingLayer)):
            layers.append(module)
            inside.update(module.modules())
    if not layers:
        raise InputError(f"{type(model).__name__} does not name its decoder layers, so FSDP cannot shard them.")
    return layers


def shard(model: Any, device: torch.device) -> None:
    """`model` has its adapter. The layers' frozen matrices and LoRA factors are sharded, and the rest stays whole."""
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    base, mesh = model.get_base_model(), DeviceMesh.from_group(dist.group.WORLD, device.type)  # type: ignore[arg-type]
    unread, layers = vars(base).pop(DEFERRED_READS, []), fsdp_units(base)
    for layer in layers:
        inside = set(layer.modules())
        for read in (read for module, read in unread if module in inside):
            read()
        _shard_layer(layer.to(device), mesh)
    for module in set(model.modules()) - {module for layer in layers for module in layer.modules()}:
        module._apply(lambda tensor: tensor.to(device), recurse=False)
    rest = {weight for weight in model.parameters() if not is_sharded(weight)}
    # accelerate leaves a model alone if its root is already FSDP's.
    fully_shard(model, mesh=mesh, ignored_params=rest)


def is_sharded(weight: torch.Tensor) -> bool:
    from torch.distributed.tensor import DTensor

    return isinstance(weight, DTensor)


def _shard_layer(layer: Any, mesh: Any) -> None:
    from torch.distributed.fsdp import fully_shard

    for name, weight in layer.named_parameters():
        if isinstance(weight, QuantizedTensor) and not weight.codes.numel():
            raise InputError(f"The adapter copies {name} before FSDP has read it. Pass a loaded model, not its name.")
    whole = {weight for name, weight in layer.named_parameters() if _stays_whole(f".{name}", weight)}
    (codes := Codes()).take(layer)
    size = sum(weight.nbytes for weight in layer.parameters() if weight not in whole)
    known = {*layer._forward_pre_hooks, *layer._forward_hooks}
    fully_shard(layer, mesh=mesh, reshard_after_forward=True, ignored_params=whole)
    (before,), (after,) = (hooks.keys() - known for hooks in (layer._forward_pre_hooks, layer._forward_hooks))
    layer.register_forward_pre_hook(codes)
    layer.shard = Shard(codes, before, after, size)


def _stays_whole(name: str, weight: torch.Tensor) -> bool:
    """FSDP wants a layer's trained weights in one dtype, so it gets no others than LoRA's."""
    if ".lora_" in name:
        return False
    return isinstance(weight, QuantizedTensor) or weight.requires_grad or weight.ndim < 2 or ".modules_to_save." in name
