"""Make activation checkpointing recompute a layer with the routing and the attention of its forward."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from .attention import attention_selected
from .routing import Routing, current_routing, routed

CHECKPOINT = "_gradient_checkpointing_func"


@dataclass(frozen=True)
class _PinnedCheckpoint:
    checkpoint: Callable[..., Any]
    config: Any

    def __call__(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        pinned = partial(self.run, current_routing() or Routing(), self.config._attn_implementation, forward)
        return self.checkpoint(pinned, *args, **kwargs)

    def run(self, routing: Routing, attention: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with routed(routing), attention_selected(self.config, attention):
            return forward(*args, **kwargs)


@dataclass(frozen=True, eq=False)
class _Pin:
    """Every switch of checkpointing installs a fresh function, so it is wrapped as the layer is entered."""

    config: Any

    def __call__(self, layer: nn.Module, _: Any) -> None:
        checkpoint = vars(layer).get(CHECKPOINT)
        if checkpoint and not isinstance(checkpoint, _PinnedCheckpoint):
            vars(layer)[CHECKPOINT] = _PinnedCheckpoint(checkpoint, self.config)


def checkpoint_of(layer: nn.Module) -> Any:
    """The function that transformers gave the layer."""
    function = vars(layer).get(CHECKPOINT)
    return function.checkpoint if isinstance(function, _PinnedCheckpoint) else function


def pin_recomputation(model: Any) -> None:
    for module in model.modules():
        pinned = any(isinstance(hook, _Pin) for hook in module._forward_pre_hooks.values())
        if isinstance(module, GradientCheckpointingLayer) and not pinned:
            module.register_forward_pre_hook(_Pin(model.config.get_text_config()))
