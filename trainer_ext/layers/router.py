"""Fused forwards for routers: the logits' GEMM, and then one kernel. `ModelSpec.router` describes the kinds."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ..kernels.operands import RouterOutput, RoutingRule, needs_grad
from ..platforms import decode_ops, norm_ops, ops, router_ops
from .forward_batch import ForwardBatch, current_batch, in_batch_invariant_mode
from .overrides import HFModule, can_bypass, override_forward
from .rms_norm import frozen_norm
from .routing_replay import router_hooks

# What a stock router returns: the logits, the routing weights and the experts.
Routed = tuple[Tensor, Tensor, Tensor]


class Route(Protocol):
    def __call__(self, logits: Tensor, rule: RoutingRule, dtype: torch.dtype, **tensors: Any) -> RouterOutput:
        """Run `router_ops.route` with the layer's forced routes, and record the routes."""


def _decode_logits(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """Run decode's own GEMM, if it applies. It reads the weight early, so that must not be computed in this step."""
    batch = current_batch()
    if batch is None or not batch.is_decode or batch.batch_invariant or type(weight) is not nn.Parameter:
        return None
    return decode_ops.router_logits(x, weight, bias, dtype)


def _logits(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    logits = _decode_logits(x, weight, bias, x.dtype)
    return router_ops.logits(x, weight, bias, in_batch_invariant_mode()) if logits is None else logits


def _softmax(router: HFModule, route: Route, x: Tensor, *, dtype: torch.dtype | None = None) -> Routed:
    logits = _logits(x, router.weight)
    rule = RoutingRule(router.top_k, renormalize=bool(getattr(router, "norm_topk_prob", True)))
    output = route(logits, rule, dtype or logits.dtype)
    return logits, output.weights, output.ids


def _topk_softmax(router: HFModule, route: Route, x: Tensor) -> Routed:
    logits = _logits(x, router.weight, router.bias)
    output = route(logits, RoutingRule(router.top_k), logits.dtype)
    return logits, output.weights, output.ids


def _topk_softmax_fp32(router: HFModule, route: Route, x: Tensor) -> Routed:
    logits = _logits(x, router.weight).float()
    output = route(logits, RoutingRule(router.top_k), x.dtype)
    return logits, output.weights, output.ids


def _scaled_softmax(router: HFModule, route: Route, x: Tensor) -> Routed:
    """Return the probabilities in place of the logits, as the stock router does."""
    rule = RoutingRule(router.config.top_k_experts, return_probs=True)
    norm = frozen_norm(router.norm)
    if norm and isinstance(router.proj, nn.Linear) and can_bypass(router.proj):
        # The learned scale becomes the norm's weight, and the constant one moves past the projection.
        logits = router.proj(norm_ops.rms_norm(x, norm._replace(weight=router.scale)))
        rule = rule._replace(logit_scale=router.scalar_root_size)
    else:
        logits = router.proj(router.norm(x) * router.scale * router.scalar_root_size)
    expert_scale = router.per_expert_scale
    is_trained = needs_grad(expert_scale)
    output = route(logits, rule, torch.float32, expert_scale=None if is_trained else expert_scale)
    assert output.probs is not None
    return output.probs, output.weights * expert_scale[output.ids] if is_trained else output.weights, output.ids


def _sigmoid(router: HFModule, route: Route, x: Tensor, expert_bias: Tensor | None = None) -> Routed:
    logits = _logits(x, router.weight)
    scale = float(router.routed_scaling_factor)
    rule = RoutingRule(router.top_k, "sigmoid", bool(router.norm_topk_prob), eps=1e-6, weight_scale=scale)
    output = route(logits, rule, logits.dtype, choice_bias=expert_bias if router.use_expert_bias else None)
    return logits, output.weights, output.ids


def _sigmoid_fp32(router: HFModule, route: Route, x: Tensor, e_score_correction_bias: Tensor) -> Routed:
    logits = _logits(x.to(router.weight.dtype), router.weight)
    output = route(logits, RoutingRule(router.top_k, "sigmoid"), torch.float32, choice_bias=e_score_correction_bias)
    return logits, output.weights, output.ids


def _grouped_sigmoid(router: HFModule, route: Route, x: Tensor) -> Routed:
    logits = _decode_logits(x, router.weight, None, torch.float32)
    if logits is None:
        logits = router_ops.fp32_logits(x, router.weight, in_batch_invariant_mode())
    rule = RoutingRule(
        top_k=router.top_k,
        scoring="sigmoid",
        renormalize=bool(router.norm_topk_prob),
        eps=1e-20,
        weight_scale=float(router.routed_scaling_factor),
        num_groups=router.num_group,
        top_groups=router.topk_group,
    )
    output = route(logits, rule, torch.float32, choice_bias=router.e_score_correction_bias)
    return logits, output.weights, output.ids


_KINDS: dict[str, Callable[..., Routed]] = {
    "softmax": _softmax,
    "softmax_fp32": partial(_softmax, dtype=torch.float32),
    "topk_softmax": _topk_softmax,
    "topk_softmax_fp32": _topk_softmax_fp32,
    "scaled_softmax": _scaled_softmax,
    "sigmoid": _sigmoid,
    "sigmoid_fp32": _sigmoid_fp32,
    "grouped_sigmoid": _grouped_sigmoid,
}


def _route(
    batch: ForwardBatch, layer: int, logits: Tensor, rule: RoutingRule, dtype: torch.dtype, **tensors: Any
) -> RouterOutput:
    output = router_ops.route(logits, rule, dtype, batch.routes_to_force(layer), **tensors)
    if layer not in batch.routes.used:
        batch.routes.record(layer, output.ids, output.preferred_ids, logits.shape[1])
    return output


def _fused_router_forward(
    router: HFModule, layer: int, kind: str, hidden_states: Tensor, *args: Any, **kwargs: Any
) -> Routed:
    """Route the hidden states. A plain call of the model takes the stock forward."""
    batch = current_batch()
    if batch is None or not ops.uses_triton(hidden_states.device):
        return type(router).forward(router, hidden_states, *args, **kwargs)
    x = hidden_states.reshape(-1, hidden_states.shape[-1])
    return _KINDS[kind](router, partial(_route, batch, layer), x, *args, **kwargs)


def fuse_router(router: HFModule, kind: str) -> bool:
    """Give a hooked router the fused forward of its kind, and return whether it has it."""
    hooks = router_hooks(router)
    assert hooks is not None
    hooks.fused = override_forward(router, _fused_router_forward, hooks.layer, kind)
    return hooks.fused
