"""Translate sequences to vLLM's requests and back, for the server and the colocated engine alike."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..layers.routing import FREE
from .sampling import Row, Sampling


def sampling_fields(row: Row, params: Sampling) -> dict[str, Any]:
    """Return every sampling parameter under vLLM's name. It fills any that is left out from the model's config."""
    return {
        "max_tokens": row.limit,
        "min_tokens": min(params.min_new_tokens, row.limit),
        "seed": row.key,
        "temperature": 0 if params.greedy else params.temperature,
        "top_k": params.top_k,
        "top_p": params.top_p,
        "min_p": params.min_p,
        "repetition_penalty": params.repetition_penalty,
        "frequency_penalty": 0,
        "presence_penalty": 0,
        "ignore_eos": True,
        "stop_token_ids": list(params.stop_tokens),
        "logprobs": 0,
        "logit_bias": dict.fromkeys(params.suppress_tokens, -100) or None,
    }


def fill_row(
    row: Row,
    token_ids: Iterable[int],
    logprobs: Iterable[float],
    finish_reason: str,
    routes: np.ndarray | None,
    expert_layers: list[int],
) -> None:
    """Store vLLM's completion. Its `routes` are [tokens, layers, top_k], for the prompt and for dense layers too."""
    if finish_reason not in ("stop", "length"):
        raise ValueError(f"it ended with {finish_reason!r}")
    row.tokens = list(token_ids)
    row.logprobs = list(logprobs)
    # Routes that do not cover the sequence cannot be matched with its positions.
    if not expert_layers or routes is None or len(routes) < len(row.prompt) + len(row.tokens) - 1:
        return
    new = _recorded_routes(torch.from_numpy(routes[sum(map(len, row.routes)) :, expert_layers].astype(np.int16)))
    if (new != FREE).any():
        row.routes.append(new)


def _recorded_routes(routes: Tensor) -> Tensor:
    """Leave to the router the tokens that vLLM did not record.

    It returns zeros for them, as with an MoE backend that has no capture. No router picks one expert twice.
    """
    ordered = routes.sort(-1).values
    repeats = (ordered[..., 1:] == ordered[..., :-1]).flatten(1).any(1)
    unrecorded = repeats | (routes == 0).flatten(1).all(1) | (routes < 0).flatten(1).any(1)
    return routes.masked_fill(unrecorded[:, None, None], FREE)
