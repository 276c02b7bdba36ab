"""Put a loaded model on our layers."""

from typing import Any

from peft import PeftModel

from ..layers.dense import use_our_dense_layers
from ..layers.experts import use_our_experts
from ..layers.fused_attention import use_fused_attention
from ..layers.fused_router import use_fused_routers
from ..layers.lora import set_dense_dropout, use_our_lora
from ..layers.recompute import pin_recomputation
from ..layers.routing import watch_routers


def adopt(model: Any, dense_dropout: float = 0.0) -> None:
    """Put a model's experts, dense layers and adapters on our ops. Doing it again changes nothing."""
    base = model.get_base_model() if isinstance(model, PeftModel) else model
    changes = use_our_experts, use_our_dense_layers, use_fused_attention, use_our_lora, watch_routers
    for change in (*changes, use_fused_routers, pin_recomputation):
        change(base)
    if dense_dropout:
        set_dense_dropout(base, model.active_adapter, dense_dropout)
