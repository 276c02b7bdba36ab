"""A forward with fewer kernels for the common router. It runs only on a GPU, while routing is recorded."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..backends import ops
from .forwards import is_stock
from .routing import current_routing, router_hooks

# Softmax over all experts, top-k, and an optional division by their sum. The value tells whether the weights stay in
# fp32. Each is tested against stock.
ROUTERS = {"Qwen3MoeTopKRouter": False, "MixtralTopKRouter": True}


def _forward(router: Any, layer: int, hidden_states: Tensor) -> Any:
    if not (routing := current_routing()) or not ops.uses_triton(hidden_states.device):
        return type(router).forward(router, hidden_states)
    logits = nn.functional.linear(hidden_states.reshape(-1, router.hidden_dim), router.weight)
    dtype = torch.float32 if ROUTERS[type(router).__name__.removeprefix("Parametrized")] else logits.dtype
    forced = routing.chosen.get(layer, routing.forced_at(layer))
    weights, ids, own = ops.topk_softmax(logits, router.top_k, getattr(router, "norm_topk_prob", True), dtype, forced)
    if layer not in routing.chosen:
        routing.record(layer, ids, own, logits.shape[1])
    return logits, weights, ids


def use_fused_routers(model: nn.Module) -> None:
    for module in model.modules():
        hooks = router_hooks(module)
        if is_stock(module, ROUTERS) and hooks and "forward" not in vars(module):
            module.forward, hooks.fused = partial(_forward, module, hooks.layer), True
