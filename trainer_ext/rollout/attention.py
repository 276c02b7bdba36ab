"""The forward over pages, and the probe that tells whether pages can serve a model."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..backends import ops
from ..kernels.pages import LayerPages, PagedRows, Pool
from ..layers.attention import NeedsOwnAttention, other_layer_kinds
from ..layers.experts import experts_modules
from ..layers.routing import Routing, routed
from .latent import Absorbed, keeps_latent

UNDERSTOOD = {"scaling", "sliding_window", "s_aux", "dropout", "position_ids", "use_cache", "logits_to_keep"}


@dataclass
class Layout:
    """What a page holds for each layer, and what else one token through the model showed."""

    layers: dict[int, LayerPages] = field(default_factory=dict)
    absorbed: dict[int, Absorbed] = field(default_factory=dict)
    page_bytes: int = 0
    vocabulary: int = 0
    sinks: bool = False
    route_shape: tuple[int, int] | None = None  # Expert layers and top-k, if the routers can be replayed.

    def attend(
        self, pool: Pool, rows: PagedRows, module: Any, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]
    ) -> Tensor:
        scale, window = options.get("scaling") or q.shape[-1] ** -0.5, options.get("sliding_window")
        layer, absorbed = self.layers[module.layer_idx], self.absorbed.get(module.layer_idx)
        q = absorbed.queries(module, q) if absorbed else q
        mixed = ops.paged_attention(q.device)(
            q, k.to(q.dtype), v, pool, layer, rows, scale, window, options.get("s_aux")
        )
        return absorbed.values(module, mixed) if absorbed else mixed


def probe(model: Any, cache_dtype: torch.dtype | None) -> Layout:
    """Send one token through the model, with our attention selected. Raises NeedsOwnAttention."""
    config, layout = model.config.get_text_config(), Layout()
    _check_config(model, config)
    layer_types = getattr(config, "layer_types", None)

    def measure(module: Any, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
        index = getattr(module, "layer_idx", None)
        if index is None or index in layout.layers or len(k) != 1:
            raise NeedsOwnAttention("its attention layers do not each keep their own keys")
        for name, value in options.items():
            if value is not None and value is not False and name not in UNDERSTOOD | {"is_causal", "return_dict"}:
                raise NeedsOwnAttention(f"its attention takes `{name}`")
        sliding = layer_types[index] == "sliding_attention" if layer_types else getattr(config, "sliding_window", None)
        if bool(sliding) != bool(options.get("sliding_window")):
            raise NeedsOwnAttention("its sliding window exists only in its mask")
        if latent := keeps_latent(module):
            layout.absorbed[index] = Absorbed.of(module)
        layer = LayerPages(layout.page_bytes, k.shape[1], k.shape[2], v.shape[2], cache_dtype or q.dtype, latent)
        layout.layers[index] = layer
        layout.sinks |= options.get("s_aux") is not None
        layout.page_bytes += sum(layer.sizes)
        return q.new_zeros(1, q.shape[1], module.v_head_dim if latent else v.shape[2])

    zero = torch.zeros(1, 1, dtype=torch.long, device=model.device)
    with routed(Routing()) as routing:
        layout.vocabulary = forward(model, zero[0], zero[0], measure).shape[-1]
    if len(layout.layers) != config.num_hidden_layers:
        raise NeedsOwnAttention("some of its layers do not use transformers' attention registry")
    if routing.chosen and len(routing.chosen) == len(list(experts_modules(model))):
        layout.route_shape = len(routing.chosen), routing.chosen[0].shape[1]
    return layout


def _check_config(model: Any, config: Any) -> None:
    if others := other_layer_kinds(model):
        raise NeedsOwnAttention(f"it has {', '.join(sorted(others))} layers")
    if not model._supports_attention_backend:
        raise NeedsOwnAttention("it does not use transformers' attention registry")
    if any(kind in str(getattr(config, "rope_parameters", "")) for kind in ("'dynamic'", "'longrope'")):
        raise NeedsOwnAttention("its rotary embedding changes with the length of the batch")
    if len({parameter.device for parameter in model.parameters()}) > 1:
        raise NeedsOwnAttention("it is spread over several devices")


def forward(
    model: Any, tokens: Tensor, positions: Tensor, attend: Callable[..., Tensor], logits: bool = True
) -> Tensor:
    """Logits [tokens, vocabulary], or only the last row of them."""
    extra = {"output_router_logits": False} if getattr(model.config, "output_router_logits", False) else {}
    # The class's forward: a trainer wraps the instance's in autocast.
    return type(model).forward(
        model, input_ids=tokens[None], position_ids=positions[None], use_cache=False,
        logits_to_keep=0 if logits else 1, attend=attend, **extra,
    ).logits[0]  # fmt: skip
