"""What a training run needs for `batch_invariant`, beyond what its model does."""

from typing import Any

from torch import nn

from ..models.batch_invariance import cache_obstacle, device_obstacle
from ..models.inspection import base_model, has_dropout
from ..parallel.strategy import ParallelStrategy, ShardedStrategy
from ..platforms.device import detect


def settings_obstacle(args: Any, parallel: ParallelStrategy, has_adapter: bool) -> str | None:
    """Return an obstacle that shows before the weights load, or None."""
    if isinstance(parallel, ShardedStrategy):
        return "it takes one GPU or data parallel, and not FSDP or `expert_parallel_size`"
    if not has_adapter:
        return "it takes frozen weights with LoRA, and this run has no adapter"
    if getattr(args, "max_staleness", 0):
        return "with `max_staleness`, the prefix cache mixes rows on the routes of earlier weights with new ones"
    if args.fp16:
        return "`fp16` is set, and it computes in bfloat16"
    if args.neftune_noise_alpha:
        return "NEFTune's noise depends on the length of a row"
    return cache_obstacle(getattr(args, "kv_cache_dtype", "auto")) or device_obstacle(detect(args.device))


def training_obstacle(model: nn.Module) -> str | None:
    """Return why the model's forward with gradients would differ from that without, or None."""
    base = base_model(model)
    if has_dropout(base.get_decoder()):
        return "the model has dropout or router jitter, such as `lora_dropout`"
    trained = (name for name, weight in base.named_parameters() if weight.requires_grad and ".lora_" not in name)
    name = next(trained, None)
    return name and f"{name} is trained, and it takes frozen weights with LoRA"
