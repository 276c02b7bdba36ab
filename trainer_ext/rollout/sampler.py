"""Choose each sequence's next token from its logits."""

import torch
from torch import Tensor

from ..layers.lm_head import LMHead
from ..platforms import ops
from .sequence import SamplingParams

# The marks in `seen`. A token in neither place has 0.
IN_PROMPT = 1
IN_OUTPUT = 2
MASS_OF_LIKELIEST = 2.0**40  # Top-p's fixed-point scale. The sum over 8 million tokens still fits in int64.


def sampling_bytes(params: SamplingParams, vocab_size: int) -> int:
    """Bound the memory that sampling takes for one row: a few fp32 copies, and top-p's sort of the whole vocabulary."""
    sorts = params.top_p < 1 and not params.top_k and not params.greedy
    return vocab_size * (40 if sorts else 16)


def sample(
    logits: Tensor, params: SamplingParams, seeds: Tensor, num_generated: Tensor, seen: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return a token for each row of fp32 `logits`, and its log-prob in the temperature-scaled full distribution.

    `seen`, uint8 [sequences, vocab], marks the tokens for the penalties. `logits` may be overwritten.
    """
    full = logits if params.temperature == 1 else logits / params.temperature
    lse = ops.logsumexp(full)
    tokens = _choose(full, params, seeds, num_generated, seen)
    return tokens, full.gather(1, tokens[:, None])[:, 0] - lse


def sample_batch_invariant(
    head: LMHead, hidden: Tensor, params: SamplingParams, seeds: Tensor, num_generated: Tensor, seen: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Do as `sample` does for the logits of `hidden`, and take the log-probs from the kernel that the update uses."""
    logits = head.raw_logits(hidden)
    transform = head.transform._replace(temperature=params.temperature)
    scores = transform(logits)
    if scores is logits and (params.suppress_token_ids or params.min_tokens):
        scores = logits.clone()
    tokens = _choose(scores, params, seeds, num_generated, seen)
    return tokens, ops.logprob_ops(logits.device).token_stats(logits, tokens, transform).logprob


def _choose(
    scores: Tensor, params: SamplingParams, seeds: Tensor, num_generated: Tensor, seen: Tensor | None
) -> Tensor:
    """Return a token for each row of temperature-scaled `scores`. Tokens that may not be sampled become -inf there."""
    if seen is not None and params.repetition_penalty != 1:
        penalty = params.repetition_penalty
        scores = torch.where(seen > 0, torch.where(scores < 0, scores * penalty, scores / penalty), scores)
    if seen is not None and params.presence_penalty:
        # As in vLLM, it is taken off the logits before the temperature divides them.
        scores = scores.add(seen == IN_OUTPUT, alpha=-params.presence_penalty / params.temperature)
    for token in params.suppress_token_ids:
        scores[:, token].fill_(-torch.inf)
    for token in params.stop_token_ids if params.min_tokens else ():
        scores[:, token].masked_fill_(num_generated < params.min_tokens, -torch.inf)
    if params.greedy:
        return scores.argmax(-1)
    return ops.gumbel_max_sample(_truncate(scores, params), seeds, num_generated)


def _truncate(scores: Tensor, params: SamplingParams) -> Tensor:
    """Apply top-k, then top-p, then min-p, as transformers orders them. Each one is a threshold on the score."""
    thresholds = []
    if 0 < params.top_k < scores.shape[1]:
        ranked = scores.topk(params.top_k).values
        thresholds.append(ranked[:, -1:])
    elif params.top_p < 1:
        ranked = scores.sort(descending=True).values
    if params.top_p < 1:
        # Summed as integers: torch sums floats in an order that depends on the number of rows.
        mass = (ranked - ranked[:, :1]).exp_().mul_(MASS_OF_LIKELIEST).long().cumsum_(1)
        last_kept = torch.searchsorted(mass, (mass[:, -1:].double() * params.top_p).ceil().long())
        thresholds.append(ranked.gather(1, last_kept.clamp(max=ranked.shape[1] - 1)))
    if params.min_p > 0:
        thresholds.append(scores.amax(-1, keepdim=True) + torch.full_like(scores[:, :1], params.min_p).log())
    if not thresholds:
        return scores
    return scores.masked_fill(scores < torch.cat(thresholds, 1).amax(1, keepdim=True), -torch.inf)
