"""An adapter on a model's skeleton, by the base parameter that each of its parts changes."""

from collections.abc import Iterator
from typing import Any

from peft import LoraConfig
from peft.tuners.lora.layer import LoraLayer

from ..layers.lora import use_our_lora
from ..loading.adapters import SavedAdapter, attach_adapter
from ..messages import InputError

NOT_EXPORTED = ("lora_bias", "alora_invocation_tokens", "layer_replication", "trainable_token_indices")


def attach_for_export(skeleton: Any, saved: SavedAdapter) -> None:
    config = saved.config
    if not isinstance(config, LoraConfig):
        raise InputError(f"Only LoRA adapters can be exported, and {saved.name} has a {type(config).__name__}.")
    if option := next((name for name in NOT_EXPORTED if getattr(config, name)), None):
        raise InputError(f"{saved.name} uses `{option}`, which cannot be exported.")
    if config.init_lora_weights not in (True, False, "gaussian", "eva", "orthogonal"):
        raise InputError(f"`init_lora_weights={config.init_lora_weights}` changes the base, so it cannot be exported.")
    attach_adapter(skeleton, saved)
    use_our_lora(skeleton)


def lora_layers(model: Any) -> Iterator[tuple[str, Any]]:
    for path, layer in model.named_modules():
        if isinstance(layer, LoraLayer):
            yield f"{path.replace('.base_layer', '')}.{getattr(layer, 'parameter_name', 'weight')}", layer


def replaced_weights(model: Any) -> dict[str, Any]:
    """Those that were trained whole: `modules_to_save`, and biases."""
    return {
        name.replace(".modules_to_save.default", "").replace(".base_layer", ""): parameter.detach()
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if not parameter.is_meta and ".lora_" not in name and not parameter.isnan().all()
    }
