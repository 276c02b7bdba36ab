"""The memory that a LoRA run needs on each GPU, worked out from the model's skeleton."""

from typing import Any

from peft import LoraConfig

from ..kernels.tiles import WEIGHT_BYTES
from ..layers.experts import experts_modules
from .quantise import Slot, kernel_weights
from .targets import resolve_targets

JOINED_TOKENS = 12288  # Micro-batches go through the model together up to this. Beyond it the GPU is the limit.
GRAPH_ROOM = 8 * 2**30  # Layer graphs keep their work space, so they are used only with this much to spare.
CONTEXT_BYTES = 2**30  # The driver's context, the libraries' work space and the allocator's slack.


def estimate_memory(model: Any, format: str, rank: int, rows: int, tokens: int, ranks: int) -> dict[str, float]:
    """Bytes by use, for the default LoRA targets, Adam and activation checkpointing.

    The cache is counted as if no prompt were shared. It is gone before the update, whose work space reuses it.
    `ranks` divide the experts, and each has `rows` of its own.
    """
    config, itemsize = model.config.get_text_config(), model.dtype.itemsize
    lora: Any = resolve_targets(LoraConfig(r=rank), model)[0]
    targets = (*(f".{t}.weight" for t in lora.target_modules), *(f".{t}" for t in lora.target_parameters or ()))
    quantised, weights, adapted = set(kernel_weights(model)) if format != "bf16" else set(), 0.0, 0.0
    experts = dict(experts_modules(model))
    for name, parameter in model.named_parameters():
        share = 1 / ranks if name.rpartition(".")[0] in experts else 1
        weights += share * parameter.numel() * (WEIGHT_BYTES[format] if name in quantised else itemsize)
        if f".{name}".endswith(targets):
            count, height, width = Slot.of(model, name).stack_shape
            adapted += share * count * rank * (height + width)
    # Each layer keeps its input, and one layer at a time holds its experts' rows. The head works in chunks.
    # An exchange holds those rows as sent and as received, in each direction.
    copies = config.num_hidden_layers + (6 if ranks == 1 else 10) * (getattr(config, "num_experts_per_tok", None) or 4)
    activations = max(min(JOINED_TOKENS, rows * tokens), tokens) * config.hidden_size * itemsize * copies
    cache = rows * tokens * _cached_values(config) * itemsize
    return {
        "weights": weights,
        "adapters": adapted * (4 + itemsize),
        "optimizer": adapted * 4 * 3,
        "kv_cache": cache,
        "work_space": max(0, activations - cache) + CONTEXT_BYTES,
    }


def _cached_values(config: Any) -> int:
    """For one token."""
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    layers = sum(kind in ("full_attention", "sliding_attention") for kind in kinds)
    if config.model_type == "deepseek_v3":
        return layers * (config.kv_lora_rank + config.qk_rope_head_dim)
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    return layers * 2 * heads * (getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)
