"""Open a saved adapter, and put all of it on a model or refuse."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from packaging.version import Version
from peft import LoraConfig, PeftConfig, get_peft_model, load_peft_weights, set_peft_model_state_dict
from peft.tuners.lora.layer import ParamWrapper
from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers
from safetensors import SafetensorError
from torch import Tensor

from ..layers.experts import peers_of
from ..layers.lora import set_dense_dropout, use_our_lora
from ..messages import InputError, say_once
from .per_expert import fuse_experts


@dataclass
class SavedAdapter:
    """`version` is that of the PEFT that saved it, if recorded."""

    name: str
    config: PeftConfig
    tensors: dict[str, Tensor]
    version: Version | None


def read_adapter(name: str) -> SavedAdapter:
    if (name.startswith(("/", ".", "~")) or Path(name).exists()) and not Path(name, "adapter_config.json").is_file():
        raise InputError(f"There is no adapter at {name}: it has no adapter_config.json.")
    try:
        config, tensors = PeftConfig.from_pretrained(name), load_peft_weights(name, device="cpu")
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(f"The adapter {name} cannot be read: {error}") from error
    recorded = config.peft_version and not getattr(config, "_peft_version_missing", False)
    version = Version(Version(config.peft_version.partition("@")[0]).base_version) if recorded else None
    return SavedAdapter(name, config, tensors, version)


def attach_adapter(model: Any, saved: SavedAdapter) -> Any:
    config, tensors, dropout = saved.config, dict(saved.tensors), 0.0
    config.inference_mode, config.base_model_name_or_path = False, None
    if isinstance(config, LoraConfig):
        fused_here = fuse_experts(model, config, tensors)
        convert_peft_config_for_transformers(config, model, None)
        if config.target_parameters:
            dropout, config.lora_dropout = config.lora_dropout, 0.0
    try:
        model = get_peft_model(model, config)
    except ValueError as error:
        raise InputError(f"The adapter {saved.name} does not fit this model: {error}") from error
    if next(model.parameters()).is_meta:
        _give_memory(model)
    if isinstance(config, LoraConfig):
        _turn_old_layout(model, saved, {} if fused_here else tensors)
        config.peft_version = config._get_peft_version()
        use_our_lora(model)
    try:
        result = set_peft_model_state_dict(model, tensors)
    except RuntimeError as error:
        raise InputError(f"The adapter {saved.name} does not fit this model: {str(error)[:500]}") from error
    missing = [key for key in result.missing_keys if ".lora_" in key or ".modules_to_save." in key]
    if missing or result.unexpected_keys:
        problem = f"it lacks {missing[0]}" if missing else f"the model has no place for {result.unexpected_keys[0]}"
        raise InputError(f"The adapter {saved.name} does not fit this model: {problem}.")
    if dropout:
        set_dense_dropout(model, "default", dropout)
    return model


def _give_memory(model: Any) -> None:
    """On a skeleton, the adapter alone gets values."""
    for module in model.modules():
        for name, empty in module.named_parameters(recurse=False):
            if empty.requires_grad and empty.is_meta:
                setattr(module, name, torch.nn.Parameter(torch.full(empty.shape, torch.nan)))


def _turn_old_layout(model: Any, saved: SavedAdapter, tensors: dict[str, Tensor]) -> None:
    """Before 0.19.1, PEFT gave some stacked parameters an A on their outputs and a B on their inputs."""
    stacks = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, ParamWrapper) and layer.get_param().ndim == 3
        if {f"{name}.lora_A.weight", f"{name}.lora_B.weight"} <= tensors.keys()
    }
    shown = {
        tensors[f"{name}.lora_A.weight"].shape[1] != layer.in_features
        for name, layer in stacks.items()
        if layer.in_features != layer.out_features
    }
    for name, layer in stacks.items():
        a, b = tensors[f"{name}.lora_A.weight"], tensors[f"{name}.lora_B.weight"]
        if saved.version:
            stored_in_out = getattr(layer.get_base_layer(), "is_transposed", False)
            turned = saved.version == Version("0.19.0") or (saved.version < Version("0.19.0") and not stored_in_out)
            said = {turned}
        else:
            said = shown
        if len(said | shown) != 1:
            raise InputError(
                f"It is unclear which way round {name}.lora_A.weight is in {saved.name}: PEFT changed that in 0.19.1,"
                f" and `peft_version` in its config ({saved.version or 'missing'}) and the shapes do not settle it."
                " Set `peft_version` to the one that saved it."
            )
        if True in said:
            say_once(f"{saved.name} was saved by an older PEFT, so its expert tensors are turned to today's layout.")
            count = layer.num_experts * peers_of(layer).size
            tensors[f"{name}.lora_A.weight"] = b.unflatten(1, (-1, count)).permute(2, 1, 0).flatten(0, 1)
            tensors[f"{name}.lora_B.weight"] = a.unflatten(0, (count, -1)).permute(2, 1, 0).flatten(1)
