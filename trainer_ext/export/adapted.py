"""An adapter on a model that has no weights, by the base parameter that each of its parts changes."""

from collections.abc import Iterator

from peft import LoraConfig
from peft.tuners.lora.layer import LoraLayer
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..errors import InputError
from ..loading.adapters import SavedAdapter, attach_adapter, base_weight_name

NOT_EXPORTED = ("lora_bias", "alora_invocation_tokens", "layer_replication")
# These only choose the factors' first values. The others, such as PiSSA, change the base's weights too.
PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")


def attach_for_export(meta_model: PreTrainedModel, saved: SavedAdapter) -> None:
    """Put a saved adapter on a model on the meta device, or refuse one that is more than a change of weights."""
    config = saved.config
    if not isinstance(config, LoraConfig):
        raise InputError(f"Only LoRA adapters can be exported, and {saved.name} has a {type(config).__name__}.")
    for option in NOT_EXPORTED:
        if getattr(config, option):
            raise InputError(f"{saved.name} uses `{option}`, which cannot be exported.")
    if config.init_lora_weights not in PLAIN_INITS:
        raise InputError(f"`init_lora_weights={config.init_lora_weights}` changes the base, so it cannot be exported.")
    attach_adapter(meta_model, saved)


def lora_layers(model: nn.Module) -> Iterator[tuple[str, LoraLayer]]:
    """Yield each LoRA layer, with the name of the parameter that it adapts."""
    for path, layer in model.named_modules():
        if isinstance(layer, LoraLayer):
            yield base_weight_name(f"{path}.{getattr(layer, 'parameter_name', 'weight')}"), layer


def token_layers(model: nn.Module) -> dict[str, TrainableTokensLayer]:
    """Return the layers of `trainable_token_indices`, by the name of the weight whose rows they replace."""
    return {
        base_weight_name(f"{path}.weight"): layer
        for path, layer in model.named_modules()
        if isinstance(layer, TrainableTokensLayer)
    }


def saved_weights(model: nn.Module, copies: bool) -> dict[str, Tensor]:
    """Return the full weights that came with the adapter, by their names in the base.

    They are either the `copies` of `modules_to_save`, or the base's own: biases, and resized embeddings.
    """
    return {
        base_weight_name(name): weight.detach()
        for name, weight in model.named_parameters(remove_duplicate=False)
        if not weight.is_meta and ".lora_" not in name and ".trainable_tokens_" not in name
        # A weight that the file has no values for was left as NaN.
        if (".modules_to_save." in name) == copies and not weight.isnan().all()
    }
