"""What a model's config and modules show without a forward. The model may be on the meta device."""

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from ..kernels.attention.kv_cache import BLOCK_SIZE
from ..kernels.logprobs_ref import LogitTransform
from ..layers.fused_attention import fused_attention_forward
from ..layers.overrides import HFModule, override_of
from ..layers.recurrent.op import all_recurrences_are_ours
from .specs import spec_of

ATTENTION_LAYER_TYPES = {"full_attention", "sliding_attention"}
STATELESS_LAYER_TYPES = {*ATTENTION_LAYER_TYPES, "moe", "mlp"}
# The kinds of layer that a `RecurrentOp` can serve.
RECURRENT_LAYER_TYPES = {"linear_attention", "conv"}


def base_model(model: HFModule) -> PreTrainedModel:
    """Return the transformers model inside DDP's and PEFT's wrappers."""
    model = getattr(model, "module", model)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def is_batch_invariant(model: PreTrainedModel) -> bool:
    """Return whether the model's rollouts and packed forwards are batch-invariant."""
    return vars(model).get("batch_invariant", False)


def decoder_layers(model: PreTrainedModel) -> list[HFModule]:
    return list(getattr(model.get_decoder(), "layers", ()))


def vocab_size_of(model: PreTrainedModel) -> int:
    return model.get_input_embeddings().weight.shape[0]


def experts_per_token(config: PreTrainedConfig, default: int) -> int:
    """Return the router's top-k, or `default` for a config that gives none under a known name."""
    top_k = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None)
    return top_k if isinstance(top_k, int) else default


def context_length(model: PreTrainedModel) -> int | None:
    """Return the most tokens of a sequence, if the config says."""
    config = model.config.get_text_config()
    length = getattr(config, "max_position_embeddings", None)
    rope = getattr(config, "rope_parameters", None) or {}
    # RoPE scaling that a user switches on stretches the context, and leaves the config's own figure behind.
    scaled = int((rope.get("factor") or 1) * (rope.get("original_max_position_embeddings") or length or 0))
    return length and max(length, scaled)


def logit_transform(model: PreTrainedModel, temperature: float = 1.0) -> LogitTransform:
    """Return what the model does to its head's output, by the config keys that families have for it."""
    config = model.config.get_text_config()
    multipliers = [getattr(config, name, None) for name in ("logit_scale", "output_multiplier", "lm_head_multiplier")]
    scale = next((value for value in multipliers if value is not None), None)
    if scale is None:
        scaling = getattr(config, "logits_scaling", None) or 1.0
        scale = scaling if spec_of(config).multiplies_logits else 1 / scaling
    return LogitTransform(scale, getattr(config, "final_logit_softcapping", None), temperature)


def recurrent_layer_types(model: PreTrainedModel) -> set[str]:
    """Return the kinds of layer, besides plain attention, that carry state from token to token."""
    types = set(getattr(model.config.get_text_config(), "layer_types", None) or ()) - STATELESS_LAYER_TYPES
    if not types and any(isinstance(module, nn.Conv1d) for module in model.get_decoder().modules()):
        return {"convolution"}
    return types


def attention_layer_indices(model: PreTrainedModel) -> set[int]:
    """Return the layers that attend, of a model that has no `attention_obstacle`."""
    config = model.config.get_text_config()
    types = getattr(config, "layer_types", None)
    others = RECURRENT_LAYER_TYPES | (STATELESS_LAYER_TYPES - ATTENTION_LAYER_TYPES)
    return {index for index in range(config.num_hidden_layers) if not (types and types[index] in others)}


def attention_obstacle(model: PreTrainedModel) -> str | None:
    """Return why the model's sequences cannot be packed into one row, as far as that shows without a forward."""
    config = model.config.get_text_config()
    spec = spec_of(config)
    if spec.sparse_attention == "own":
        return "its sparse attention runs only on transformers' own code"
    if types := _unserved_layer_types(model):
        return f"it has {', '.join(sorted(types))} layers"
    if getattr(config, "use_bidirectional_attention", None) in (True, "all"):
        return "its attention is not causal"
    # Some hybrids use the registry without setting this flag.
    if not (spec.tested or model._supports_attention_backend):
        return "it does not use transformers' attention registry"
    rope = str(getattr(config, "rope_parameters", ""))
    if "'dynamic'" in rope or "'longrope'" in rope:
        return "its RoPE changes with the length of the batch"
    if len({parameter.device for parameter in model.parameters() if not parameter.is_meta}) > 1:
        return "it is spread over several devices"
    places = set(getattr(model, "hf_device_map", {}).values())
    if "disk" in places or ("cpu" in places and len(places) > 1):
        return "some of its weights are offloaded"
    return None


def _unserved_layer_types(model: PreTrainedModel) -> set[str]:
    """Return the kinds of layer that mix tokens without going through a `ForwardBatch`."""
    types = recurrent_layer_types(model)
    if types and all_recurrences_are_ours(model.get_decoder()):
        types -= RECURRENT_LAYER_TYPES
    if spec_of(model.config).sparse_attention == "compressed" and not indexer_obstacle(model):
        types -= {"indexed_attention"}
    return types


def indexer_obstacle(model: PreTrainedModel) -> str | None:
    """Return why our attention backends cannot run the indexers of a model with compressed sparse attention."""
    for module in (layer.self_attn for layer in decoder_layers(model) if hasattr(layer, "self_attn")):
        if override_of(module) is not fused_attention_forward:
            return "its attention is not fused"
        if BLOCK_SIZE % module.indexer.compress_ratio:
            return f"its indexer's groups do not divide a block of {BLOCK_SIZE} tokens"
    return None


def adapter_obstacle(model: nn.Module) -> str | None:
    """Return why the model's adapter needs each sequence in a row of its own, if it does."""
    for config in getattr(model, "peft_config", {}).values():
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            return "its adapter works on the input sequence"
    return None


def has_dropout(module: nn.Module) -> bool:
    """Return whether a forward in training mode draws random numbers anywhere in `module`."""
    return any(vars(each).get(name) for each in module.modules() for name in ("p", "attention_dropout", "jitter_noise"))
