"""What to generate, and how one token is chosen from the logits."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..backends import ops


def row_key(*coordinates: object) -> int:
    """A row's sampling stream. Samples depend on it and the position, never on the batch or the queue."""
    return int.from_bytes(hashlib.blake2b(repr(coordinates).encode(), digest_size=8).digest()) >> 1


@dataclass
class Row:
    """One completion to write, of at most `limit` tokens.

    `routes` are pieces of [tokens, layers, K] that, joined, give the experts of each token that went through
    the model. Pieces that are there at the start are replayed on the prompt. `ended` is asked, every few tokens,
    whether they are enough.
    """

    prompt: tuple[int, ...]
    key: int
    limit: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    routes: list[Tensor] = field(default_factory=list)
    ended: Callable[[list[int]], bool] | None = None


@dataclass(frozen=True)
class Sampling:
    greedy: bool = False
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    stop_tokens: tuple[int, ...] = ()
    suppress_tokens: tuple[int, ...] = ()
    min_new_tokens: int = 0


def sample(logits: Tensor, how: Sampling, keys: Tensor, written: Tensor, seen: Tensor | None) -> tuple[Tensor, Tensor]:
    """A token for each row of fp32 `logits`, and its log-prob in the temperature-scaled full distribution.

    `written` counts each row's new tokens so far, and `seen` [rows, vocabulary] marks tokens to penalise.
    """
    scores = plain = logits if how.temperature == 1 else logits / how.temperature
    totals = ops.logsumexp(plain)
    if seen is not None:
        penalty = how.repetition_penalty
        scores = torch.where(seen, torch.where(scores < 0, scores * penalty, scores / penalty), scores)
    for token in how.suppress_tokens:
        scores[:, token].fill_(-torch.inf)
    for token in how.stop_tokens if how.min_new_tokens else ():
        scores[:, token].masked_fill_(written < how.min_new_tokens, -torch.inf)
    tokens = scores.argmax(-1) if how.greedy else ops.gumbel_max_sample(_truncate(scores, how), keys, written)
    return tokens, plain.gather(1, tokens[:, None])[:, 0] - totals


def _truncate(scores: Tensor, how: Sampling) -> Tensor:
    """Top-k, then top-p, then min-p, as transformers orders them. Each one is a floor on the score."""
    floors = []
    if 0 < how.top_k < scores.shape[1]:
        best = scores.topk(how.top_k).values
        floors.append(best[:, -1:])
    elif how.top_p < 1:
        best = scores.sort(descending=True).values
    if how.top_p < 1:
        kept = (best.softmax(-1).cumsum(-1) < how.top_p).sum(-1, keepdim=True)
        floors.append(best.gather(1, kept.clamp(max=best.shape[1] - 1)))
    if how.min_p > 0:
        floors.append(scores.amax(-1, keepdim=True) + torch.full_like(scores[:, :1], how.min_p).log())
    return scores.masked_fill(scores < torch.cat(floors, 1).amax(1, keepdim=True), -torch.inf) if floors else scores
