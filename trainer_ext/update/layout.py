"""Lay a padded batch of prompts and completions out for one forward."""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..backends import ops
from ..kernels.packed import Segments


@dataclass(frozen=True)
class Tokens:
    """`inputs` are the model's. The rest has one entry for each token that goes through it, on the host.

    A token is number `positions[i]` of row `rows[i]`, padding left out, and stands for `counts[i]` tokens of the
    batch. `predictors` [rows, completion] holds the token whose output predicts each completion token, or -1.
    """

    inputs: dict[str, Any]
    rows: Tensor
    positions: Tensor
    counts: Tensor
    predictors: Tensor


def padded(ids: Tensor, mask: Tensor, completion: int) -> Tokens:
    """As it is, for models whose rows cannot lie end to end."""
    real = mask.bool().cpu()
    rows = torch.arange(len(ids)).repeat_interleave(ids.shape[1])
    before = torch.arange(ids.numel()).view(ids.shape)[:, -completion - 1 : -1]
    predictors = before.masked_fill(~real[:, -completion:], -1)
    inputs = {"input_ids": ids, "attention_mask": mask}
    return Tokens(inputs, rows, (real.cumsum(1) - 1).flatten(), real.flatten().long(), predictors)


def packed(ids: Tensor, mask: Tensor, completion: int, batches: list[int] | None = None) -> Tokens:
    """Each distinct prompt once, then every completion, with no padding.

    As in the rollout, a prompt's last token goes with each completion, whose first token it predicts. Rows with
    different numbers in `batches` share nothing.
    """
    host, real = ids.cpu(), mask.bool().cpu()
    rows = [row[keep] for row, keep in zip(host, real, strict=True)]
    cuts = (real[:, :-completion].sum(1) - 1).tolist()
    batches = batches or [0] * len(rows)
    heads = [(batch, *row[:cut].tolist()) for batch, row, cut in zip(batches, rows, cuts, strict=True)]
    shares = Counter(head for head in heads if len(head) > 1)
    numbers = {head: number for number, head in enumerate(shares)}
    # Row, first position, end and count of each segment.
    spans = [(heads.index(head), 0, len(head) - 1, count) for head, count in shares.items()]
    spans += [(index, cut, len(row), 1) for index, (row, cut) in enumerate(zip(rows, cuts, strict=True))]
    owners, starts, ends, counts = torch.tensor(spans).T
    lengths = ends - starts
    prefixes = [None] * len(shares) + [numbers.get(head) for head in heads]
    positions = torch.cat([torch.arange(start, end) for _, start, end, _ in spans])
    inputs = {
        "input_ids": torch.cat([rows[row][start:end] for row, start, end, _ in spans])[None].to(ids.device),
        "position_ids": positions[None].to(ids.device),
        "attend": partial(_attend, Segments.of(lengths.tolist(), prefixes, ids.device)),
    }
    firsts, written = (lengths.cumsum(0) - lengths)[len(shares) :], real[:, -completion:]
    predictors = (firsts[:, None] + written.cumsum(1) - 1).masked_fill(~written, -1)
    return Tokens(inputs, owners.repeat_interleave(lengths), positions, counts.repeat_interleave(lengths), predictors)


def _attend(segments: Segments, _: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
    scale, window = options.get("scaling") or q.shape[-1] ** -0.5, options.get("sliding_window")
    return ops.packed_attention(q.to(v.dtype), k.to(v.dtype), v, segments, scale, window, options.get("dropout") or 0.0)
