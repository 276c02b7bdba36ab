"""Generate through transformers' own cache, for models that the pages cannot serve. The sampler is still ours."""

from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import GenerationConfig

from ..layers.experts import experts_modules, peers_of
from ..layers.routing import FREE, Routing, routed, stacked
from .sampling import Row, Sampling, sample

BATCH_ROWS = 64


def generate_with_cache(model: Any, rows: list[Row], how: Sampling, route_type: torch.dtype | None, bar: tqdm) -> None:
    for start in range(0, peers_of(model).largest(len(rows)), BATCH_ROWS):
        # With no rows left, a filler keeps our experts serving the peers.
        _generate_batch(model, rows[start : start + BATCH_ROWS] or [Row((0,), 0, 1)], how, route_type, bar)


def _generate_batch(model: Any, rows: list[Row], how: Sampling, route_type: torch.dtype | None, bar: tqdm) -> None:
    width, device, peers = max(len(row.prompt) for row in rows), model.device, peers_of(model)
    # Padding repeats a row's first token, so it adds nothing to the tokens that a penalty has seen.
    ids = torch.tensor([row.prompt[:1] * (width - len(row.prompt)) + row.prompt for row in rows], device=device)
    mask = torch.tensor([[0] * (width - len(row.prompt)) + [1] * len(row.prompt) for row in rows], device=device)
    keys, done = torch.tensor([row.key for row in rows], device=device), [False] * len(rows)
    routing, expert_layers = Routing(_known_routes(rows, width, device)), len(list(experts_modules(model)))

    def record() -> None:
        """Keep the routes of the forward that has just run, and leave the routers free for the next."""
        if route_type and len(routing.chosen) == expert_layers:
            routes = stacked(routing.chosen).to(route_type).cpu().unflatten(0, (len(rows), -1))
            for row, piece, finished in zip(rows, routes, done, strict=True):
                if not finished:
                    row.routes = [*row.routes, piece] if row.tokens else [piece[-len(row.prompt) :]]
        routing.forced, routing.chosen = None, {}

    def choose(so_far: Tensor, logits: Tensor) -> Tensor:
        record()
        written = torch.full_like(keys, so_far.shape[1] - width, dtype=torch.int32)
        seen = None
        if how.repetition_penalty != 1:
            seen = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, so_far, True)
        tokens, logprobs = sample(logits, how, keys, written, seen)
        for index, (row, token, logprob) in enumerate(zip(rows, tokens.tolist(), logprobs.tolist(), strict=True)):
            if not done[index]:
                row.tokens.append(token)
                row.logprobs.append(logprob)
                done[index] = token in how.stop_tokens or len(row.tokens) == row.limit
                bar.update()
        return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None], 0.0)

    def finished(*_: Any, **__: Any) -> Tensor:
        return torch.full_like(keys, not peers.any(not all(done)), dtype=torch.bool)

    # transformers fills unset options from the model's own config, and would apply them before ours.
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    configs = {owner: owner.generation_config for owner in (model, base)}
    try:
        for owner in configs:
            owner.generation_config = GenerationConfig()
        with routed(routing):
            model.generate(
                input_ids=ids, attention_mask=mask, logits_processor=[choose], stopping_criteria=[finished],
                max_new_tokens=peers.largest(max(row.limit for row in rows)), do_sample=False, use_cache=True,
                disable_compile=True,
            )  # fmt: skip
    finally:
        for owner, config in configs.items():
            owner.generation_config = config


def _known_routes(rows: list[Row], width: int, device: torch.device) -> Tensor | None:
    """For the padded prompts, as [rows * width, layers, K]."""
    known = {index: torch.cat(row.routes)[: len(row.prompt)] for index, row in enumerate(rows) if row.routes}
    if not known:
        return None
    forced = torch.full((len(rows), width, *next(iter(known.values())).shape[1:]), FREE, dtype=torch.int16)
    for index, routes in known.items():
        forced[index, -len(rows[index].prompt) :][: len(routes)] = routes
    return forced.flatten(0, 1).to(device)
