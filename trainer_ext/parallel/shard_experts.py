"""Leave a process with only its own experts, and their adapters."""

from functools import partial
from typing import Any

from peft import LoraConfig, PeftConfig
from torch import nn

from ..errors import InputError
from ..layers.expert_group import ExpertGroup
from ..layers.experts import expert_count, expert_group_of, experts_modules, weight_names
from ..layers.lora import ParamWrapper, use_our_lora
from ..layers.parameter_ref import ParameterRef
from ..layers.quantized_tensor import QuantizedTensor, select_experts, stack_weights
from ..log import log_once


def check_divisible(model: nn.Module, size: int) -> None:
    """`model` may be a skeleton."""
    modules = [module for _, module in experts_modules(model)]
    if not modules:
        raise InputError(f"{type(model).__name__} has no experts in transformers' registry, so none can be divided.")
    for module in modules:
        if (count := expert_count(module)) % size:
            fits = ", ".join(str(each) for each in range(1, count + 1) if count % each == 0)
            raise InputError(f"{count} experts cannot be divided among {size} processes. They can among {fits}.")
        if module.has_post_expert_norm:
            raise InputError(f"{type(module).__name__} has a norm for each expert, so it cannot be divided.")


def shard_experts(model: nn.Module, expert_group: ExpertGroup, counts: list[int], from_checkpoint: bool) -> None:
    """`counts` are each layer's experts in all. Weights that were loaded divided stay as they are."""
    for (path, module), count in zip(experts_modules(model), counts, strict=True):
        own, names = expert_group.local_experts(count), weight_names(module)
        for name in (*names, *(f"{name}_bias" for name in names if module.has_bias)):
            whole, slot = getattr(module, name), ParameterRef.of(model, f"{path}.{name}")
            if len(whole) != count:
                continue
            if from_checkpoint and name in names:
                log_once(f"Every process reads all the experts before it drops the others': {name} is rearranged.")
            if isinstance(whole, QuantizedTensor):
                copy = stack_weights([select_experts(whole.stored, own)], count // expert_group.size, whole.device)
                slot.part(own).hold(copy, whole.fp8_activations)
            else:
                setattr(module, name, nn.Parameter(whole.detach()[own].clone(), requires_grad=False))
        module.expert_group = expert_group
    use_our_lora(model)
    for wrapper in (each for each in model.modules() if isinstance(each, ParamWrapper)):
        wrapper.num_experts //= expert_group.size
        for adapter in wrapper.lora_A:
            wrapper.drop_others(adapter)


def register_sharded_lora(config: PeftConfig, model: nn.Module) -> None:
    """Have PEFT build our wrapper, which knows that the experts are divided."""
    if isinstance(config, LoraConfig) and expert_group_of(model).size > 1:
        config._register_custom_module({type(module): ParamWrapper for _, module in experts_modules(model)})


def refuse_partial_saves(model: Any) -> None:
    for owner in (model, model.get_base_model()):
        owner.save_pretrained = partial(_save_if_whole, owner)


def _save_if_whole(model: Any, *args: Any, state_dict: Any = None, **kwargs: Any) -> Any:
    if state_dict is None:
        raise InputError("This process holds only a part of the model. Call `trainer.save_model()` in every process.")
    return type(model).save_pretrained(model, *args, state_dict=state_dict, **kwargs)
