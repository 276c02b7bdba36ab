"""The policy's forward over prompts and completions: packed where it can be, on the rollout's experts."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..layers.attention import NeedsOwnAttention, attention_selected
from ..layers.routing import FREE, Routing, routed, stacked
from ..messages import say_once
from ..rollout.attention import probe
from ..rollout.engine import check_adapter_kind
from . import layout
from .head import Scaling, most_likely, token_logprobs


@dataclass(frozen=True)
class Scored:
    """Log-probs and entropies are [rows, completion], zero at padding.

    `flips` is the share of the rollout's (token, layer) choices where the router now prefers other experts.
    `load` is the busiest expert's tokens over the mean, averaged over the layers. `greedy` tells, for each
    row, whether all its tokens were the most likely ones.
    """

    logprobs: Tensor
    entropies: Tensor
    balance_loss: Tensor | None
    flips: Tensor | None
    load: Tensor | None
    greedy: list[bool] | None


def base_model(model: Any) -> Any:
    model = getattr(model, "module", model)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def can_pack(model: Any) -> bool:
    """Only where attention is the one layer that mixes tokens: a recurrent one would leak from row to row."""
    base = base_model(model)
    try:
        check_adapter_kind(model)
        with torch.no_grad(), attention_selected(base.config.get_text_config()), torch.random.fork_rng(devices=[]):
            if probe(base, None).sinks:
                raise NeedsOwnAttention("its attention has sinks")
    except NeedsOwnAttention as reason:
        say_once(f"{type(base).__name__} updates on padded rows, which is slower, because {reason}.")
        return False
    return True


def score(
    model: Any, ids: Tensor, mask: Tensor, completion: int, *, pack: bool, temperature: float = 1.0,
    routes: list[Tensor] | None = None, replay: bool = True, balance: bool = False, greedy: bool = False,
    sizes: list[int] | None = None,
) -> Scored:  # fmt: skip
    """Score the last `completion` columns of `ids`. `routes` are each row's [tokens, layers, K] from the rollout.

    `sizes` cuts the rows into batches, each with a balance loss of its own.
    """
    base, device = base_model(model), ids.device
    config = base.config.get_text_config()
    batches = torch.repeat_interleave(torch.tensor(sizes or [len(ids)]))
    tokens = layout.packed(ids, mask, completion, batches.tolist()) if pack else layout.padded(ids, mask, completion)
    recorded = _by_token(routes, tokens, device) if routes else None
    outputs: list[Any] = []
    options = {"use_cache": False, "logits_to_keep": 1}
    with ExitStack() as stack:
        routing = stack.enter_context(routed(Routing(recorded if replay else None)))
        if pack:
            stack.enter_context(attention_selected(config))
        if hasattr(config, "output_router_logits"):
            options["output_router_logits"] = False
        # The call goes through the whole model, which DDP has to see, but only the backbone's output is used.
        stack.enter_context(base.base_model.register_forward_hook(lambda *call: _keep(outputs, call[-1])))
        if balance:
            stack.enter_context(base.base_model.register_forward_pre_hook(_with_router_logits, with_kwargs=True))
        model(**tokens.inputs, **options)
    hidden, router_logits = outputs.pop()

    places = (tokens.predictors.flatten() >= 0).nonzero()[:, 0]
    predictors, places = tokens.predictors.flatten()[places].to(hidden.device), places.to(device)
    hidden = hidden[:, -tokens.inputs["input_ids"].shape[1] :].flatten(0, 1).index_select(0, predictors)
    head, targets = base.get_output_embeddings(), ids[:, -completion:].flatten()[places]
    logprobs, entropies = (
        values.new_zeros(len(ids) * completion).index_copy(0, places, values).view(len(ids), completion)
        for values in token_logprobs(hidden, head, targets, Scaling.of(config, temperature))
    )
    counts = tokens.counts.to(device, torch.float32)
    balance_loss = likeliest = None
    if balance:
        by_batch = counts * (batches[tokens.rows] == batches.unique()[:, None]).to(device)
        balance_loss = _balance_loss(router_logits, config.num_experts_per_tok, by_batch)[slice(None) if sizes else 0]
    if greedy:
        missed = places[most_likely(hidden, head).to(device) != targets] // completion
        likeliest = (missed.bincount(minlength=len(ids)) == 0).tolist()
    return Scored(logprobs, entropies, balance_loss, *_routing_figures(routing, recorded, counts), likeliest)


def _keep(outputs: list[Any], output: Any) -> None:
    outputs.append((output.last_hidden_state, getattr(output, "router_logits", None)))


def _with_router_logits(_: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return args, {**kwargs, "output_router_logits": True}


def _by_token(routes: list[Tensor], tokens: layout.Tokens, device: torch.device) -> Tensor:
    """[tokens, layers, K], FREE for padding and for tokens that the rollout never fed to the model."""
    lengths = torch.tensor([len(row) for row in routes])
    known = (tokens.positions < lengths[tokens.rows]) & (tokens.counts > 0)
    places = torch.where(known, (lengths.cumsum(0) - lengths)[tokens.rows] + tokens.positions, 0)
    picked = torch.cat(routes).to(device)[places.to(device)].to(torch.int16)
    return picked.masked_fill_(~known.to(device)[:, None, None], FREE)


def _balance_loss(router_logits: tuple[Tensor, ...] | None, top_k: int, counts: Tensor) -> Tensor:
    """The Switch Transformer loss, pooled over layers as in TRL. One for each row of `counts` [*, tokens].

    A shared token counts once for each of its rows.
    """
    if not router_logits:
        return counts.new_zeros(len(counts))
    shares = torch.stack([each.to(counts.device).flatten(0, -2) for each in router_logits]).float().softmax(-1)
    weights = (counts / (counts.sum(1, keepdim=True) * len(shares)))[:, :, None]
    with torch.no_grad():
        chosen = torch.zeros_like(shares).scatter_(2, shares.topk(top_k, sorted=False).indices, 1.0)
        load = (chosen.sum(0) * weights).sum(1)
    return shares.shape[2] * (load * (shares.sum(0) * weights).sum(1)).sum(1)


def _routing_figures(routing: Routing, recorded: Tensor | None, counts: Tensor) -> tuple[Tensor | None, Tensor | None]:
    if not routing.chosen:
        return None, None
    chosen, flips = stacked(routing.chosen).to(counts.device), None
    if recorded is not None:
        preferred = stacked(routing.preferred).to(recorded)
        differs = (preferred[..., None] != recorded[..., None, :]).all(3).any(2)
        weights = counts * (recorded[:, 0, 0] != FREE)
        flips = (differs.float().mean(1) * weights).sum() / weights.sum().clamp(min=1)
    by_layer = chosen.transpose(0, 1).flatten(1)
    tokens = counts.repeat_interleave(chosen.shape[2]).expand_as(by_layer)
    loads = counts.new_zeros(len(by_layer), routing.experts).scatter_add_(1, by_layer, tokens)
    return flips, (loads.amax(1) / loads.mean(1)).mean()
