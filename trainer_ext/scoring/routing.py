"""The update's side of routing: the rollout's routes by token, the router's auxiliary loss, and the metrics."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..layers.forward_batch import UNFORCED, RecordedRoutes, stack_routes
from ..platforms import router_ops
from .packing import TokenLayout


class RoutingMetrics(NamedTuple):
    """`flips` is the share of the rollout's (token, layer) choices where the router now prefers other experts, or None
    without a rollout, or NaN with none to compare.

    `max_load_over_mean` is the busiest expert's tokens over the mean, averaged over the layers.
    """

    flips: Tensor | None
    max_load_over_mean: Tensor


def routes_by_token(routes: list[Tensor], mask: Tensor, layout: TokenLayout, device: torch.device) -> Tensor:
    """Turn each row's [tokens, layers, top_k] into the forward's. Tokens that the rollout never ran are UNFORCED."""
    rows = layout.sources // mask.shape[1]
    positions = (mask.cumsum(1) - 1).flatten()[layout.sources]
    lengths = torch.tensor([len(row) for row in routes])
    known = (positions < lengths[rows]) & (layout.counts > 0)
    indices = torch.where(known, (lengths.cumsum(0) - lengths)[rows] + positions, 0)
    picked = torch.cat(routes).to(device)[indices.to(device)].to(torch.int16)
    return picked.masked_fill_(~known.to(device)[:, None, None], UNFORCED)


def without_stale_routes(routes: Tensor, num_stale: Tensor, scored: Tensor, layout: TokenLayout) -> Tensor:
    """Return the forward's `routes`, UNFORCED in each row up to the last of its `num_stale` first scored tokens."""
    num_stale = num_stale.cpu()[:, None]
    is_stale = ((scored.cumsum(1) <= num_stale) & (num_stale > 0)).flatten()[layout.sources]
    return routes.masked_fill(is_stale.to(routes.device)[:, None, None], UNFORCED)


def router_aux_loss(router_logits: tuple[Tensor, ...] | None, top_k: int, counts: Tensor) -> Tensor:
    """Return the Switch Transformer's load-balancing loss, pooled over the layers as in TRL.

    Token i of the forward counts `counts[i]` times, so that packing does not change the loss.
    """
    if not router_logits:
        return counts.new_zeros(())
    probs = torch.stack([logits.to(counts.device).flatten(0, -2) for logits in router_logits]).float().softmax(-1)
    num_layers, _, num_experts = probs.shape
    weights = (counts / (counts.sum() * num_layers))[:, None]
    with torch.no_grad():
        rows = probs.flatten(0, 1)
        _, ids = router_ops.topk(rows, top_k)
        chosen = torch.zeros_like(rows).scatter_(1, ids, 1.0).view_as(probs)
        load = (chosen.sum(0) * weights).sum(0)
    return num_experts * (load * (probs.sum(0) * weights).sum(0)).sum()


def routing_metrics(recorded: RecordedRoutes, rollout_routes: Tensor | None, counts: Tensor) -> RoutingMetrics | None:
    """Compare a forward's routes with the rollout's. None if the forward recorded none."""
    if not recorded.used:
        return None
    flips = None
    if rollout_routes is not None:
        preferred = stack_routes(recorded.preferred).to(rollout_routes)
        differs = (preferred[..., None] != rollout_routes[..., None, :]).all(3).any(2)
        weights = counts * (rollout_routes[:, 0, 0] != UNFORCED)
        flips = (differs.float().mean(1) * weights).sum() / weights.sum()
    used = stack_routes(recorded.used).to(counts.device)
    by_layer = used.transpose(0, 1).flatten(1)
    tokens = counts.repeat_interleave(used.shape[2]).expand_as(by_layer)
    loads = counts.new_zeros(len(by_layer), recorded.num_experts).scatter_add_(1, by_layer, tokens)
    return RoutingMetrics(flips, (loads.amax(1) / loads.mean(1)).mean())
