"""Decode with each residual sum inside the norm that reads it, which saves two launches in a layer."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from ..layers.dense import RMSNorm
from ..layers.forwards import is_stock, with_forwards
from ..replay.suitable import is_watched

# Norm, attention, sum, norm, MLP, sum. Each is tested against stock.
LAYERS = {"Qwen3MoeDecoderLayer", "MixtralDecoderLayer", "LlamaDecoderLayer"}


def _is_plain(layer: Any) -> bool:
    if not is_stock(layer, LAYERS):
        return False
    modules = [layer, layer.input_layernorm, layer.post_attention_layernorm]
    replaced = any("forward" in vars(module) for module in modules)
    return all(type(norm) is RMSNorm for norm in modules[1:]) and not replaced and not is_watched(modules)


def _forward(layer: Any, following: Any, normed: list[Tensor], hidden_states: Tensor, **options: Any) -> Tensor:
    """Each layer leaves the next one's normed input in `normed`."""
    attended, _ = layer.self_attn(normed.pop() if normed else layer.input_layernorm(hidden_states), **options)
    hidden_states, x = layer.post_attention_layernorm.of_sum(hidden_states, attended)
    if following is None:
        return hidden_states + layer.mlp(x)
    hidden_states, x = following.input_layernorm.of_sum(hidden_states, layer.mlp(x))
    normed.append(x)
    return hidden_states


@contextmanager
def sums_in_norms(model: Any) -> Iterator[None]:
    """For one forward without gradients."""
    layers, normed = list(getattr(model.get_decoder(), "layers", ())), list[Tensor]()
    if not all(map(_is_plain, layers)):
        layers = []
    pairs = zip(layers, [*layers[1:], None], strict=False)
    with with_forwards({layer: partial(_forward, layer, following, normed) for layer, following in pairs}):
        yield
