"""Switch `batch_invariant` on for a model, or say why it cannot be had.

In that mode a token's numbers depend on nothing but its own sequence, whether it is decoded, prefilled or trained on.
What is not known to keep every bit is refused.
"""

import logging

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from torch import nn
from transformers import PreTrainedModel

from ..errors import InputError
from ..layers.experts import IMPLEMENTATION, expert_group_of, is_experts, kernel_activation
from ..layers.linear import Linear
from ..layers.lora import LoraLinear, ParamWrapper
from ..layers.overrides import HFModule, can_bypass, has_known_forward
from ..layers.quantized_tensor import QuantizedTensor
from ..layers.recurrent.gated_norm import can_fuse_norm
from ..layers.recurrent.op import recurrent_ops
from ..layers.rms_norm import RMSNorm
from ..layers.routing_replay import router_hooks
from ..log import log_once
from ..platforms.capabilities import capability, choose_backend
from ..platforms.device import Device, detect
from .inspection import adapter_obstacle, attention_obstacle, base_model, is_batch_invariant
from .specs import spec_of

MAX_HEAD_DIM = 512
STATE_MULTIPLE = 16


def refuse_batch_invariance(reason: str | None) -> None:
    """Raise InputError if there is a reason."""
    if reason:
        raise InputError(f"`batch_invariant` is not supported here, because {reason}. Change that, or set it to false.")


def wants_batch_invariance(requested: bool | None, model: object) -> bool:
    """Return whether a setting asks for the mode. Unset, a loaded `model` keeps its own, and any other goes without."""
    if requested is not None and not isinstance(requested, bool):
        raise InputError(f"`batch_invariant` must be true, false or unset, not {requested!r:.80}.")
    if requested is None:
        return isinstance(model, nn.Module) and is_batch_invariant(base_model(model))
    return requested


def set_batch_invariant(model: PreTrainedModel, enabled: bool) -> None:
    """Switch the mode of a patched model."""
    if enabled:
        check_batch_invariance(model)
        log_once(f"{type(model).__name__} is batch-invariant.", logging.INFO)
    vars(model)["batch_invariant"] = enabled
    for op in recurrent_ops(model):
        op.batch_invariant = enabled


def check_batch_invariance(model: PreTrainedModel) -> None:
    """Raise InputError unless the model, as it is now, can be batch-invariant on its device."""
    refuse_batch_invariance(device_obstacle(detect(model.device)) or model_obstacle(model))


def device_obstacle(device: Device) -> str | None:
    """Return why the kernels are not known to keep their bits on this device, or None."""
    if not capability(device).hopper:
        return f"it takes a Hopper GPU, such as an H100, and this is {device}"
    backend = choose_backend(device, "bf16")
    return None if backend.backend == "triton" else backend.reason


def cache_obstacle(kv_cache_dtype: str) -> str | None:
    return None if kv_cache_dtype == "auto" else f"kv_cache_dtype={kv_cache_dtype} rounds keys that the update does not"


def model_obstacle(model: PreTrainedModel) -> str | None:
    """Return why a patched model, which may be on the meta device, cannot be batch-invariant, or None."""
    if not spec_of(model.config).batch_invariant:
        return f"it is not built for the family of {type(model).__name__}"
    if reason := adapter_obstacle(model) or attention_obstacle(model):
        return f"the model cannot pack its sequences: {reason}"
    if model.dtype != torch.bfloat16:
        return f"the model's dtype is {model.dtype}, and not bfloat16"
    if expert_group_of(model).size > 1:
        return "expert parallel sums a token's experts by rank"
    head = model.get_output_embeddings()
    if type(head) is not Linear or head.weight.dtype != model.dtype or isinstance(head.weight, QuantizedTensor):
        return "the LM head is adapted or trained, or is not a bfloat16 matrix"
    with torch.no_grad():  # A trainer refuses trained norms itself.
        norms = (op.module._modules.get("norm") for op in recurrent_ops(model))
        gated_norms = {norm for norm in norms if norm is not None and can_fuse_norm(norm)}
    for name, module in model.get_decoder().named_modules():
        if ".lora_" not in name and module not in gated_norms and (reason := _module_obstacle(module, model.dtype)):
            return f"{name or 'the decoder'} {reason}"
    return None


def _module_obstacle(module: HFModule, dtype: torch.dtype) -> str | None:
    """Return why a module of the decoder would sum on torch's kernels, whose order depends on the batch."""
    if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper):
        return _adapter_obstacle(module)
    if not has_known_forward(module):
        return "has a forward that is not transformers' or ours"
    if vars(module).get("head_dim", 0) > MAX_HEAD_DIM:
        return f"has heads of over {MAX_HEAD_DIM}, which our attention kernels do not take"
    if any(vars(module).get(size, 0) % STATE_MULTIPLE for size in _state_sizes(module)):
        return f"has a recurrent state whose sizes are not multiples of {STATE_MULTIPLE}"
    if "Norm" in type(module).__name__ and type(module) is not RMSNorm:
        return "is a norm that does not run on our kernel"
    if (hooks := router_hooks(module)) and not hooks.fused:
        return "is a router that does not run on our kernel"
    if is_experts(module) and not (
        kernel_activation(module) and module.config._experts_implementation == IMPLEMENTATION
    ):
        return "does not run on the fused MoE op"
    if isinstance(module, nn.Linear) and not (type(module) is Linear and module.weight.dtype == dtype):
        return "is a linear layer that does not run on our GEMMs in bfloat16"
    return None


def _state_sizes(module: HFModule) -> tuple[str, str]:
    """Return what a gated delta net or a Mamba-2 mixer calls the two sizes of a head's state."""
    return ("ssm_state_size", "head_dim") if "ssm_state_size" in vars(module) else ("head_k_dim", "head_v_dim")


def _adapter_obstacle(layer: HFModule) -> str | None:
    if not isinstance(layer, LoraLinear | ParamWrapper) or layer.lora_variant or any(layer.lora_bias.values()):
        return "is adapted by something other than plain LoRA on a linear layer or on experts"
    parts = [layer.base_layer, *layer.lora_A.values(), *layer.lora_B.values()]
    if isinstance(layer, LoraLinear) and not all(map(can_bypass, parts)):
        return "has hooks, so its adapter does not run on our GEMMs"
    return None
