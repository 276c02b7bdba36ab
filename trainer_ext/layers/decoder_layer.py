"""The decoder layer's forward, which a `ForwardBatch` may take over, and decode's version with fused add + RMSNorm."""

from itertools import pairwise
from typing import Any

from torch import Tensor

from .forward_batch import current_batch
from .overrides import HFModule, has_foreign_hooks, override_of
from .rms_norm import RMSNorm


def decoder_layer_forward(layer: HFModule, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Run the layer through the batch's `layer_runner`, if it has one."""
    batch = current_batch()
    if batch is None or batch.layer_runner is None or args:
        return type(layer).forward(layer, hidden_states, *args, **kwargs)
    return batch.layer_runner(layer, hidden_states, **kwargs)


def fused_add_norm_obstacle(layers: list[HFModule]) -> str | None:
    """Return why these pre-norm layers cannot run through `FusedAddNorm`, or None."""
    norms = [norm for layer in layers for norm in (layer.input_layernorm, layer.post_attention_layernorm)]
    if has_foreign_hooks(layers + norms):
        return "the layers or their norms have hooks"
    if not all(type(norm) is RMSNorm and override_of(norm) is None for norm in norms):
        return "the norms are adapted or replaced"
    if not all(override_of(layer) is decoder_layer_forward for layer in layers):
        return "the layers have a forward of someone else's"
    return None


class FusedAddNorm:
    """A layer runner for one forward without gradients. It adds each residual inside the norm that reads the sum.

    That saves two launches a layer. The second sum belongs to the next layer's norm, so each layer computes that too.
    """

    def __init__(self, layers: list[HFModule]) -> None:
        self.next_layer = dict(pairwise(layers))
        self.normed: Tensor | None = None

    def __call__(self, layer: HFModule, residual: Tensor, **kwargs: Any) -> Tensor:
        normed = layer.input_layernorm(residual) if self.normed is None else self.normed
        attention_output, _ = layer.self_attn(normed, **kwargs)
        residual, normed = layer.post_attention_layernorm.add_and_norm(residual, attention_output)
        if layer not in self.next_layer:
            return residual + layer.mlp(normed)
        residual, self.normed = self.next_layer[layer].input_layernorm.add_and_norm(residual, layer.mlp(normed))
        return residual
