"""Make activation checkpointing recompute a layer under the `ForwardBatch` of its forward."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from .forward_batch import ForwardBatch, current_batch, set_forward_batch

CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"


@dataclass(frozen=True)
class _CheckpointWithBatch:
    checkpoint: Callable[..., Any]
    config: PreTrainedConfig

    def __call__(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # A plain call gets a batch too, so that a recomputation which rounds differently keeps its routes.
        batch = current_batch() or ForwardBatch()
        return self.checkpoint(partial(self._run, batch, forward), *args, **kwargs)

    def _run(self, batch: ForwardBatch, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with set_forward_batch(batch, self.config):
            return forward(*args, **kwargs)


@dataclass(frozen=True, eq=False)
class _WrapCheckpoint:
    """Wraps the checkpoint function as the layer is entered, since enabling checkpointing installs a fresh one."""

    config: PreTrainedConfig

    def __call__(self, layer: nn.Module, _: Any) -> None:
        checkpoint = vars(layer).get(CHECKPOINT_FUNCTION)
        if checkpoint and not isinstance(checkpoint, _CheckpointWithBatch):
            vars(layer)[CHECKPOINT_FUNCTION] = _CheckpointWithBatch(checkpoint, self.config)


def checkpoint_function(layer: nn.Module) -> Callable[..., Any] | None:
    """Return the function that transformers gave the layer."""
    function = vars(layer).get(CHECKPOINT_FUNCTION)
    return function.checkpoint if isinstance(function, _CheckpointWithBatch) else function


def recompute_with_batch(model: PreTrainedModel) -> None:
    """Hook every layer that can be checkpointed."""
    for module in model.modules():
        hooked = any(isinstance(hook, _WrapCheckpoint) for hook in module._forward_pre_hooks.values())
        if isinstance(module, GradientCheckpointingLayer) and not hooked:
            module.register_forward_pre_hook(_WrapCheckpoint(model.config.get_text_config()))
